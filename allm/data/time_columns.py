"""Read the time range of each row. A column that may contain times is either read or rejected, never ignored."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Never

from allm.data.columns import SourceColumns
from allm.data.parsing import parse_seconds, split_words, to_string
from allm.data.table import RawTable
from allm.errors import AllmError

ROLE_WORDS = {
    **dict.fromkeys(["start", "starts", "begin", "beginning", "beg", "onset", "from", "tmin", "xmin"], "start"),
    **dict.fromkeys(["end", "ends", "stop", "finish", "to", "until", "tmax", "xmax"], "end"),
    **dict.fromkeys(["duration", "dur", "length", "len"], "duration"),
    "offset": "offset",  # the start in NeMo's manifests, but the end next to an onset
}
# These words are times only by their values: `from` and `to` may be the telephone numbers of a call.
WEAK_ROLE_WORDS = frozenset(["from", "to"])
SECONDS_PER_UNIT: dict[str, float | None] = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["sample", "samples", "frame", "frames"]),  # these depend on a rate that the table does not give
}
NEUTRAL_WORDS = frozenset(["time", "timestamp", "timecode", "t", "ts", "at", "in", "segment", "seg", "clip", "utt"])
COMPOUND_NAME_PATTERN = "({neutral})?({role})({neutral})?({unit})?".format(
    neutral="|".join(sorted(NEUTRAL_WORDS)),
    role="|".join(sorted(ROLE_WORDS.keys() - WEAK_ROLE_WORDS)),
    unit="|".join(SECONDS_PER_UNIT),
)
# These names suggest a time, but not whether it is the start or the end.
UNCLEAR_NAME_PATTERN = r"t[012se]|time[012]|in|out|(in|out)point|st|et|seek|position|(time)?(range|span|interval)"
# A column such as `source_start` is a time in the recording that the file was cut from.
PROVENANCE_WORDS = frozenset(["source", "src", "original", "orig"])
IDENTIFIER_WORDS = frozenset(["id", "idx", "index", "no", "number", "row", "unnamed"])
CLOCK_FORMAT_PATTERN = r"\b(h{1,2}:)?m{1,2}:s{1,2}(\.\w+)?"
_TIME_PATTERN = r"\d[\d:.,]*(?:e[-+]?\d+)? ?(?:m?s|sec)?"
TIME_OR_RANGE_PATTERN = rf"[\[(]?{_TIME_PATTERN}(?: ?(?:[-\N{{EN DASH}};]|to|-->)? ?(?<=\D){_TIME_PATTERN})?[\])]?"
MAX_TIME_TEXT_LENGTH = 40

type Times = list[float | None]


def read_time_ranges(columns: SourceColumns, paths: list[str]) -> tuple[Times, Times]:
    """Return the start and the end of each row in seconds. None is the start or the end of the file.

    A duration gives the end only in a row that has a start. Without one, it describes the entire file.

    Raises:
        AllmError: A time is invalid, or a column that is not read may contain start or end times.
    """
    _infer_time_columns(columns)
    _reject_unread_time_columns(columns, paths)
    starts = _parse_times(columns, "start")
    ends = _parse_times(columns, "end")
    if "duration" in columns.names and any(
        start is not None and end is None for start, end in zip(starts, ends, strict=True)
    ):
        for index, (start, duration) in enumerate(zip(starts, _parse_times(columns, "duration"), strict=True)):
            if ends[index] is None and start is not None and duration is not None:
                ends[index] = start + duration
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if end is not None and end <= (start or 0):
            raise AllmError(
                f"{columns.table.format_location(index)}: end ({end:g} s) must be greater than start "
                f"({start or 0:g} s)."
            )
    return starts, ends


def _split_column_name(name: str) -> list[str]:
    """Split a name into words, without a format such as `(mm:ss)`. `starttime` and `tstart` are two words."""
    words: list[str] = []
    for word in split_words(re.sub(CLOCK_FORMAT_PATTERN, "", name, flags=re.I)):
        match = re.fullmatch(COMPOUND_NAME_PATTERN, word)
        words += filter(None, match.groups()) if match else [word]
    return words


def _get_seconds_per_unit(name: str) -> float | None:
    units = [word for word in _split_column_name(name) if word in SECONDS_PER_UNIT]
    return SECONDS_PER_UNIT[units[-1]] if units else 1.0


def _infer_time_columns(columns: SourceColumns) -> None:
    """Assign the columns whose name consists of one role word, and optionally a unit and neutral words."""
    name_by_word: dict[str, str] = {}
    for name in columns.list_unassigned():
        words = [word for word in _split_column_name(name) if word not in NEUTRAL_WORDS | SECONDS_PER_UNIT.keys()]
        if len(words) == 1 and words[0] in ROLE_WORDS and _get_seconds_per_unit(name):
            name_by_word.setdefault(words[0], name)
    has_weak_pair = name_by_word.keys() >= WEAK_ROLE_WORDS and _is_increasing_pair(
        columns.table, name_by_word["from"], name_by_word["to"]
    )

    def assign_role(role: str, name: str) -> None:
        if columns.can_infer(role):
            columns.names.setdefault(role, name)

    for word, name in name_by_word.items():
        if word != "offset" and (word not in WEAK_ROLE_WORDS or has_weak_pair):
            assign_role(ROLE_WORDS[word], name)
    if "offset" in name_by_word:
        if "onset" in _split_column_name(columns.names.get("start", "")):
            assign_role("end", name_by_word["offset"])
        elif {"end", "duration"} & columns.names.keys():
            assign_role("start", name_by_word["offset"])


def _reject_unread_time_columns(columns: SourceColumns, paths: list[str]) -> None:
    has_start = "start" in columns.names
    has_end = "end" in columns.names or (has_start and "duration" in columns.names)
    missing_roles = set()
    if not has_start and columns.can_infer("start"):
        missing_roles |= {"start", "offset"}
    if not has_end and columns.can_infer("end") and (has_start or missing_roles):
        missing_roles |= {"end", "offset", "duration"} if has_start else {"end"}
    if not missing_roles:
        return

    table = columns.table
    candidates = [
        name
        for name in columns.list_unassigned()
        if not PROVENANCE_WORDS.intersection(split_words(name)) and _contains_times(table, name)
    ]
    for name in candidates:
        words = _split_column_name(name)
        has_missing_role = any(ROLE_WORDS.get(word) in missing_roles for word in words)
        if has_missing_role or re.fullmatch(UNCLEAR_NAME_PATTERN, "".join(words)):
            _reject_column(table, name)
    # One half of a range is read, and the adjacent column may be the other half.
    for left_name, right_name in pairwise(table.columns):
        if not has_start and right_name == columns.names.get("end") and left_name in candidates:
            _reject_column(table, left_name)
        if not has_end and left_name == columns.names.get("start") and right_name in candidates:
            _reject_column(table, right_name)
    for name in _iter_columns_with_time_values(table, candidates, paths, has_start):
        _reject_column(table, name)


def _iter_columns_with_time_values(
    table: RawTable, candidates: list[str], paths: list[str], has_start: bool
) -> Iterator[str]:
    """Yield the `candidates` whose values indicate segments, whatever the language of their names."""
    candidates = [name for name in candidates if not IDENTIFIER_WORDS.intersection(split_words(name))]
    # Two adjacent columns with a unit or in a clock format, of which the second is always greater.
    for first_name, second_name in pairwise(name for name in candidates if _has_time_notation(table, name)):
        if _is_increasing_pair(table, first_name, second_name):
            yield first_name
    # A file is listed several times, and no complete time range tells its rows apart.
    file_count = len(set(paths))
    if table.root and file_count < len(paths):
        for name in candidates:
            if has_start or len(set(zip(paths, table.columns[name], strict=True))) > file_count:
                yield name


def _contains_times(table: RawTable, name: str) -> bool:
    """Return whether the column contains only times or time ranges, and not only zeros."""
    has_nonzero_value = False
    for text in filter(None, map(to_string, table.columns[name])):
        if len(text) > MAX_TIME_TEXT_LENGTH or not re.fullmatch(TIME_OR_RANGE_PATTERN, text):
            return False
        has_nonzero_value = has_nonzero_value or bool(text.strip("0:.,"))
    return has_nonzero_value


def _has_time_notation(table: RawTable, name: str) -> bool:
    has_unit = SECONDS_PER_UNIT.get("".join(_split_column_name(name)[-1:])) in (1.0, 0.001)
    return has_unit or ":" in to_string(table.columns[name][0])


def _is_increasing_pair(table: RawTable, first_name: str, second_name: str) -> bool:
    """Return whether both columns contain times, and the second is greater in each row that has both."""
    try:
        pairs = zip(*(table.parse_column(name, parse_seconds) for name in (first_name, second_name)), strict=True)
    except AllmError:
        return False
    return all(first < second for first, second in pairs if first is not None and second is not None)


def _reject_column(table: RawTable, name: str) -> Never:
    raise AllmError(
        f"{table.origin}: the column {name!r} may contain start or end times, but its meaning or unit is not clear. "
        "To use segments, provide start, and end or duration, in seconds, or select the columns with "
        "--columns start=NAME,end=NAME. To use entire files, pass --columns start=,end=."
    )


def _parse_times(columns: SourceColumns, role: str) -> Times:
    if role not in columns.names:
        return [None] * len(columns.table)
    name = columns.names[role]
    seconds_per_unit = _get_seconds_per_unit(name)
    if seconds_per_unit is None:
        raise AllmError(f"{columns.table.origin}: the column {name!r} counts samples or frames. Convert it to seconds.")
    try:
        return columns.parse(role, partial(parse_seconds, seconds_per_unit=seconds_per_unit))
    except AllmError as error:
        raise AllmError(f"{error} If the column {name!r} is no time in the file, pass --columns {role}=.") from error
