"""In-the-Wild (Müller et al., 2022): real and fake speech of public figures, from the Hub: mueller91/In-The-Wild."""

from pathlib import Path

from allm.data.corpora.discovery import find_nested_directories
from allm.data.options import DataOptions
from allm.data.parsing import parse_column_overrides
from allm.data.readers.manifest import read_manifest
from allm.data.table import RawTable
from allm.errors import AllmError

RELEASE_NAME = "release_in_the_wild"


def read_in_the_wild(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read In-the-Wild from `directory` as one table. A renamed copy is loaded as a directory with a manifest."""
    root = find_nested_directories(directory, RELEASE_NAME)[-1]
    if root.resolve().name.lower() != RELEASE_NAME:
        return []
    if (root / "meta.csv").is_file():
        return [read_manifest(root / "meta.csv", parse_column_overrides(options.columns)).with_columns(language="en")]
    if next(root.glob("*.wav"), None):
        raise AllmError(f"{root} is In-the-Wild without its labels. Extract meta.csv from {RELEASE_NAME}.zip into it.")
    return []
