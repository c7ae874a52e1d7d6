"""Fake-or-Real (Reimao and Tzerpos, 2019): four variants of one dataset, from York University's APTLY lab or Kaggle."""

import re
from pathlib import Path

from allm.data.corpora.discovery import find_nested_directories, list_audio_file_names, list_subdirectories
from allm.data.options import DataOptions
from allm.data.table import RawTable
from allm.errors import AllmError

VARIANT_PATTERN = r"for-(original|norm|2sec|2seconds|rerec|rerecorded)"
SPLIT_PATTERN = "training|validation|testing"


def read_fake_or_real(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read one table for each split and class of the Fake-or-Real variant in `directory`."""
    roots = list(filter(_is_variant_root, find_nested_directories(directory, VARIANT_PATTERN)))
    if not roots:
        return []
    if len(roots) > 1:
        raise AllmError(
            f"{directory} contains several variants of Fake-or-Real, which derive from the same recordings. "
            f"Pass one of them as --data: {', '.join(map(str, roots))}."
        )
    tables = []
    for split_directory in list_subdirectories(roots[0], SPLIT_PATTERN):
        for label_directory in list_subdirectories(split_directory, "real|fake"):
            split, label = split_directory.name, label_directory.name
            paths = [f"{split}/{label}/{name}" for name in list_audio_file_names(label_directory, (".wav", ".mp3"))]
            if paths:
                table = RawTable({"path": paths}, str(label_directory), root=roots[0])
                tables.append(table.with_columns(label=label, split=split, language="en"))
    return tables


def _is_variant_root(directory: Path) -> bool:
    return bool(
        re.fullmatch(VARIANT_PATTERN, directory.resolve().name) and list_subdirectories(directory, SPLIT_PATTERN)
    )
