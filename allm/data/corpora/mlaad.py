"""MLAAD (Müller et al., 2024): synthetic speech in many languages, from the Hub: mueller91/MLAAD.

It contains only fakes. The real class consists of the distinct M-AILABS recordings in its `original_file` column.
MLAAD-tiny includes its real class, as `original/LANGUAGE/*.wav`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from allm.data.corpora.discovery import (
    find_nested_directories,
    find_related_directories,
    list_audio_file_names,
    list_subdirectories,
)
from allm.data.options import DataOptions
from allm.data.table import NumberedRow, RawTable, build_table
from allm.errors import AllmError
from allm.utils.formatting import format_truncated_list
from allm.utils.logging import logger
from allm.utils.paths import open_text

LOCALE_PATTERN = r"[a-z]{2}_[a-z]{2}"
REQUIRED_COLUMNS = {"path", "original_file"}
RETAINED_COLUMNS = {*REQUIRED_COLUMNS, "language", "model_name", "architecture"}
MAX_LISTED_LOCALES = 9


def read_mlaad(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read one table for each MLAAD language and model in `directory`, and one for each M-AILABS locale."""
    for root in find_nested_directories(directory, r"MLAAD.*"):
        metadata_paths = sorted(root.glob("fake/*/*/meta.csv"))
        if metadata_paths:
            _require_metadata_files(root)
            fake_tables = [_read_fake_table(root, path) for path in metadata_paths]
            return fake_tables + _build_real_tables(root, fake_tables, options)
    if any((locale / "by_book").is_dir() for locale in list_subdirectories(directory, LOCALE_PATTERN)):
        raise AllmError(
            f"{directory} is M-AILABS, the real class of MLAAD. Pass it as --real_data, and MLAAD as --data."
        )
    return []


def _require_metadata_files(root: Path) -> None:
    incomplete_directories = []
    for language_directory in list_subdirectories(root / "fake"):
        for model_directory in list_subdirectories(language_directory):
            if not (model_directory / "meta.csv").is_file():
                incomplete_directories.append(str(model_directory))
    if incomplete_directories:
        raise AllmError(
            f"These MLAAD directories have no meta.csv: {format_truncated_list(incomplete_directories)}. "
            "Download them again."
        )


def _read_fake_table(root: Path, metadata_path: Path) -> RawTable:
    with open_text(metadata_path) as file:
        header = [name.strip().lower() for name in file.readline().split("|")]
        if not REQUIRED_COLUMNS.issubset(header):
            raise AllmError(f"{metadata_path} does not start with path|original_file|... Download it again.")
        names = [name if name in RETAINED_COLUMNS else "-" for name in header]
        table = build_table(metadata_path, names, _iter_metadata_rows(file, header))
    model_directory = metadata_path.parent
    columns = {"language": [model_directory.parent.name] * len(table), **table.columns}
    columns["path"] = [path.removeprefix("./") for path in columns["path"]]
    generators = columns.pop("model_name", model_directory.name)
    return replace(table, columns=columns, root=root).with_columns(label="fake", generator=generators)


def _iter_metadata_rows(lines: Iterable[str], header: list[str]) -> Iterator[NumberedRow]:
    """Split lines without `csv`: transcripts contain unescaped quotes, separators and line breaks.

    The retained columns precede the transcript, so they are not affected.
    """
    path_index = header.index("path")
    for line_number, line in enumerate(lines, 2):
        padded_fields = line.split("|") + [""] * len(header)
        fields = [field.strip() for field in padded_fields[: len(header)]]
        if "|" in line and fields[path_index].endswith(".wav"):
            yield line_number, fields


def _build_real_tables(root: Path, fake_tables: list[RawTable], options: DataOptions) -> list[RawTable]:
    root_by_locale: dict[str, Path] = {}
    for directory in find_related_directories(root, options.real_data, r"m.?ailabs.*|real|original"):
        for locale_directory in list_subdirectories(directory, LOCALE_PATTERN):
            root_by_locale.setdefault(locale_directory.name, directory)

    original_paths: set[str] = set()
    for table in fake_tables:
        original_paths.update(path.removeprefix("./") for path in table.columns["original_file"])
    paths_by_locale: dict[str, list[str]] = {}
    for path in sorted(original_paths - {""}):
        paths_by_locale.setdefault(path.partition("/")[0], []).append(path)

    tables = _read_included_real_tables(root, original_paths)
    included_languages = {table.columns["language"][0] for table in tables}
    covered_prefixes = (*included_languages, "original")  # a locale such as `en_US` starts with its language
    paths_by_locale = {
        locale: paths for locale, paths in paths_by_locale.items() if not locale.startswith(covered_prefixes)
    }
    if missing_locales := sorted(paths_by_locale.keys() - root_by_locale.keys()):
        logger.warning(
            "The real class of MLAAD is M-AILABS, a separate download, and these locales were not found: %s. "
            "Their real clips are excluded. Pass their directory as --real_data.",
            format_truncated_list(missing_locales, MAX_LISTED_LOCALES),
        )
    for locale, paths in paths_by_locale.items():
        if locale in root_by_locale:
            table = RawTable({"path": paths}, str(root_by_locale[locale]), root=root_by_locale[locale])
            speakers = list(map(_parse_speaker, paths))
            tables.append(table.with_columns(label="real", language=locale[:2], speaker=speakers))
    return tables


def _read_included_real_tables(root: Path, original_paths: set[str]) -> list[RawTable]:
    """Read `original/LANGUAGE/*.wav`. A file's speaker is known if one of `original_paths` has its name."""
    speaker_by_file_name = {path.rpartition("/")[2]: _parse_speaker(path) for path in sorted(original_paths)}
    tables = []
    for directory in list_subdirectories(root / "original"):
        if file_names := list_audio_file_names(directory):
            columns = {
                "path": [f"original/{directory.name}/{name}" for name in file_names],
                "speaker": [speaker_by_file_name.get(name, "") for name in file_names],
            }
            table = RawTable(columns, str(directory), root=root)
            tables.append(table.with_columns(label="real", language=directory.name))
    return tables


def _parse_speaker(path: str) -> str:
    """Parse `.../<gender>/<speaker>/<book>/wavs/<name>.wav`. Books under `mix` have several speakers, so return ""."""
    parts = path.split("/")
    return parts[-4] if len(parts) >= 5 and parts[-5] in ("female", "male") else ""
