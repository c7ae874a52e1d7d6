"""Verify that a resumed run has the options and the data of the run that it continues."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash
import yaml

from allm.data.rows import get_column
from allm.errors import AllmError
from allm.options import format_cli_value
from allm.training.arguments import TrainingConfig
from allm.training.data_validation import InspectedRows
from allm.utils.error_handling import wrap_errors

# The columns that determine training, by their description in error messages.
HASHED_COLUMNS = {
    "labels": ("label",),
    "time ranges or channels": ("start", "end", "channel"),
    "speakers or sources": ("speaker", "source"),
    "conversations": ("messages", "rationale"),
}
NEW_RUN_HINT = "choose another --output_dir"


@dataclass(frozen=True)
class RunIdentity:
    """What a run depends on. Each checkpoint contains a copy.

    Attributes:
        options: The values of `TrainingConfig.resume_invariant_keys`.
        process_count: The number of processes, which determines the global batch size.
        data_digests: For each split, a hash of each aspect of its rows.
    """

    options: dict[str, Any]
    process_count: int
    data_digests: dict[str, dict[str, str]]

    @classmethod
    def from_data(cls, config: TrainingConfig, splits: Mapping[str, InspectedRows]) -> RunIdentity:
        """Describe the run that trains on `splits` with `config`."""
        options = {name: config.values[name] for name in config.resume_invariant_keys}
        data_digests = {name: _compute_data_digests(split) for name, split in splits.items()}
        return cls(options, config.training_args.world_size, data_digests)

    def save(self, path: Path) -> None:
        """Write this identity as YAML."""
        path.write_text(yaml.safe_dump(asdict(self), sort_keys=False), "utf-8")

    def check_matches_saved(self, path: Path) -> None:
        """Raise `AllmError` unless this identity equals the one at `path`, which is in a checkpoint."""
        checkpoint = path.parent
        with wrap_errors(f"Cannot verify the data of {checkpoint}", "Start again in another --output_dir.", Exception):
            saved = RunIdentity(**yaml.safe_load(path.read_bytes()))
        check_unchanged_options(self.options, saved.options, checkpoint)
        if self.process_count != saved.process_count:
            raise AllmError(
                f"{checkpoint} was trained on {saved.process_count} processes, not {self.process_count}, so its batch "
                f"size and schedule differ. Use that number, or {NEW_RUN_HINT}."
            )
        for split in self.data_digests | saved.data_digests:
            digests, saved_digests = self.data_digests.get(split, {}), saved.data_digests.get(split, {})
            for aspect in digests | saved_digests:
                if digests.get(aspect) != saved_digests.get(aspect):
                    raise AllmError(
                        f"The {split} split has changed since {checkpoint} was saved: its {aspect} differ. "
                        f"Restore the data, or {NEW_RUN_HINT}."
                    )


def check_unchanged_options(values: Mapping[str, Any], saved_values: Mapping[str, Any], directory: Path) -> None:
    """Raise `AllmError` if an option in `values` has another value in `saved_values`, the options of `directory`."""
    for name, value in values.items():
        if name in saved_values and _resolve_paths(saved_values[name]) != _resolve_paths(value):
            raise AllmError(
                f"{directory} contains a run with --{name} {format_cli_value(saved_values[name])}, "
                f"not {format_cli_value(value)}. Repeat that run's options, or {NEW_RUN_HINT}."
            )


def _compute_data_digests(split: InspectedRows) -> dict[str, str]:
    digests = {"row counts": str(len(split.rows))}
    for aspect, names in HASHED_COLUMNS.items():
        columns = [get_column(split.rows, name) for name in names if name in split.rows.column_names]
        digests[aspect] = xxhash.xxh3_64_hexdigest(json.dumps(columns).encode())
    digests["audio files"] = xxhash.xxh3_64_hexdigest(split.file_digests.tobytes())
    return digests


def _resolve_paths(value: Any) -> Any:
    """Resolve each existing path in an option value, so that two spellings of one path compare equal."""
    if isinstance(value, list):
        return list(map(_resolve_paths, value))
    # `Path("")` is the working directory, but an empty string is not a path.
    if isinstance(value, str) and os.path.exists(value):  # noqa: PTH110
        return os.path.realpath(value)
    return value
