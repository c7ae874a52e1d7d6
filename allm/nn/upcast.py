"""Float32 computation on bfloat16 weights, without storing a float32 copy of them."""

from collections.abc import Collection
from typing import cast

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from allm.nn.prepacked_linear import PrepackedLinear
from allm.nn.weight_sharing import copy_with_replacements


class UpcastLinear(nn.Module):
    """Wraps a bfloat16 linear layer and converts its weight to float32 for the duration of each matrix product."""

    def __init__(self, layer: nn.Linear | PrepackedLinear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Apply the layer in float32."""
        if hidden_states.requires_grad:  # checkpointing keeps the float32 weight out of the autograd graph
            return checkpoint(self._apply_linear, hidden_states, use_reentrant=False)
        return self._apply_linear(hidden_states)

    def _apply_linear(self, hidden_states: Tensor) -> Tensor:
        layer = self.layer
        weight = layer.packed_weight.to_dense() if isinstance(layer, PrepackedLinear) else layer.weight
        bias = None if layer.bias is None else layer.bias.float()
        return nn.functional.linear(hidden_states, weight.float(), bias)


def upcast_linear_layers[ModuleT: nn.Module](module: ModuleT, excluded_modules: Collection[nn.Module] = ()) -> ModuleT:
    """Return a weight-sharing copy of `module` whose half-precision linear layers compute in float32.

    Args:
        module: The module to copy. It is not modified.
        excluded_modules: Submodules that the copy uses as they are, including their children.
    """

    def get_replacement(name: str, submodule: nn.Module) -> nn.Module | None:
        if submodule in excluded_modules:
            return submodule
        if isinstance(submodule, PrepackedLinear):
            return UpcastLinear(submodule)
        if isinstance(submodule, nn.Linear) and submodule.weight.itemsize < 4:
            return UpcastLinear(submodule)
        return None

    return cast(ModuleT, copy_with_replacements(module, get_replacement))
