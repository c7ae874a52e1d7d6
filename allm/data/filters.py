"""Implement `--filter`, which selects rows by column value."""

import re
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from allm.data.parsing import (
    LABEL_ALIASES,
    MAX_LISTED_VALUES,
    SPLIT_ALIASES,
    find_columns,
    normalize_key,
    normalize_unicode,
)
from allm.data.rows import get_column, select_rows
from allm.errors import AllmError
from allm.utils.formatting import format_truncated_list
from allm.utils.logging import logger

VALUE_ALIASES = {"label": LABEL_ALIASES, "split": SPLIT_ALIASES}


@dataclass(frozen=True)
class RowFilter:
    """Keep the rows whose `column` is in `values`, or, if `include` is False, the rows whose `column` is not."""

    column: str
    include: bool
    values: frozenset[str]


def parse_filters(expressions: list[str]) -> list[RowFilter]:
    """Parse `--filter` expressions. `a=1 a=2` is equivalent to `a=1,2`, and an empty value matches an empty cell."""
    merged_values: dict[tuple[str, bool], set[str]] = {}
    for expression in expressions:
        match = re.fullmatch(r"([^=!<>~]+)(==?|!=)(.*)", expression)
        if not match:
            raise AllmError(f"--filter {expression!r} must look like language=en, codec=alaw,ulaw or speaker!=p225.")
        column, operator, values = match.groups()
        key = (column.strip().casefold(), operator != "!=")
        merged_values.setdefault(key, set()).update(map(normalize_unicode, values.split(",")))
    return [RowFilter(column, include, frozenset(values)) for (column, include), values in merged_values.items()]


def apply_filters(rows: Dataset, filters: list[RowFilter], dataset_name: str) -> Dataset:
    """Return the rows that pass every filter. Values are compared case-insensitively.

    Raises:
        AllmError: A filter names a column that `rows` does not have, or no row remains.
    """
    mask = np.ones(len(rows), bool)
    for row_filter in filters:
        column_name = _resolve_column_name(rows, row_filter.column, dataset_name)
        values = get_column(rows, column_name)
        aliases = VALUE_ALIASES.get(column_name, {})
        requested_keys = {aliases.get(normalize_key(value), value.casefold()) for value in row_filter.values}
        key_by_value = {value: normalize_unicode(value).casefold() for value in set(values)}
        passing_values = {value for value, key in key_by_value.items() if (key in requested_keys) == row_filter.include}
        mask &= np.fromiter(map(passing_values.__contains__, values), bool, len(values))
        if not mask.any():
            present_values = sorted(normalize_unicode(value) for value in key_by_value if value is not None)
            listed_values = format_truncated_list(present_values, MAX_LISTED_VALUES) or "no values"
            raise AllmError(
                f"--filter {row_filter.column} leaves no row of {dataset_name}. That column contains: {listed_values}."
            )
        unmatched_keys = sorted(requested_keys - set(key_by_value.values()) - {""})
        if unmatched_keys:
            logger.warning(
                "--filter %s: no row of %s has %s.",
                row_filter.column,
                dataset_name,
                format_truncated_list(unmatched_keys),
            )
    return select_rows(rows, np.flatnonzero(mask))


def _resolve_column_name(rows: Dataset, requested_name: str, dataset_name: str) -> str:
    """Return the column that has `requested_name`, or else one that is an alias of the same canonical column."""
    column_names = [name for name in rows.column_names if name != "audio"]
    for name in column_names:
        if normalize_key(name) == normalize_key(requested_name):
            return name
    column_by_canonical_name = find_columns(column_names) | {"path": "recording"}
    for canonical_name in find_columns([requested_name]):
        if canonical_name in column_by_canonical_name:
            return column_by_canonical_name[canonical_name]
    raise AllmError(
        f"--filter {requested_name}: {dataset_name} has no such column. Its columns are {', '.join(column_names)}."
    )
