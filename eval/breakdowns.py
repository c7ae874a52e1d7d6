"""Error analysis: metrics by metadata column, confusion matrices, and the most confident errors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from allm.eval.task import BREAKDOWN_COLUMNS, TrialTable
from allm.metrics.bootstrap import encode_categories
from allm.metrics.detection import compute_eer, impute_missing_scores

FAKE_ONLY_COLUMNS = ("generator", "vocoder")  # each category is tested against all real clips
# A column with more categories, or with under 3 clips per category, is treated as an identifier.
MAX_BREAKDOWN_CATEGORIES = 300
MAX_WORST_ERRORS_PER_CLASS = 10
WORST_ERROR_COLUMNS = ("generator", "source")
NO_PREDICTION = "no answer"
MISSING_CATEGORY = "(not given)"


def compute_breakdowns(
    columns: dict[str, list[str]], scores: np.ndarray, is_real: np.ndarray, is_correct: np.ndarray
) -> dict[str, list[dict[str, Any]]]:
    """Compute the EER, error rates and coverage of each category of each column in `BREAKDOWN_COLUMNS`.

    Args:
        columns: The metadata of each trial, by column name.
        scores: The score of each trial. A NaN counts as an error.
        is_real: Whether each trial's label is real.
        is_correct: Whether each trial's verdict equals its label.

    Returns:
        For each column with a suitable number of categories, one entry per category, sorted by category.
    """
    is_scored = ~np.isnan(scores)
    scores = impute_missing_scores(scores, is_real)
    max_categories = np.clip(len(is_real) // 3, 10, MAX_BREAKDOWN_CATEGORIES)
    breakdowns = {}
    for name in BREAKDOWN_COLUMNS:
        if not any(columns.get(name, ())):
            continue
        codes, categories = encode_categories(columns[name])
        is_fake_only = name in FAKE_ONLY_COLUMNS
        present_codes = np.unique(codes[~is_real] if is_fake_only else codes)
        min_categories = 1 if is_fake_only else 2
        if not min_categories <= len(present_codes) <= max_categories:
            continue
        entries = []
        for code in sorted(present_codes, key=categories.__getitem__):
            category_mask = codes == code
            fake_mask = category_mask & ~is_real
            real_mask = is_real if is_fake_only else category_mask & is_real
            has_real, has_fake = real_mask.any(), fake_mask.any()
            entries.append(
                {
                    "value": categories[code] or MISSING_CATEGORY,
                    "real": int(real_mask.sum()),
                    "fake": int(fake_mask.sum()),
                    "eer": compute_eer(scores[real_mask], scores[fake_mask]) if has_real and has_fake else None,
                    "real_wrong": float((~is_correct[real_mask]).mean()) if has_real else None,
                    "fake_wrong": float((~is_correct[fake_mask]).mean()) if has_fake else None,
                    "coverage": float(is_scored[fake_mask if is_fake_only else category_mask].mean()),
                }
            )
        breakdowns[name] = entries
    return breakdowns


def compute_confusion_matrix(
    labels: Sequence[str | None], predicted_labels: Sequence[str | None], classes: tuple[str, ...]
) -> dict[str, Any]:
    """Compute `accuracy` and `counts[label][predicted_label]`. A prediction outside `classes` is `NO_PREDICTION`."""
    predicted_classes = (label if label in classes else NO_PREDICTION for label in predicted_labels)
    pair_counts = Counter(zip(labels, predicted_classes, strict=True))
    counts = {}
    for label in classes:
        counts[label] = {predicted: pair_counts[label, predicted] for predicted in (*classes, NO_PREDICTION)}
    num_correct = sum(pair_counts[label, label] for label in classes)
    return {"accuracy": num_correct / len(labels), "counts": counts}


def find_worst_errors(
    trials: TrialTable, scores: np.ndarray, is_real: np.ndarray, is_correct: np.ndarray
) -> list[dict[str, Any]]:
    """List the misclassified real clips with the lowest scores, then the misclassified fakes with the highest."""
    errors = []
    for label, class_mask, sign in (("real", is_real, 1), ("fake", ~is_real, -1)):
        error_indices = np.flatnonzero(class_mask & ~is_correct & ~np.isnan(scores))
        order = np.argsort(sign * scores[error_indices], kind="stable")
        for index in error_indices[order[:MAX_WORST_ERRORS_PER_CLASS]]:
            metadata = {name: trials.columns[name][index] for name in WORST_ERROR_COLUMNS if name in trials.columns}
            errors.append({"id": trials.ids[index], "label": label, "score": float(scores[index]), **metadata})
    return errors
