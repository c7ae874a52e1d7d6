"""Detect the layout of a local file or directory, and load it."""

import glob
from dataclasses import replace
from pathlib import Path

import datasets
from datasets import Dataset, DatasetBuilder, DatasetDict

from allm.data.corpora import CORPUS_READERS
from allm.data.corpora.discovery import list_subdirectories
from allm.data.options import DataOptions
from allm.data.parsing import UNLABELED, UNSPLIT, ColumnOverrides, lookup_split, parse_column_overrides, parse_split
from allm.data.readers.arrow import read_arrow_dataset
from allm.data.readers.directory import has_label_directories, read_label_directories
from allm.data.readers.manifest import MANIFEST_SUFFIXES, find_manifest, has_annotations, read_manifest
from allm.data.rows import build_dataset
from allm.data.table import RawTable
from allm.errors import AllmError
from allm.utils.error_handling import wrap_errors
from allm.utils.hub import wrap_hub_errors
from allm.utils.logging import logger

DATA_FORMATS_HINT = "Pass a directory, a CSV, TSV or JSON Lines manifest, a Parquet file or a Hub dataset id."
PARQUET_PATTERNS = ("[!.]*.parquet", "*/[!.]*.parquet", "*/*/[!.]*.parquet")
DATA_FILE_SUFFIXES = (*MANIFEST_SUFFIXES, ".parquet")
ARROW_BUILDER_NAMES = ("parquet", "arrow", "cache")  # `datasets` uses `cache` for a Hub dataset when it is offline


def load_file(path: Path, label_map: dict[str, str], options: DataOptions) -> Dataset:
    """Load a manifest or a Parquet file. The suffix of `path` must be in `DATA_FILE_SUFFIXES`."""
    overrides = parse_column_overrides(options.columns)
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        return build_dataset(read_manifest(path, overrides), label_map)
    with wrap_hub_errors(f"Cannot read {path} as Parquet", DATA_FORMATS_HINT):
        dataset = Dataset.from_parquet(glob.escape(str(path)))  # the argument is a glob pattern
    return read_arrow_dataset(str(path), UNSPLIT, dataset, label_map, overrides)


def load_builder(name: str, options: DataOptions, revision: str | None = None) -> DatasetBuilder:
    """Resolve the files of a Hub dataset or an absolute directory path, in `options.dataset_config`."""
    hint = "If it has several configurations, select one with --dataset_config."
    with wrap_errors(f"Cannot load the dataset {name}", hint, ValueError):
        return datasets.load_dataset_builder(name, options.dataset_config, revision=revision)


def load_builder_splits(
    name: str, builder: DatasetBuilder, label_map: dict[str, str], options: DataOptions
) -> list[Dataset]:
    """Download and load each split of a builder in `ARROW_BUILDER_NAMES`. `name` is used in error messages."""
    overrides = parse_column_overrides(options.columns)
    builder.download_and_prepare()
    return [read_arrow_dataset(name, split, rows, label_map, overrides) for split, rows in builder.as_dataset().items()]


def load_directory(directory: Path, label_map: dict[str, str], options: DataOptions) -> list[Dataset]:
    """Load a corpus, or a directory with manifests, a saved dataset, Parquet files or label directories."""
    if tables := _read_index_files(directory, label_map, options):
        return [build_dataset(table, label_map) for table in tables]
    if _is_saved_dataset(directory):
        return _load_saved_dataset(directory, label_map, parse_column_overrides(options.columns))
    has_parquet = any(next(directory.glob(pattern), None) for pattern in PARQUET_PATTERNS)
    # Parquet files next to label directories contain features or transcripts, not the audio.
    if has_parquet and not has_label_directories(directory, label_map):
        parts = _load_parquet_directory(directory, label_map, options)
        if parts:
            return parts
    return [build_dataset(read_label_directories(directory, label_map), {})]


def _read_index_files(directory: Path, label_map: dict[str, str], options: DataOptions) -> list[RawTable]:
    """Read the corpus protocols, the manifest, or the per-split manifests of `directory`, if it has any."""
    overrides = parse_column_overrides(options.columns)
    manifest = _find_usable_manifest(directory, label_map, overrides)
    # A user's manifest takes precedence over a corpus layout. `meta.csv` may belong to In-the-Wild.
    if manifest and manifest.name != "meta.csv":
        return [read_manifest(manifest, overrides)]
    if tables := _read_corpus(directory, options):
        return tables
    if manifest:
        return [read_manifest(manifest, overrides)]
    return _read_split_manifests(directory, label_map, overrides)


def _read_corpus(directory: Path, options: DataOptions) -> list[RawTable]:
    results = [reader(directory, options) for reader in CORPUS_READERS]
    matches = [tables for tables in results if tables]
    if len(matches) > 1:
        origins = " and ".join(tables[0].origin for tables in matches)
        raise AllmError(f"{directory} contains several corpora: see {origins}. Pass each one as its own --data.")
    return matches[0] if matches else []


def _read_split_manifests(directory: Path, label_map: dict[str, str], overrides: ColumnOverrides) -> list[RawTable]:
    split_directories = [path for path in list_subdirectories(directory) if lookup_split(path.name)]
    manifests = {}
    for split_directory in split_directories:
        if manifest := _find_usable_manifest(split_directory, label_map, overrides):
            manifests[split_directory] = manifest
    missing = [path for path in split_directories if path not in manifests]
    if manifests and missing:
        raise AllmError(
            f"{missing[0]} has no metadata.csv, although other splits have one. Add it, or move the directory."
        )
    tables = []
    for split_directory, manifest in manifests.items():
        split = parse_split(split_directory.name)
        tables.append(replace(read_manifest(manifest, overrides), id_prefix=f"{split_directory.name}/", split=split))
    return tables


def _find_usable_manifest(directory: Path, label_map: dict[str, str], overrides: ColumnOverrides) -> Path | None:
    """Return the manifest of `directory`, unless it is a transcript list, for which corpora use the same names."""
    manifest = find_manifest(directory)
    if manifest is None or UNLABELED in label_map or has_annotations(manifest, overrides):
        return manifest
    if not has_label_directories(directory, label_map):
        return manifest
    logger.warning("%s has no label column, so it is ignored, and the directory names give the labels.", manifest)
    return None


def _is_saved_dataset(directory: Path) -> bool:
    """Return whether `save_to_disk` wrote `directory`."""
    if (directory / "dataset_dict.json").is_file():
        return True
    return (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()


def _load_saved_dataset(directory: Path, label_map: dict[str, str], overrides: ColumnOverrides) -> list[Dataset]:
    with wrap_errors(f"Cannot load the dataset {directory}", "Copy it again.", Exception):
        dataset = datasets.load_from_disk(str(directory.absolute()))
    splits = dataset if isinstance(dataset, DatasetDict) else {UNSPLIT: dataset}
    return [read_arrow_dataset(str(directory), split, rows, label_map, overrides) for split, rows in splits.items()]


def _load_parquet_directory(directory: Path, label_map: dict[str, str], options: DataOptions) -> list[Dataset]:
    # A relative path such as `parquet` or `json` would name one of the builders of `datasets`.
    absolute_path = str(directory.absolute())
    if glob.has_magic(absolute_path):  # `datasets` treats the path as a glob pattern, and supports no escapes
        raise AllmError(f"The path of a Parquet directory cannot contain [, * or ?. Rename {absolute_path}.")
    with wrap_hub_errors(f"Cannot load the dataset {directory}", DATA_FORMATS_HINT):
        builder = load_builder(absolute_path, options)
        if builder.name not in ARROW_BUILDER_NAMES:
            return []
        return load_builder_splits(absolute_path, builder, label_map, options)
