"""Parsing of a sweep's YAML file, which has up to three mappings.

    settings:   options for every cell
    grid:       option -> list of values. Every combination is run
    cells:      name -> options. Each cell is run at every grid point

A cell's `init_from` may be the name of an earlier cell.
"""

import math
import re
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from allm.errors import AllmError
from allm.options import format_cli_value
from allm.utils.formatting import format_truncated_list
from allm.utils.yaml_config import convert_to_argv, load_yaml, resolve_yaml_path

SWEEP_DIRECTORY = Path(__file__).parent / "sweeps"
SECTION_NAMES = ("settings", "grid", "cells")
MAX_RUNS = 10_000
MAX_DIRECTORY_NAME_BYTES = 255


class SweepRun(NamedTuple):
    """One training run: a cell at one grid point."""

    name: str
    directory_name: str
    options: dict[str, Any]
    parent_directory_name: str | None  # of the run whose model initializes this one

    def build_argv(self, user_argv: list[str]) -> list[str]:
        """Convert `options` to command-line arguments, followed by `user_argv`.

        An option that appears in `user_argv` is omitted, because repeating a list option would extend it.
        """
        user_flags = [argument for argument in user_argv if argument.startswith("--")]
        overridden_keys = {flag[2:].partition("=")[0].replace("-", "_") for flag in user_flags}
        options = {key: value for key, value in self.options.items() if key not in overridden_keys}
        return [*convert_to_argv(options), *user_argv]


def load_sweep(name: str) -> list[list[SweepRun]]:
    """Load a sweep and expand it into runs.

    Args:
        name: The path of a YAML file, or the name of one in `recipes/sweeps`.

    Returns:
        Independent chains of runs. The first run of a chain has no parent; each other run's parent precedes it.

    Raises:
        AllmError: If the file cannot be read or is invalid.
    """
    path = resolve_yaml_path(name, SWEEP_DIRECTORY, "grid")
    sections = {key: value or {} for key, value in load_yaml(path).items()}
    if any(key not in SECTION_NAMES or not isinstance(section, dict) for key, section in sections.items()):
        raise AllmError(f"{path} may contain the mappings settings, grid and cells, and nothing else.")
    settings = sections.get("settings", {})
    grid = sections.get("grid", {})
    cells = {str(cell_name): options or {} for cell_name, options in sections.get("cells", {}).items()}
    if not cells:
        cells = {"": {}}
    _validate_sections(path, grid, cells)

    chains = []
    for values in product(*grid.values()):
        grid_point = dict(zip(grid, values, strict=True))
        chains += _build_chains(settings, grid_point, cells)
    _validate_runs(path, [run for chain in chains for run in chain])
    return chains


def _validate_sections(path: Path, grid: dict[str, Any], cells: dict[str, Any]) -> None:
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise AllmError(f"{path}: in grid, {key} needs a list of values, as in [a, b].")
    for cell_name, options in cells.items():
        if not isinstance(options, dict) or options.keys() & grid.keys():
            raise AllmError(f"{path}: the cell {cell_name} must be a mapping of options that are not in grid.")
    run_count = len(cells) * math.prod(len(values) for values in grid.values())
    if run_count > MAX_RUNS:
        raise AllmError(f"{path} has more than {MAX_RUNS:,} cells. Split it into several files.")


def _validate_runs(path: Path, runs: list[SweepRun]) -> None:
    for run in runs:
        if not 0 < len(run.directory_name.encode()) <= MAX_DIRECTORY_NAME_BYTES:
            raise AllmError(
                f"{path}: {run.name[:80]} cannot be converted to a directory name. "
                "Give it a short alphanumeric name under cells."
            )
    for run in runs:
        for key, value in run.options.items():
            if value == []:
                raise AllmError(f"{path}: an empty list does not override {key}. To disable the option, write none.")
    name_counts = Counter(run.directory_name for run in runs)
    duplicate_names = sorted(name for name, count in name_counts.items() if count > 1)
    if duplicate_names:
        raise AllmError(
            f"{path}: several cells would use the same directory, {format_truncated_list(duplicate_names, 1)}. "
            "Give them distinct names."
        )


def _build_chains(settings: dict[str, Any], grid_point: dict[str, Any], cells: dict[str, Any]) -> list[list[SweepRun]]:
    """Build the runs of all cells at `grid_point`, grouped by their `init_from` dependencies."""
    grid_labels = [f"{key}={format_cli_value(value)}" for key, value in grid_point.items()]
    chains: list[list[SweepRun]] = []
    runs_by_cell: dict[str, SweepRun] = {}
    chains_by_cell: dict[str, list[SweepRun]] = {}
    for cell_name, cell_options in cells.items():
        options = settings | grid_point | cell_options
        parent_name = str(options.get("init_from"))
        if parent_name in runs_by_cell:
            del options["init_from"]
            parent_directory_name = runs_by_cell[parent_name].directory_name
            chain = chains_by_cell[parent_name]
        else:
            parent_directory_name = None
            chain = []
            chains.append(chain)
        run_name = ", ".join(filter(None, [*grid_labels, cell_name])) or "defaults"
        directory_name = re.sub(r"[^\w.=+]+", "-", run_name.casefold()).strip("-.")
        run = SweepRun(run_name, directory_name, options, parent_directory_name)
        chain.append(run)
        runs_by_cell[cell_name] = run
        chains_by_cell[cell_name] = chain
    return chains
