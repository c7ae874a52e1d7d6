"""Read delimited text: manifests, protocols, keys and score files. This module imports no numerical library."""

import csv
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from allm.data.parsing import UNSPLIT, ColumnOverrides, find_columns, normalize_key, to_string
from allm.errors import AllmError
from allm.utils.paths import open_text

HEADER_SEARCH_LINES = 50
MAX_COLUMNS = 1000
MAX_ERROR_LENGTH = 300
TRANSPOSE_CHUNK_ROWS = 256
DECIMAL_COMMA_PATTERN = r"[-+\N{MINUS SIGN}]?\d+,\d+(e[-+]?\d+)?"

type NumberedRow = tuple[int, list[str]]  # the one-based line number and the fields


@dataclass(frozen=True)
class RawTable:
    """Unvalidated columns under their source names, as a reader found them.

    Attributes:
        columns: The values of each column.
        origin: The name of the table in error messages.
        line_numbers: The line of each row, if the table comes from a text file.
        root: The base directory of relative paths, or None if the audio is embedded.
        id_prefix: A prefix that keeps row ids unique when each split has its own table.
        split: The split of every row, if the table has no split column.
        column_overrides: The `--columns` value, possibly empty, for a table whose column names a user chose. None for
            a reader's own table, whose columns are found only by their aliases and are never inferred.
    """

    columns: Mapping[str, Sequence[Any]]
    origin: str
    line_numbers: Sequence[int] | None = None
    root: Path | None = None
    id_prefix: str = ""
    split: str = UNSPLIT
    column_overrides: ColumnOverrides | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def format_location(self, index: int) -> str:
        """Format the location of row `index` for an error message."""
        if self.line_numbers:
            return f"{self.origin}, line {self.line_numbers[index]}"
        return f"{self.origin}, row {index}"

    def parse_column(self, name: str, parser: Callable[[str], Any]) -> list[Any]:
        """Parse the column `name`, calling `parser` once for each distinct value.

        Raises:
            AllmError: `parser` raised `ValueError`. The message locates the first invalid row.
        """
        values = self.columns[name]
        parsed_values = {}
        errors = {}
        for value in dict.fromkeys(values):
            try:
                parsed_values[value] = parser(to_string(value))
            except ValueError as error:
                errors[value] = error
        if errors:
            first_index, *other_indices = (index for index, value in enumerate(values) if value in errors)
            message = str(errors[values[first_index]])
            if len(message) > MAX_ERROR_LENGTH:
                message = f"{message[:100]} ... {message[-100:]}"
            suffix = f" {len(other_indices)} more rows have an invalid {name!r}." if other_indices else ""
            raise AllmError(f"{self.format_location(first_index)}: {message}.{suffix}")
        return list(map(parsed_values.__getitem__, values))

    def with_columns(self, **new_columns: Sequence[Any] | str) -> RawTable:
        """Return a copy with added or replaced columns. A string is broadcast to every row."""
        columns = dict(self.columns)
        for name, values in new_columns.items():
            columns[name] = [values] * len(self) if isinstance(values, str) else values
        return replace(self, columns=columns)

    def select_rows(self, indices: Sequence[int]) -> RawTable:
        """Return a copy that contains only the rows at `indices`."""
        columns = {}
        for name, values in self.columns.items():
            columns[name] = [values[index] for index in indices]
        line_numbers = [self.line_numbers[index] for index in indices] if self.line_numbers else None
        return replace(self, columns=columns, line_numbers=line_numbers)


def read_table_with_header(
    path: Path, *required_column_sets: set[str], separators: str = ",\t;|", overrides: ColumnOverrides | None = None
) -> RawTable | None:
    """Read a table whose header is within the first `HEADER_SEARCH_LINES` lines.

    Args:
        path: The text file.
        required_column_sets: Sets of canonical column names, tried in order. The header is the first line that has
            all the columns of a set.
        separators: The candidate field separators, tried in order.
        overrides: The result of `parse_column_overrides`.

    Returns:
        The rows below the header, or None if there is no such header.
    """
    with open_text(path) as file:
        first_lines = list(islice(file, HEADER_SEARCH_LINES))
        candidates = product(required_column_sets, separators, enumerate(first_lines))
        for required_columns, separator, (line_index, line) in candidates:
            if not required_columns <= find_columns(line.split(separator), overrides).keys():
                continue
            rows = _iter_rows(path, chain(first_lines[line_index:], file), separator, line_index)
            header_line_number, header = next(rows)
            if not required_columns <= find_columns(header, overrides).keys():
                raise AllmError(
                    f"{path}, line {header_line_number}: the entire header is in one cell. Split it into columns."
                )
            names = _parse_header(path, header_line_number, header)
            return build_table(path, names, _align_rows_to_header(path, rows, header, len(names), separator))
    return None


def read_headerless_table(path: Path, layouts: Mapping[int, str], expected_format: str) -> RawTable:
    """Read a table that has no header. A field that contains only `-` is empty.

    Args:
        path: The text file.
        layouts: The space-separated column names for each supported field count. The first row selects the layout.
        expected_format: A description of the supported layouts for error messages.
    """
    with open_text(path) as file:
        first_line = next((line for line in file if _is_data_line(line)), "")
        file.seek(0)
        rows = _split_data_lines(path, file, _detect_separator(first_line, layouts))
        first_rows = list(islice(rows, 1))
        names = _select_layout(first_rows[0][1] if first_rows else [], layouts)
        aligned_rows = _align_rows_to_layout(path, chain(first_rows, rows), len(names), expected_format)
        return build_table(path, names, aligned_rows)


def iter_csv_rows(path: Path) -> Iterator[NumberedRow]:
    """Yield the non-empty rows of a comma-separated file, including its header."""
    with open_text(path) as file:
        yield from _iter_rows(path, file, ",")


def validate_column_count(path: Path, column_count: int) -> None:
    """Reject more than `MAX_COLUMNS` columns. Tables are dense, so a small file could otherwise exhaust memory."""
    if column_count > MAX_COLUMNS:
        raise AllmError(f"{path} exceeds the limit of {MAX_COLUMNS:,} columns. Remove some columns.")


def build_table(path: Path, names: Sequence[str], rows: Iterable[NumberedRow]) -> RawTable:
    """Transpose `rows` into the columns `names`. Columns whose name is empty or `-` are dropped."""
    line_numbers = array("q")
    columns: list[list[str]] = [[] for _ in names]
    row_iterator = iter(rows)
    while chunk := list(islice(row_iterator, TRANSPOSE_CHUNK_ROWS)):
        chunk_line_numbers, chunk_rows = zip(*chunk, strict=True)
        line_numbers.extend(chunk_line_numbers)
        for column, values in zip(columns, zip(*chunk_rows, strict=True), strict=True):
            interned: dict[str, str] = {}  # equal values share one string object, which saves memory
            column.extend(map(interned.setdefault, values, values, strict=True))
    if not line_numbers:
        raise AllmError(f"{path} has no rows.")
    named_columns = {name: column for name, column in zip(names, columns, strict=True) if name not in ("", "-")}
    return RawTable(named_columns, str(path), line_numbers, path.parent)


def _is_data_line(line: str) -> bool:
    """Return False for an empty line, a comment, or Excel's `sep=` directive."""
    first_character = line.lstrip().strip(" \t\n,;\xa0")[:1]
    return first_character not in ("", "#") and not line.startswith("sep=")


def _detect_separator(line: str, layouts: Mapping[int, str]) -> str | None:
    """Return the separator of a headerless table, or None for whitespace.

    File names may contain spaces, and scores may contain a decimal comma.
    """
    if "\t" in line and len(line.strip().split("\t")) in layouts:
        return "\t"
    if ";" in line:
        return ";"
    if "," not in line:
        return None
    # The comma is decimal in `a 1,5`. It is the separator in `a,1.5`, `a b.wav,1.5` and `a b c,1`.
    fields = line.split()
    all_commas_decimal = all(re.fullmatch(DECIMAL_COMMA_PATTERN, field, re.I) for field in fields if "," in field)
    return None if all_commas_decimal and len(fields) in layouts else ","


def _split_data_lines(path: Path, lines: Iterable[str], separator: str | None) -> Iterator[NumberedRow]:
    # Other lines are blanked, not dropped, to keep the line numbers.
    data_lines = (line if _is_data_line(line) else "" for line in lines)
    if separator is None:
        return ((line_number, line.split()) for line_number, line in enumerate(data_lines, 1) if line)
    rows = _iter_rows(path, data_lines, separator)
    return ((line_number, list(map(str.strip, fields))) for line_number, fields in rows)


def _select_layout(fields: list[str], layouts: Mapping[int, str]) -> list[str]:
    """Return the column names of the smallest layout that fits `fields`. Spreadsheets pad rows with empty fields."""
    field_counts = [count for count in layouts if count <= len(fields) and not any(fields[count:])]
    return layouts[min(field_counts)].split() if field_counts else []


def _align_rows_to_layout(
    path: Path, rows: Iterable[NumberedRow], column_count: int, expected_format: str
) -> Iterator[NumberedRow]:
    for line_number, fields in rows:
        if len(fields) != column_count:
            if len(fields) < column_count or any(fields[column_count:]):
                raise AllmError(f"{path}, line {line_number} has {len(fields)} fields. Expected {expected_format}.")
            del fields[column_count:]
        if "-" in fields:
            fields = ["" if field == "-" else field for field in fields]
        yield line_number, fields


def _iter_rows(path: Path, lines: Iterable[str], separator: str, line_offset: int = 0) -> Iterator[NumberedRow]:
    # In strict mode, `csv` rejects spaces after a closing quote.
    trimmed_lines = (line.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(trimmed_lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = line_offset + 1
    try:
        for fields in reader:
            if "".join(fields).strip():
                yield line_number, fields
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise AllmError(f'{path}, line {line_number}: {error}. Inside a quoted value, write each " twice.') from error


def _parse_header(path: Path, line_number: int, header: list[str]) -> list[str]:
    names = [name.strip() for name in header]
    while not names[-1]:  # a spreadsheet may save thousands of empty columns
        names.pop()
    validate_column_count(path, len(names))
    keys = [normalize_key(name) for name in names]
    role_names = find_columns(names).values()
    for name in filter(normalize_key, names):
        # A later column would replace an earlier one of the same name, which may hold the splits or the times.
        if names.count(name) > 1 or (name in role_names and keys.count(normalize_key(name)) > 1):
            raise AllmError(f"{path}, line {line_number}: the column {name!r} appears twice. Remove one.")
    return names


def _align_rows_to_header(
    path: Path, rows: Iterable[NumberedRow], header: list[str], column_count: int, separator: str
) -> Iterator[NumberedRow]:
    """Pad or truncate each row to `column_count` fields. Skip repeats of `header`, which concatenated files have."""
    repeated_header = header[:column_count]
    for line_number, fields in rows:
        if len(fields) != column_count:
            if "".join(fields[len(header) :]).strip():
                raise AllmError(
                    f"{path}, line {line_number} has {len(fields)} cells, but the header has {len(header)} columns. "
                    f"Quote each value that contains {separator!r}."
                )
            fields = (fields + [""] * column_count)[:column_count]
        if fields != repeated_header:
            yield line_number, fields
