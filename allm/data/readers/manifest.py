"""Read manifests: CSV, TSV or JSON Lines files with a path, and a label or a conversation, in each row."""

import json
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from allm.data.parsing import LABEL_ALIASES, SPLIT_ALIASES, ColumnOverrides, find_columns, to_string
from allm.data.table import HEADER_SEARCH_LINES, RawTable, read_table_with_header, validate_column_count
from allm.errors import AllmError
from allm.utils.error_handling import wrap_errors
from allm.utils.paths import open_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
# A directory's manifest is found automatically only under these names.
DEFAULT_MANIFEST_STEMS = ("metadata", "manifest", "meta")
DEFAULT_MANIFEST_SUFFIXES = (".csv", ".tsv", ".jsonl")
# The header is the first line that has one of these sets of columns. An audio part in `messages` may give the path.
HEADER_COLUMN_SETS = ({"path", "label"}, {"path", "messages"}, {"path", "question"}, {"path"}, {"messages"})


def find_manifest(directory: Path) -> Path | None:
    """Return the manifest of `directory`, or None if it has none.

    Raises:
        AllmError: `directory` has several manifests.
    """
    manifests = [path for path in sorted(directory.glob("[mM]*.*")) if _is_default_manifest(path)]
    if len(manifests) > 1:
        names = ", ".join(path.name for path in manifests)
        raise AllmError(f"{directory} has several manifests ({names}). Pass one of them as --data.")
    return manifests[0] if manifests else None


def has_annotations(path: Path, overrides: ColumnOverrides) -> bool:
    """Return whether the first lines of `path` have labels, splits or conversations. A transcript list has none."""
    with open_text(path) as file:
        text = "".join(islice(file, HEADER_SEARCH_LINES))
    cells = re.split(r'[,\t;|"\n]', text)
    if {"label", "split", "messages", "question"} & find_columns(cells, overrides).keys():
        return True
    keys = {re.sub(r"^is_?", "", cell.casefold()) for cell in cells}  # also matches the flags `is_test` and `is_fake`
    return any(key == "set" or key in SPLIT_ALIASES or key in LABEL_ALIASES for key in keys)


def read_manifest(path: Path, overrides: ColumnOverrides | None = None) -> RawTable:
    """Read the manifest at `path`. Relative audio paths are resolved against its directory.

    Args:
        path: The manifest file.
        overrides: The result of `parse_column_overrides`.

    Raises:
        AllmError: The file is malformed, or has no path column.
    """
    if path.suffix.lower() in JSON_SUFFIXES:
        table: RawTable | None = _read_json_manifest(path, overrides)
    else:
        table = read_table_with_header(path, *HEADER_COLUMN_SETS, overrides=overrides)
    if table is None:
        raise AllmError(
            f"{path} has no header with a path and a label column in its first {HEADER_SEARCH_LINES} lines. "
            "Start it with a line such as path,label, or select the columns with --columns path=NAME,label=NAME."
        )
    return replace(table, column_overrides=overrides or {})


def _is_default_manifest(path: Path) -> bool:
    return (
        path.stem.lower() in DEFAULT_MANIFEST_STEMS
        and path.suffix.lower() in DEFAULT_MANIFEST_SUFFIXES
        and path.is_file()
    )


def _read_json_manifest(path: Path, overrides: ColumnOverrides | None) -> RawTable:
    columns: dict[str, list[str]] = {}
    line_numbers = array("q")
    with open_text(path) as file:
        for line_number, text in _iter_json_records(path, file):
            row = _parse_json_record(path, line_number, text)
            if new_names := [name for name in row if name not in columns]:
                validate_column_count(path, len(columns) + len(new_names))
                columns |= {name: [""] * len(line_numbers) for name in new_names}
            for name, values in columns.items():
                values.append(row.get(name, ""))
            line_numbers.append(line_number)
    if not line_numbers:
        raise AllmError(f"{path} has no rows.")
    if not {"path", "messages"} & find_columns(list(columns), overrides).keys():
        raise AllmError(f"{path} has no path column among {', '.join(columns)}. Add one, or pass --columns path=NAME.")
    return RawTable(columns, str(path), line_numbers, path.parent)


def _parse_json_record(path: Path, line_number: int, text: str) -> dict[str, str]:
    try:
        row = {name.strip().lower(): _format_json_value(value) for name, value in json.loads(text).items()}
        "".join([*row, *row.values()]).encode()  # rejects lone surrogates, which JSON escapes can express
    except (ValueError, RecursionError, AttributeError) as error:
        raise AllmError(f"{path}, line {line_number} is not a JSON object. Write one object per line.") from error
    return row


def _format_json_value(value: object) -> str:
    """Format a JSON value as the text that a CSV cell would contain."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value).strip() if to_string(value) else ""


def _iter_json_records(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    """Return each record's JSON text with its line number, or with its one-based index if the file is one array."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        text = file.read()
        with wrap_errors(f"{path} is not JSON", "Write one object per line.", ValueError, RecursionError):
            return enumerate([json.dumps(record) for record in json.loads(text)], 1)
    return ((line_number, line) for line_number, line in enumerate(file, 1) if line.strip())
