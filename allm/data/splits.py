"""Select the training, validation and evaluation splits."""

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from allm.data.parsing import UNSPLIT, find_split_words, parse_split
from allm.data.rows import get_column, select_rows
from allm.errors import AllmError
from allm.utils.logging import logger

VALIDATION_FRACTION = 0.15
# (target, maximum) validation fraction of each class, for each pass of the greedy selection. The first pass adds groups
# that fit the fraction. The second serves a class that is still far short, with any group that leaves half to train on.
SELECTION_PASSES = ((VALIDATION_FRACTION, 1.5 * VALIDATION_FRACTION), (VALIDATION_FRACTION / 2, 0.5))
FRACTION_TOLERANCE = 1e-9
# The columns whose values must not occur in both splits, in order of preference. Rows are always grouped by recording.
GROUPING_COLUMNS = (("speaker", "source"), ("speaker",), ("source",), ())


def select_training_splits(data: DatasetDict) -> DatasetDict:
    """Return the `train` split, and the `validation` split if there is one. A test split is never used.

    Rows without a split are added to `train`. If there is no `train` split, the only non-test split takes its role.

    Raises:
        AllmError: There is no `train` split, and not exactly one non-test split.
    """
    _warn_about_unused_corpora(data)
    splits = dict(data)
    if UNSPLIT in splits and {"train", "validation"} & splits.keys():  # some of several corpora have no splits
        splits["train"] = concatenate_datasets([splits[name] for name in ("train", UNSPLIT) if name in splits])
        del splits[UNSPLIT]
    if "train" in splits:
        if unused_splits := sorted(splits.keys() - {"train", "validation", "test"}):
            logger.warning("Training excludes the rows whose split is %s.", " or ".join(unused_splits))
        return DatasetDict({name: splits[name] for name in ("train", "validation") if name in splits})
    candidates = [name for name in splits if "test" not in find_split_words(name)]
    if len(candidates) != 1:
        raise AllmError(f"The data has no train split, only {', '.join(splits)}. Set the split of some rows to train.")
    if candidates != [UNSPLIT]:
        logger.warning("The data has no train split, so its %s split is used for training.", candidates[0])
    return DatasetDict({"train": splits[candidates[0]]})


def select_evaluation_split(data: DatasetDict, split: str | None, default: str = "test") -> tuple[str, Dataset]:
    """Return the name and the rows of the split to evaluate on.

    Args:
        data: The loaded splits. Data without splits satisfies any request.
        split: The requested split. If None, `default` is used, or else the only split of `data`.
        default: The preferred split when `split` is None.

    Raises:
        AllmError: `data` has no such split.
    """
    name = parse_split(split or default)
    if name not in data and len(data) == 1 and (split is None or UNSPLIT in data):
        name = next(iter(data))
        if name == "train":
            raise AllmError(
                f"The data has no {default} split, only train. "
                "If the model was not trained on these rows, pass --split train."
            )
        if name != UNSPLIT:
            logger.warning("The data has no %s split, so its %s split is used.", default, name)
    if name not in data:
        raise AllmError(f"The data has no {name} split. Choose one with --split: {', '.join(data)}.")
    return name, data[name]


def require_both_classes(rows: Dataset, split: str) -> None:
    """Raise `AllmError` unless `rows` contains real and fake rows. `split` names the rows in the message."""
    missing_labels = sorted({"real", "fake"} - set(get_column(rows, "label")))
    if missing_labels:
        raise AllmError(
            f"The {split} split has no readable {' or '.join(missing_labels)} audio. Both classes are required."
        )


def hold_out_validation(rows: Dataset, seed: int) -> DatasetDict:
    """Split `rows` into `train` and `validation`, with about `VALIDATION_FRACTION` of each class in `validation`.

    The first entry of `GROUPING_COLUMNS` that leaves both classes in both splits is used, and is logged.

    Raises:
        AllmError: A class has too few recordings to occur in both splits.
    """
    is_real = np.array(get_column(rows, "label")) == "real"
    columns = {name: get_column(rows, name) for name in ("recording", "speaker", "source")}
    for grouping in GROUPING_COLUMNS:
        if not all(any(columns[name]) for name in grouping):
            continue
        group_ids = _compute_group_ids([columns[name] for name in ("recording", *grouping)])
        is_validation = _select_validation_rows(group_ids, is_real, seed)
        if is_validation is None:
            continue
        message = "The data has no validation split, so %d of %d rows were held out, grouped by %s."
        if not grouping:
            message += " No speaker or source column can be used for grouping, so validation metrics may be optimistic."
        logger.warning(message, is_validation.sum(), len(rows), " and ".join(grouping) or "recording")
        return DatasetDict(
            train=select_rows(rows, np.flatnonzero(~is_validation)),
            validation=select_rows(rows, np.flatnonzero(is_validation)),
        )
    raise AllmError(
        "A validation split requires at least two recordings of each class. "
        "Add recordings, or set the split of some rows to validation."
    )


def _warn_about_unused_corpora(data: DatasetDict) -> None:
    if "corpus" not in next(iter(data.values())).column_names:
        return
    all_corpora: set[str] = set()
    used_corpora: set[str] = set()
    for split, rows in data.items():
        corpora = set(get_column(rows, "corpus"))
        all_corpora |= corpora
        if split in ("train", "validation", UNSPLIT):
            used_corpora |= corpora
    unused_corpora = sorted(filter(None, all_corpora - used_corpora))
    if used_corpora and unused_corpora:
        logger.warning("Training excludes %s, which has no training rows.", " and ".join(unused_corpora))


def _compute_group_ids(columns: list[list[str | None]]) -> np.ndarray:
    """Return a group id for each row: the connected components of rows that share a value in any column."""
    edges = []
    for values in columns:
        first_row_by_value: dict[str, int] = {}
        for row_index, value in enumerate(values):
            if value:
                edges.append((row_index, first_row_by_value.setdefault(value, row_index)))
    row_count = len(columns[0])
    graph = sparse.coo_array((np.ones(len(edges)), np.array(edges).T), (row_count, row_count))
    _, group_ids = connected_components(graph, directed=False)
    return group_ids


def _select_validation_rows(group_ids: np.ndarray, is_real: np.ndarray, seed: int) -> np.ndarray | None:
    """Return the validation mask, or None if no selection of groups leaves every class in both splits."""
    counts = np.stack([np.bincount(group_ids, is_real), np.bincount(group_ids, ~is_real)], axis=1)
    counts = counts[:, counts.any(axis=0)]
    group_fractions = counts / counts.sum(axis=0)  # (num_groups, num_classes)
    num_groups, num_classes = group_fractions.shape
    is_selected = np.zeros(num_groups, bool)
    selected_fractions = np.zeros(num_classes)
    group_order = np.random.default_rng(seed).permutation(num_groups)
    for target_fraction, max_fraction in SELECTION_PASSES:
        for group in group_order:
            is_below_target = selected_fractions < target_fraction - FRACTION_TOLERANCE
            if is_selected[group] or not np.any(is_below_target & (group_fractions[group] > 0)):
                continue
            if np.all(selected_fractions + group_fractions[group] <= max_fraction + FRACTION_TOLERANCE):
                is_selected[group] = True
                selected_fractions += group_fractions[group]
    return is_selected[group_ids] if selected_fractions.all() else None
