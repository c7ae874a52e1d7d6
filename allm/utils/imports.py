"""Checks for optional dependencies."""

import shlex
import sys
from importlib.metadata import requires, version
from importlib.util import find_spec

from packaging.requirements import Requirement

from allm.errors import AllmError


def require_extra(extra: str, required_by: str) -> None:
    """Check that the packages of the optional dependency group `extra` are installed.

    Args:
        extra: A key of `project.optional-dependencies`.
        required_by: The feature that needs it, which starts the error message.

    Raises:
        AllmError: If a package is missing or has an unsupported version.
    """
    missing_specifiers = []
    for requirement in map(Requirement, requires("allm") or ()):
        if _is_in_extra(requirement, extra) and not _is_installed(requirement):
            missing_specifiers.append(f"{requirement.name}{requirement.specifier}")
    if missing_specifiers:
        # allm is not on PyPI, so `pip install allm[extra]` could install an unrelated package.
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing_specifiers])
        raise AllmError(
            f"{required_by} needs the {extra} extra. Run `{command}`, or `pip install -e '.[{extra}]'` in a checkout."
        )


def _is_in_extra(requirement: Requirement, extra: str) -> bool:
    marker = requirement.marker
    return marker is not None and not marker.evaluate() and marker.evaluate({"extra": extra})


def _is_installed(requirement: Requirement) -> bool:
    if not find_spec(requirement.name.replace("-", "_")):
        return False
    return requirement.specifier.contains(version(requirement.name), prereleases=True)
