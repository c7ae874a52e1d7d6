"""Metrics with bootstrap confidence intervals, and the paired bootstrap test between two systems."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allm.metrics.detection import (
    METRIC_TITLES,
    SortedTrials,
    Verifier,
    compute_eer_and_threshold,
    impute_missing_scores,
)

CONFIDENCE_LEVEL = 0.95
DEFAULT_NUM_RESAMPLES = 1000
MAX_RESAMPLES = 100_000
MIN_GROUPS_PER_CLASS = 5  # fewer groups cannot estimate the between-group variance
MIN_GROUPS_WITHOUT_CLIP_RESAMPLING = 15
PAIRED_TEST_METRICS = ("eer", "min_dcf", "cllr", "macro_f1")


@dataclass(frozen=True)
class ResamplingGroups:
    """The clusters of trials that the bootstrap resamples.

    Attributes:
        unit: The column that defines the groups, such as `speaker`, or `clip` if each trial is its own group.
        group_ids: Zero-based group of each trial, of shape `(num_trials,)`.
    """

    unit: str
    group_ids: np.ndarray

    @property
    def num_groups(self) -> int:
        """The number of distinct groups."""
        return int(self.group_ids.max()) + 1

    @property
    def resamples_clips(self) -> bool:
        """Whether clips are resampled too, because a few groups can agree by chance and narrow the interval."""
        return self.unit != "clip" and self.num_groups < MIN_GROUPS_WITHOUT_CLIP_RESAMPLING


@dataclass(frozen=True)
class MetricResults:
    """The metrics of one set of scores.

    Attributes:
        values: The value of each metric, or None if it is undefined.
        resampled_values: The value of each defined metric in every bootstrap resample. Empty without resampling.
        metadata: Trial counts, the verifier and the bootstrap settings.
        warnings: Messages about the limits of these metrics.
    """

    values: dict[str, float | None]
    resampled_values: dict[str, np.ndarray]
    metadata: dict[str, Any]
    warnings: list[str]

    @property
    def intervals(self) -> dict[str, list[float]]:
        """The `[low, high]` percentile confidence interval of each resampled metric."""
        return {name: _compute_interval(values) for name, values in self.resampled_values.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the values, intervals and metadata as one JSON-serializable dictionary."""
        return {**self.values, "intervals": self.intervals, **self.metadata}


def encode_categories(values: Sequence[Any]) -> tuple[np.ndarray, list[Any]]:
    """Encode `values` as integer codes, numbered in order of first appearance.

    Returns:
        The code of each element of `values`, and the category that each code represents.
    """
    code_by_category = {category: code for code, category in enumerate(dict.fromkeys(values))}
    codes = np.fromiter(map(code_by_category.__getitem__, values), np.int64, len(values))
    return codes, list(code_by_category)


def select_resampling_groups(is_real: np.ndarray, columns: Mapping[str, Sequence[str | None]]) -> ResamplingGroups:
    """Group trials by the first column that has at least `MIN_GROUPS_PER_CLASS` groups in each class.

    Args:
        is_real: Whether each trial's label is real.
        columns: Candidate grouping columns, in order of preference. A trial with an empty value is its own group.

    Returns:
        The groups of the selected column, or one group per clip if no column qualifies.
    """
    for unit, values in columns.items():
        if not any(values):
            continue
        group_ids, groups = encode_categories([value or index for index, value in enumerate(values)])
        class_masks = [mask for mask in (is_real, ~is_real) if mask.any()]
        groups_per_class = [np.count_nonzero(np.bincount(group_ids[mask])) for mask in class_masks]
        if min(groups_per_class) >= MIN_GROUPS_PER_CLASS and len(groups) < len(values):
            return ResamplingGroups(unit, group_ids)
    return ResamplingGroups("clip", np.arange(len(is_real)))


def compute_metrics(
    scores: np.ndarray,
    is_real: np.ndarray,
    is_correct: np.ndarray,
    groups: ResamplingGroups,
    verifier: Verifier | None = None,
    num_resamples: int = 0,
    seed: int = 0,
) -> MetricResults:
    """Compute every detection metric, with bootstrap confidence intervals.

    The resamples depend only on `is_real`, `groups` and `seed`, so two systems on the same trials are paired.

    Args:
        scores: Natural-log likelihood ratios, of shape `(num_trials,)`. A NaN counts as an error.
        is_real: Whether each trial's label is real.
        is_correct: Whether each trial's verdict equals its label.
        groups: The clusters to resample.
        verifier: The ASV system for t-DCF, or None to omit t-DCF.
        num_resamples: Number of bootstrap resamples. 0 disables the intervals.
        seed: Random seed of the resampling.
    """
    valid_scores = scores[~np.isnan(scores)]
    scores = impute_missing_scores(scores, is_real)
    has_both_classes = bool(is_real.any() and not is_real.all())
    warnings = []
    if not has_both_classes:
        label = "real" if is_real[0] else "fake"
        warnings.append(
            f"Every clip is {label}, so only accuracy and recall_{label} are defined. "
            "The other metrics require both real and fake clips."
        )
    elif len(valid_scores) > 2 and np.isin(valid_scores, [valid_scores.min(), valid_scores.max()]).all():
        verifier = None
        warnings.append(
            "The scores have fewer than 3 distinct values. Ties count against a system in EER, and t-DCF is undefined."
        )

    sorted_trials = SortedTrials(scores, is_real, is_correct, verifier)
    values = {name: None if math.isnan(value) else value for name, value in sorted_trials.compute_metrics().items()}
    values["eer_threshold"] = None
    if has_both_classes:
        _, values["eer_threshold"] = compute_eer_and_threshold(scores[is_real], scores[~is_real])

    resamples = _resample_metrics(sorted_trials, groups, num_resamples, seed)
    resampled_values = {}
    for name in METRIC_TITLES:
        if resamples and values[name] is not None:
            resampled_values[name] = np.array([resample[name] for resample in resamples])

    metadata = {
        "n_bonafide": int(is_real.sum()),
        "n_spoof": int((~is_real).sum()),
        "verifier": verifier._asdict() if verifier and has_both_classes else None,
        "bootstrap": {
            "draws": num_resamples,
            "level": CONFIDENCE_LEVEL,
            "unit": groups.unit,
            "groups": groups.num_groups,
            "clips_too": groups.resamples_clips,
        },
    }
    return MetricResults(values, resampled_values, metadata, warnings)


def compare_metrics(first: MetricResults, second: MetricResults) -> dict[str, dict[str, Any]]:
    """Run a paired bootstrap test on two systems that were evaluated on the same trials and resamples.

    Returns:
        For each defined metric of `PAIRED_TEST_METRICS`: the `difference` (`first` minus `second`), its confidence
        `interval`, and the two-sided p-value `p` for the null hypothesis of no difference. Empty without resamples.
    """
    comparison = {}
    for name in PAIRED_TEST_METRICS:
        first_value, second_value = first.values[name], second.values[name]
        if first_value is None or second_value is None or not first.resampled_values:
            continue
        differences = first.resampled_values[name] - second.resampled_values[name]
        tail_count = int(min(np.sum(differences <= 0), np.sum(differences >= 0)))
        comparison[name] = {
            "difference": first_value - second_value,
            "interval": _compute_interval(differences),
            "p": min(1.0, 2 * (tail_count + 1) / (len(differences) + 1)),
        }
    return comparison


def _resample_metrics(
    sorted_trials: SortedTrials, groups: ResamplingGroups, num_resamples: int, seed: int
) -> list[dict[str, float]]:
    """Compute the metrics of `num_resamples` resamples. A resample that omits a class is rejected and redrawn."""
    rng = np.random.default_rng(seed)
    group_ids = groups.group_ids[sorted_trials.order]
    num_groups, resamples_clips = groups.num_groups, groups.resamples_clips
    resamples: list[dict[str, float]] = []
    while len(resamples) < num_resamples:
        counts = _sample_counts(rng, num_groups)[group_ids]
        if resamples_clips:
            counts *= _sample_counts(rng, len(group_ids))[sorted_trials.order]
        real_counts, fake_counts = counts[: sorted_trials.num_real], counts[sorted_trials.num_real :]
        if _is_class_retained(real_counts) and _is_class_retained(fake_counts):
            resamples.append(sorted_trials.compute_metrics(counts))
    return resamples


def _sample_counts(rng: np.random.Generator, size: int) -> np.ndarray:
    """Sample `size` indices with replacement, and return the number of occurrences of each index."""
    return np.bincount(rng.integers(size, size=size), minlength=size)


def _is_class_retained(counts: np.ndarray) -> bool:
    # The first 64 counts nearly always include a nonzero one, which avoids a scan of the full array.
    return bool(len(counts) == 0 or counts[:64].any() or counts.any())


def _compute_interval(resampled_values: np.ndarray) -> list[float]:
    return np.quantile(resampled_values, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]).tolist()
