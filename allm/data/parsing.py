"""Parse column names, labels, splits, times and channels.

A cell parser raises `ValueError` with the cause and the fix. `RawTable.parse_column` adds the file and the line.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from allm.errors import AllmError
from allm.utils.formatting import format_truncated_list
from allm.utils.paths import expand_path

# For each canonical column name, its accepted aliases in order of precedence.
COLUMN_ALIASES = {
    "path": "path file file_name filename file_path filepath audio audio_path audio_file audio_filepath wav",
    "label": "label real_or_fake key class cm_label",
    "split": "split subset partition",
    "start": "start start_s start_sec start_seconds start_time",
    "end": "end end_s end_sec end_seconds end_time stop",
    "duration": "duration duration_s duration_sec duration_seconds",
    "channel": "channel",
    "speaker": "speaker speaker_id speaker_name spk",
    "source": "source",
    "generator": "generator attack attack_id system system_id model_name",
    "codec": "codec compression",
    "language": "language lang",
    "messages": "messages",
    "question": "question",
    "answer": "answer",
    "sampling_rate": "sampling_rate sample_rate sr",
    "score": "cm_score score scores llr",
    "utterance": "utterance utterance_id utt utt_id trial trial_id id",
}
LABEL_ALIASES = {
    **dict.fromkeys(["real", "bonafide", "genuine"], "real"),
    **dict.fromkeys(["fake", "spoof", "spoofed", "spoofing", "deepfake"], "fake"),
}
SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "development"], "validation"),
    **dict.fromkeys(["test", "testing", "tst", "eval", "evaluation", "holdout", "heldout"], "test"),
}
HELD_OUT_SPLITS = frozenset(["validation", "test"])
BOOLEAN_VALUES = {**dict.fromkeys(["1", "true", "yes", "y"], True), **dict.fromkeys(["0", "false", "no", "n"], False)}
CHANNEL_ALIASES = {"left": 0, "l": 0, "right": 1, "r": 1}
UNSPLIT = "all"  # the split name of data that has no splits
UNLABELED = ""  # the label map key that gives the label of unlabeled audio
MAX_TIME_SECONDS = 10_000_000
MAX_LISTED_VALUES = 12
MAX_LISTED_VALUE_LENGTH = 40
MAX_SHORT_NAME_LENGTH = 80
MAX_SHORT_NAME_DEPTH = 3

type ColumnOverrides = Mapping[str, Sequence[str]]  # the source names of each canonical name, in order of precedence


def normalize_key(text: str) -> str:
    """Casefold `text` and remove separators, so that `Bona-fide`, `bona fide` and `BONAFIDE` are equal."""
    return re.sub(r"[\W_]+", "", text.casefold())


def split_words(text: str) -> list[str]:
    """Split `text` into casefolded words and numbers, so that `Start time`, `start_time` and `startTime` are equal."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


_COLUMN_ALIAS_KEYS = {name: list(map(normalize_key, aliases.split())) for name, aliases in COLUMN_ALIASES.items()}


def find_columns(source_names: list[str], overrides: ColumnOverrides | None = None) -> dict[str, str]:
    """Map canonical column names to the matching `source_names`. The first alias in `COLUMN_ALIASES` wins.

    Args:
        source_names: The column names of a table.
        overrides: Names that replace the aliases of some canonical names. They match no other canonical name.
    """
    source_name_by_key = {normalize_key(name): name for name in reversed(source_names)}
    override_keys = {role: list(map(normalize_key, names)) for role, names in (overrides or {}).items()}
    reserved_keys = {key for keys in override_keys.values() for key in keys}
    columns = {}
    for canonical_name, alias_keys in (_COLUMN_ALIAS_KEYS | override_keys).items():
        for key in alias_keys:
            if key and key in source_name_by_key and (canonical_name in override_keys or key not in reserved_keys):
                columns[canonical_name] = source_name_by_key[key]
                break
    return columns


def parse_column_overrides(text: str | None) -> ColumnOverrides:
    """Parse a `--columns` value such as `label=truth,split=`. An empty name means that there is no such column.

    Raises:
        AllmError: `text` is malformed, or names an unknown role.
    """
    overrides: dict[str, list[str]] = {}
    for entry in text.split(",") if text else []:
        role_name, separator, source_name = entry.partition("=")
        role = next(iter(find_columns([role_name])), None)
        if not separator or role is None:
            raise AllmError(
                f"--columns {text!r} must look like label=truth,split=usage. The roles are {', '.join(COLUMN_ALIASES)}."
            )
        overrides.setdefault(role, []).append(source_name.strip())
    return overrides


def to_string(value: Any) -> str:
    """Convert a cell value to stripped text.

    None and NaN become the empty string. `1.0` becomes `1`, because spreadsheets and data frames store integers as
    floats.
    """
    if value is None or value != value:
        return ""
    text = str(value).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def format_values(values: set[str]) -> str:
    """Format the distinct non-empty values of a column for an error message."""
    quoted_values = [repr(value[:MAX_LISTED_VALUE_LENGTH]) for value in sorted(values) if value]
    return format_truncated_list(quoted_values, MAX_LISTED_VALUES)


def normalize_unicode(value: Any) -> str:
    """Convert a cell value to NFC text. Use it for values that are compared, never for paths that are opened."""
    return unicodedata.normalize("NFC", to_string(value))


def parse_label_map(text: str | None) -> dict[str, str]:
    """Parse a `--label_map` value such as `0=real,1=fake`.

    Returns:
        A mapping from each casefolded source label to "real" or "fake".

    Raises:
        AllmError: `text` is malformed, or maps one source label to both classes.
    """
    pairs = []
    for entry in text.split(",") if text else []:
        source_label, _, target_label = entry.partition("=")
        label = LABEL_ALIASES.get(normalize_key(target_label))
        if not source_label.strip() or label is None:
            raise AllmError(f"--label_map {text!r} must look like 0=real,1=fake.")
        pairs.append((normalize_unicode(source_label).casefold(), label))
    label_map = dict(pairs)
    if len(label_map) < len(set(pairs)):
        raise AllmError(f"--label_map {text!r} maps one label to both real and fake. Map each label to one class.")
    return label_map


def lookup_label(text: str, label_map: dict[str, str]) -> str | None:
    """Return "real" or "fake" for `text`, or None if it is in neither `label_map` nor `LABEL_ALIASES`."""
    return label_map.get(normalize_unicode(text).casefold()) or LABEL_ALIASES.get(normalize_key(text))


def lookup_directory_labels(directory_names: Iterable[str], label_map: dict[str, str]) -> set[str]:
    """Return the labels that occur among the directory names of one path."""
    return {label for name in directory_names if (label := lookup_label(name, label_map))}


def parse_label(text: str, label_map: dict[str, str]) -> str:
    """Parse a label as "real" or "fake". `label_map` takes precedence over `LABEL_ALIASES`."""
    if not text:
        raise ValueError("the label is missing; write real or fake")
    if label := lookup_label(text, label_map):
        return label
    raise ValueError(
        f"the label {text!r} is neither real nor fake; correct it, or map it with "
        f"--label_map {text + '=real,...'!r} or {text + '=fake,...'!r}"
    )


def lookup_split(text: str) -> str | None:
    """Return the canonical name of a split such as `dev` or `Test set`, or None if `text` is no split name."""
    return SPLIT_ALIASES.get(re.sub(r"(set|split|data)$", "", normalize_key(text)))


def find_split_words(text: str) -> set[str]:
    """Return the canonical splits that the words of `text` name: `test-clean` gives {"test"}."""
    return set(filter(None, map(lookup_split, [text, *split_words(text)])))


def lookup_directory_splits(directories: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], str | None]:
    """Return the split that each directory's path components name, or None.

    Names such as `test-clean` count only if they divide all the directories into several splits. Otherwise they are
    the names of another corpus's parts.
    """
    splits = {names: next(filter(None, map(lookup_split, names)), None) for names in set(directories)}
    word_splits = {names: {split} if split else find_split_words("/".join(names)) for names, split in splits.items()}
    if all(len(found) == 1 for found in word_splits.values()) and len(set().union(*word_splits.values())) > 1:
        return {names: found.pop() for names, found in word_splits.items()}
    return splits


def parse_split(text: str) -> str:
    """Return the canonical name of a split. A name that is not in `SPLIT_ALIASES` is only casefolded."""
    if not text:
        raise ValueError("the split is missing; write train, validation or test")
    return lookup_split(text) or text.casefold()


def parse_seconds(text: str, seconds_per_unit: float = 1.0) -> float | None:
    """Parse `90`, `1.5`, `1,5`, `2 s`, `300 ms`, `1:30` or `0:01:30.5` as seconds. Return None if `text` is empty.

    `seconds_per_unit` scales a plain number. It does not apply to the clock formats.
    """
    if not text:
        return None
    if match := re.fullmatch(r"([\d.,]+)\s?(ms|s|sec)", text):
        text, seconds_per_unit = match[1], 0.001 if match[2] == "ms" else 1.0
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the time {text!r} could be thousands or decimals; write seconds with a point, as in 1.5")
    if not re.fullmatch(r"(\d+:){0,2}(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", text):
        raise ValueError(f"{text!r} is not a time; write seconds (90.5) or minutes and seconds (1:30.5)")
    components = text.replace(",", ".").split(":")
    seconds = sum(float(component) * 60**exponent for exponent, component in enumerate(reversed(components)))
    if len(components) == 1:
        seconds *= seconds_per_unit
    if not math.isfinite(seconds) or seconds > MAX_TIME_SECONDS:
        raise ValueError(f"the time {text!r} exceeds the limit of {MAX_TIME_SECONDS:,} s")
    return seconds


def parse_channel(text: str) -> int | None:
    """Parse a zero-based channel index, `left` or `right`. Return None if `text` is empty."""
    if not text:
        return None
    if text.casefold() in CHANNEL_ALIASES:
        return CHANNEL_ALIASES[text.casefold()]
    if not re.fullmatch(r"[0-9]{1,4}", text):
        raise ValueError(f"{text!r} is not a channel; write a zero-based index, left or right")
    return int(text)


def build_short_names(names: list[str]) -> list[str]:
    """Build a unique short name, valid as a file name, for each model or dataset path in `names`.

    A short name is the last path component. If those collide, up to `MAX_SHORT_NAME_DEPTH` components are used, and
    then a numeric prefix.
    """
    path_parts = [expand_path(name).resolve().parts for name in names]
    for depth in range(1, MAX_SHORT_NAME_DEPTH + 1):
        short_names = [_sanitize_file_name("-".join(parts[-depth:])) for parts in path_parts]
        if len({name.casefold() for name in short_names}) == len(short_names):
            return short_names
    return [f"{number}-{name}" for number, name in enumerate(short_names, 1)]


def _sanitize_file_name(text: str) -> str:
    sanitized = re.sub(r"[^\w.-]+", "_", text).strip("._-")
    return sanitized[-MAX_SHORT_NAME_LENGTH:] or "_"
