"""Build a validation split that shares no audio with the training data."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from allm.audio.fingerprint import find_matches
from allm.data.rows import get_column, wrap_arrow_table
from allm.data.splits import hold_out_validation
from allm.errors import AllmError
from allm.training.data_validation import InspectedRows
from allm.training.duplicates import find_duplicates, group_duplicates
from allm.utils.formatting import format_truncated_list
from allm.utils.logging import logger

MAX_EXCLUDED_FRACTION = 0.5  # of each class in a split


class DisjointSplits(NamedTuple):
    """The result of `separate_splits`.

    Attributes:
        train: The training rows.
        validation: The validation rows.
        excluded_ids: The ids of the rows that were excluded as duplicates, by split.
    """

    train: InspectedRows
    validation: InspectedRows
    excluded_ids: dict[str, list[str]]


def separate_splits(train: InspectedRows, validation: InspectedRows | None, seed: int) -> DisjointSplits:
    """Keep each piece of audio in one split only.

    Shared audio is excluded from `train`. If that would exclude more than `MAX_EXCLUDED_FRACTION` of a class, it is
    excluded from `validation` instead. If `validation` is None, or would then lack a class, one is held out of `train`.

    Raises:
        AllmError: There are too few distinct recordings for two splits.
    """
    excluded_ids: dict[str, list[str]] = {}
    if validation is not None:
        is_shared = find_duplicates(train, validation) >= 0
        if _is_minor_fraction(train, is_shared):
            train = _exclude_rows(train, is_shared, "train", "the validation split", excluded_ids)
            return DisjointSplits(train, validation, excluded_ids)
        labels = set(get_column(validation.rows, "label"))
        is_shared = find_duplicates(validation, train) >= 0
        validation = _exclude_rows(validation, is_shared, "validation", "the train split", excluded_ids)
        if set(get_column(validation.rows, "label")) == labels:
            return DisjointSplits(train, validation, excluded_ids)
        logger.warning("The rest of the validation split lacks a class, so it is not used.")

    train, validation = _hold_out_groups(train, seed)
    # `group_duplicates` follows one match per row and comparison, so it can miss a link.
    is_shared = find_duplicates(train, validation) >= 0
    train = _exclude_rows(train, is_shared, "train", "the validation split", excluded_ids)
    return DisjointSplits(train, validation, excluded_ids)


def exclude_parent_audio(splits: DisjointSplits, parent_fingerprints: np.ndarray) -> DisjointSplits:
    """Exclude the validation rows on which the model of `--init_from` was trained.

    Raises:
        AllmError: That leaves the validation split without a class.
    """
    is_shared = find_matches(splits.validation.fingerprints, parent_fingerprints) >= 0
    excluded_ids = dict(splits.excluded_ids)
    validation = _exclude_rows(
        splits.validation, is_shared, "validation", "the training data of --init_from", excluded_ids
    )
    missing_labels = set(get_column(splits.validation.rows, "label")) - set(get_column(validation.rows, "label"))
    if missing_labels:
        raise AllmError(
            f"The model of --init_from was trained on all {' and '.join(sorted(missing_labels))} audio of the "
            "validation split. Repeat its --data and --seed, or add a validation split of other recordings."
        )
    return DisjointSplits(splits.train, validation, excluded_ids)


def _hold_out_groups(split: InspectedRows, seed: int) -> tuple[InspectedRows, InspectedRows]:
    """Apply `hold_out_validation`, with each group of duplicates as one recording."""
    columns = {name: pa.array(get_column(split.rows, name), pa.string()) for name in ("label", "speaker", "source")}
    columns["recording"] = pa.array(group_duplicates(split).astype(str))
    columns["index"] = pa.array(range(len(split.rows)))
    data = hold_out_validation(wrap_arrow_table(pa.table(columns)), seed)
    train, validation = (split.select(np.array(get_column(data[name], "index"))) for name in ("train", "validation"))
    return train, validation


def _is_minor_fraction(split: InspectedRows, mask: np.ndarray) -> bool:
    labels = np.array(get_column(split.rows, "label"))
    row_counts = Counter(labels)
    return all(count <= MAX_EXCLUDED_FRACTION * row_counts[label] for label, count in Counter(labels[mask]).items())


def _exclude_rows(
    split: InspectedRows, mask: np.ndarray, split_name: str, other_data: str, excluded_ids: dict[str, list[str]]
) -> InspectedRows:
    """Return `split` without the rows in `mask`. Log their ids, and add them to `excluded_ids`."""
    row_ids = np.array(get_column(split.rows, "id"), object)[mask].tolist()
    if row_ids:
        message = "%d %s rows are excluded, because their audio is also in %s: %s."
        logger.warning(message, len(row_ids), split_name, other_data, format_truncated_list(row_ids, 3))
        excluded_ids[split_name] = excluded_ids.get(split_name, []) + row_ids
    return split.select(np.flatnonzero(~mask))
