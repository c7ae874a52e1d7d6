"""Copies of a module tree that share its weights and leave the original unchanged."""

import copy
from collections.abc import Callable

from torch import nn


def copy_with_replacements(
    module: nn.Module, get_replacement: Callable[[str, nn.Module], nn.Module | None], prefix: str = ""
) -> nn.Module:
    """Copy the module tree without copying parameters or buffers, and replace selected submodules in the copy.

    Args:
        module: The root of the tree.
        get_replacement: Called with the qualified name of each submodule and the submodule. It returns the module to
            use instead, or None to copy the submodule and visit its children.
        prefix: The qualified name of `module`.
    """
    replacement = get_replacement(prefix, module)
    if replacement is not None:
        return replacement
    module_copy = copy.copy(module)
    module_copy._modules = {}
    for name, child in module._modules.items():
        qualified_name = f"{prefix}.{name}" if prefix else name
        child_copy = None if child is None else copy_with_replacements(child, get_replacement, qualified_name)
        module_copy._modules[name] = child_copy
    return module_copy
