"""Read the split of each row. Data that marks held-out rows in an unclear way is rejected, never trained on."""

import re
from itertools import takewhile
from typing import Never

from allm.data.columns import SourceColumns
from allm.data.parsing import (
    BOOLEAN_VALUES,
    HELD_OUT_SPLITS,
    SPLIT_ALIASES,
    find_split_words,
    format_values,
    lookup_directory_splits,
    lookup_split,
    parse_split,
    split_words,
    to_string,
)
from allm.errors import AllmError
from allm.utils.logging import logger

# A column with one of these words in its name probably contains splits, whatever its values are.
SPLIT_NAME_WORDS = frozenset(["split", "splits", "partition", "subset"])
# A recording may consist of the word "test".
TRANSCRIPT_WORDS = frozenset(["transcript", "transcription", "text", "sentence", "word", "rationale"])
# Most values match none of these prefixes, which is much faster to test than their words.
SPLIT_PREFIX_PATTERN = re.compile("|".join({alias[:3] for alias in SPLIT_ALIASES}), re.I)


def read_splits(columns: SourceColumns, paths: list[str]) -> list[str]:
    """Return the split of each row: from its split column, or its directories in `paths`, or else the table's split.

    Raises:
        AllmError: A split is missing, or a column that is not read as the split seems to mark held-out rows.
    """
    table = columns.table
    # A guess must never move rows out of a split that their file or directory has held out.
    if not columns.can_infer("split") or find_split_words(table.split) & HELD_OUT_SPLITS:
        return columns.parse("split", parse_split, table.split)

    values_by_name = {}
    for name in columns.list_unassigned("split", "source", "utterance"):
        if not TRANSCRIPT_WORDS.intersection(split_words(name)):
            values_by_name[name] = set(map(to_string, set(table.columns[name]))) - {""}
    _infer_split_column(columns, values_by_name)
    splits = columns.parse("split", parse_split, table.split)
    if any(find_split_words(split) & HELD_OUT_SPLITS for split in set(splits)):
        return splits

    for name, values in values_by_name.items():
        if name != columns.names.get("split") and _may_mark_held_out_rows(name, values):
            _reject_column(columns, name, values)
    if "split" in columns.names or table.root is None:
        return splits
    return _read_directory_splits(columns, paths) or splits


def _infer_split_column(columns: SourceColumns, values_by_name: dict[str, set[str]]) -> None:
    """Select the column that contains only split names, unless the column with a split's name contains any."""
    table = columns.table
    if any(map(find_split_words, values_by_name.get(columns.names.get("split", ""), ()))):
        return
    candidates = [name for name, values in values_by_name.items() if values and all(map(lookup_split, values))]
    if len({tuple(table.parse_column(name, lookup_split)) for name in candidates}) > 1:
        raise AllmError(
            f"{table.origin}: the columns {' and '.join(map(repr, candidates))} could each be the split. "
            "Select one with --columns split=NAME."
        )
    if candidates:
        logger.info("%s: reading the splits from the column %r.", table.origin, candidates[0])
        columns.names["split"] = candidates[0]


def _may_mark_held_out_rows(name: str, values: set[str]) -> bool:
    name_words = split_words(name)
    if len(values) > 1 and (name_words in (["set"], ["sets"]) or SPLIT_NAME_WORDS.intersection(name_words)):
        return True
    # A flag such as `is_test` has boolean values, or one mark in otherwise empty cells.
    is_flag = len(values) == 1 or all(value.casefold() in BOOLEAN_VALUES for value in values)
    if values and is_flag and _is_split_flag_name(name_words):
        return True
    # Values with spaces are free text, and those with a slash or a dot are paths.
    matches = filter(SPLIT_PREFIX_PATTERN.search, values)
    codes = (value for value in matches if not set(value).intersection(" /.") or lookup_split(value))
    splits = {split for value in codes for split in find_split_words(value)}
    return "test" in splits or {"train", "validation"} <= splits


def _is_split_flag_name(name_words: list[str]) -> bool:
    content_words = [word for word in name_words if word not in ("is", "in", "for", "use", "used", "only", "flag")]
    return lookup_split(" ".join(content_words)) is not None


def _reject_column(columns: SourceColumns, name: str, values: set[str]) -> Never:
    raise AllmError(
        f"{columns.table.origin}: the column {name!r} may mark held-out rows, but cannot be read as the split. It "
        f"contains {format_values(values)}. Write train, validation or test in a column named split. "
        "If the data has no split column, pass --columns split=."
    )


def _read_directory_splits(columns: SourceColumns, paths: list[str]) -> list[str]:
    """Return the split that each path's directories name, or [] if the directories hold out no row."""
    directories = [tuple(path.split("/")[:-1]) for path in paths]
    # The directories that all rows share, such as `/home/dev/`, do not distinguish rows.
    shared_depth = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*set(directories), strict=False))))
    split_by_directory = lookup_directory_splits(names[shared_depth:] for names in directories)
    if not HELD_OUT_SPLITS.intersection(split_by_directory.values()):
        return []
    splits = [split_by_directory[names[shared_depth:]] or "" for names in directories]
    if "" in splits:
        index = splits.index("")
        raise AllmError(
            f"{columns.table.format_location(index)}: {paths[index]} is under none of train/, validation/ and test/, "
            "although other rows are. Add a split column, or pass --columns split= if the data has no splits."
        )
    logger.info("%s: reading the splits from the directory names in its paths.", columns.table.origin)
    return splits
