"""Read the label of each row from a column that its name or its values identify, or from its path."""

from allm.data.columns import SourceColumns
from allm.data.parsing import (
    BOOLEAN_VALUES,
    UNLABELED,
    format_values,
    lookup_directory_labels,
    lookup_label,
    parse_label,
    split_words,
    to_string,
)
from allm.errors import AllmError
from allm.utils.logging import logger

# A column with one of these words in its name contains a detector's or a listener's output, not the ground truth.
PREDICTION_WORDS = frozenset(["pred", "predicted", "prediction", "verdict", "decision", "guess", "output", "result"])
OPPOSITE_LABELS = {"real": "fake", "fake": "real"}


def read_labels(
    columns: SourceColumns, label_map: dict[str, str], paths: list[str], has_conversation: list[bool]
) -> list[str | None]:
    """Return "real", "fake" or None for each row. Only a row that has a conversation may have no label.

    Args:
        columns: The source columns.
        label_map: The result of `parse_label_map`. If it has the key `UNLABELED`, the label column is optional.
        paths: The audio path of each row. Without a label column, directory names such as `real/` give the labels.
        has_conversation: Whether each row has a conversation.

    Raises:
        AllmError: A label is missing or invalid, or several columns could be the label column.
    """
    table = columns.table
    is_inferred = "label" not in columns.names and columns.can_infer("label")
    if is_inferred:
        _infer_label_column(columns, label_map)
    if "label" in columns.names:
        labels = _parse_label_column(columns, label_map)
    elif is_inferred and (directory_labels := _read_directory_labels(paths, label_map)):
        labels = directory_labels
    elif UNLABELED in label_map or any(has_conversation):
        labels = [label_map.get(UNLABELED)] * len(table)
    else:
        raise AllmError(
            f"{table.format_location(0)}: there is no label column among {', '.join(table.columns)}. "
            "Add one, or select it with --columns label=NAME."
        )
    for index, label in enumerate(labels):
        if label is None and not has_conversation[index]:
            alternative = ", or add a conversation" if any(has_conversation) else ""
            raise AllmError(f"{table.format_location(index)}: the label is missing; write real or fake{alternative}.")
    return labels


def _infer_label_column(columns: SourceColumns, label_map: dict[str, str]) -> None:
    table = columns.table
    # Any column may contain 0 and 1, so numbers are no evidence of a label column.
    word_map = {value: label for value, label in label_map.items() if not value.isdigit()}
    candidates = []
    for name in columns.list_unassigned():
        values = table.columns[name]
        if PREDICTION_WORDS.intersection(split_words(name)) or not any(map(to_string, values)):
            continue
        known_values = word_map | _get_boolean_label_map(name)
        if all(lookup_label(text, known_values) for text in map(to_string, dict.fromkeys(values)) if text):
            candidates.append(name)
    if len(candidates) > 1:
        raise AllmError(
            f"{table.origin}: the columns {' and '.join(map(repr, candidates))} could each be the label. "
            "Select one with --columns label=NAME."
        )
    if candidates:
        logger.info("%s: reading the labels from the column %r.", table.origin, candidates[0])
        columns.names["label"] = candidates[0]


def _get_boolean_label_map(column_name: str) -> dict[str, str]:
    """Return the label map that a name such as `is_fake` implies for boolean values, or {} for another name."""
    label = lookup_label("".join(word for word in split_words(column_name) if word != "is"), {})
    if label is None:
        return {}
    return {text: label if is_true else OPPOSITE_LABELS[label] for text, is_true in BOOLEAN_VALUES.items()}


def _parse_label_column(columns: SourceColumns, label_map: dict[str, str]) -> list[str | None]:
    name = columns.names["label"]
    label_map = _get_boolean_label_map(name) | label_map
    try:
        return columns.parse("label", lambda text: parse_label(text, label_map) if text else None)
    except AllmError as error:
        values = set(map(to_string, set(columns.table.columns[name])))
        raise AllmError(
            f"{error} The column {name!r} contains {format_values(values)}. "
            "To read another column, pass --columns label=NAME."
        ) from error


def _read_directory_labels(paths: list[str], label_map: dict[str, str]) -> list[str | None]:
    """Return the label that each path's directories name, or [] unless each has one and both classes occur."""
    labels: list[str | None] = []
    for path in paths:
        path_labels = lookup_directory_labels(path.split("/")[:-1], label_map)
        if len(path_labels) != 1:
            return []
        labels.append(path_labels.pop())
    return labels if len(set(labels)) > 1 else []
