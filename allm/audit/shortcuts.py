"""Statistical tests of whether a shortcut feature alone predicts the label."""

from collections import Counter
from typing import Any

import numpy as np

from allm.audit.features import SHORTCUT_FEATURES, ClipFeatures, ShortcutFeature
from allm.metrics.bootstrap import encode_categories
from allm.metrics.detection import compute_eer

FAMILY_WISE_ERROR_RATE = 0.01  # probability that an audit of data without shortcuts reports one
MAX_SHORTCUT_EER = 0.4  # a weaker feature is not reported, even if a large dataset makes it significant
MIN_CLIPS_PER_CLASS = 5
NUM_FOLDS = 5
NUM_REPEATS = 5  # of the cross-validation


def find_shortcuts(clips: list[ClipFeatures], is_real: np.ndarray, seed: int, num_subsets: int = 1) -> dict[str, Any]:
    """Measure how well each shortcut feature alone predicts the label.

    Args:
        clips: The features of each clip. Clips with an error are excluded.
        is_real: Whether each clip's label is real.
        seed: Random seed of the folds, the tie-breaking and the permutation tests.
        num_subsets: Number of calls in this audit, for the Bonferroni correction.

    Returns:
        A JSON-serializable report: the `real` and `fake` clip counts, one entry in `cues` for each feature, the
        `together_eer` of all features combined, and a `note` if there are too few clips.
    """
    is_real = is_real[np.array([not clip.error for clip in clips], bool)]
    class_counts = {"real": int(is_real.sum()), "fake": int((~is_real).sum())}
    if min(class_counts.values()) < MIN_CLIPS_PER_CLASS:
        note = f"The shortcut test requires at least {MIN_CLIPS_PER_CLASS} readable clips of each class."
        return {**class_counts, "cues": [], "together_eer": None, "note": note}

    rng = np.random.default_rng(seed)
    significance_level = FAMILY_WISE_ERROR_RATE / len(SHORTCUT_FEATURES) / num_subsets
    num_permutations = round(10 / significance_level)
    fold_assignments = [_assign_stratified_folds(is_real, rng) for _ in range(NUM_REPEATS)]
    feature_columns = zip(*(clip.values for clip in clips if not clip.error), strict=True)

    combined_scores = np.zeros((NUM_REPEATS, len(is_real)))
    entries = []
    for (key, feature), column in zip(SHORTCUT_FEATURES.items(), feature_columns, strict=True):
        values = np.array(column)
        bins = _assign_quantile_bins(values) if feature.is_numeric else encode_categories(column)[0]
        binned_scores = np.stack([_compute_out_of_fold_scores(bins, is_real, folds) for folds in fold_assignments])
        combined_scores += binned_scores

        # Bins capture any relation, but they quantize a monotonic one, for which the signed value scores better.
        candidate_scores = [binned_scores]
        if feature.is_numeric:
            candidate_scores.extend(np.tile(sign * values, (NUM_REPEATS, 1)) for sign in (1, -1))
        eer = min(_compute_mean_eer(scores, is_real, rng) for scores in candidate_scores) if bins.any() else 0.5
        p_value = _run_permutation_test(bins, is_real, num_permutations, rng)
        entries.append(
            {
                "cue": key,
                "eer": eer,
                "p": p_value,
                "shortcut": p_value <= significance_level and eer <= MAX_SHORTCUT_EER,
                "real": _format_typical_value(feature, values[is_real]),
                "fake": _format_typical_value(feature, values[~is_real]),
            }
        )
    combined_eer = _compute_mean_eer(combined_scores, is_real, rng)
    return {**class_counts, "cues": entries, "together_eer": combined_eer, "note": None}


def list_shortcuts(reports_by_split: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """List the entries of `find_shortcuts` reports that are significant shortcuts, each with its `split`."""
    shortcuts: list[dict[str, Any]] = []
    for split, report in reports_by_split.items():
        shortcuts.extend({"split": split, **entry} for entry in report["cues"] if entry["shortcut"])
    return shortcuts


def build_shortcut_warnings(reports_by_split: dict[str, dict[str, Any]]) -> list[str]:
    """Build one warning for each shortcut feature, about the split in which its EER is lowest."""
    shortcuts = list_shortcuts(reports_by_split)
    warnings = []
    for key, feature in SHORTCUT_FEATURES.items():
        entries = [entry for entry in shortcuts if entry["cue"] == key]
        if not entries:
            continue
        strongest = min(entries, key=lambda entry: entry["eer"])
        location = f" in {strongest['split']}" if len(reports_by_split) > 1 else ""
        warnings.append(
            f"{feature.name.capitalize()} alone predicts the label with {strongest['eer']:.0%} EER{location} "
            f"(real: {strongest['real']}; fake: {strongest['fake']}). "
            "A detector can learn this shortcut instead of properties of the speech."
        )
    return warnings


def _assign_stratified_folds(is_real: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    order = np.lexsort([rng.random(len(is_real)), is_real])
    folds = np.empty(len(is_real), int)
    folds[order] = np.arange(len(is_real)) % NUM_FOLDS
    return folds


def _assign_quantile_bins(values: np.ndarray) -> np.ndarray:
    """Return the equal-frequency bin of each value. A value as frequent as one bin gets a separate bin."""
    num_bins = int(np.clip(np.sqrt(len(values)) / 2, 2, 24))
    edges = np.quantile(values, np.arange(1, num_bins) / num_bins, method="inverted_cdf")
    frequent_values = [edge for edge in edges if np.mean(values == edge) >= 1 / num_bins]
    codes = 2 * np.searchsorted(edges, values) + np.isin(values, frequent_values)
    return np.unique(codes, return_inverse=True)[1]


def _compute_out_of_fold_scores(bins: np.ndarray, is_real: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return each clip's log likelihood ratio, estimated from the counts of its bin in the other folds."""
    real_likelihoods = _estimate_bin_likelihoods(bins, folds, is_real)
    fake_likelihoods = _estimate_bin_likelihoods(bins, folds, ~is_real)
    return np.log(real_likelihoods / fake_likelihoods)[folds, bins]


def _estimate_bin_likelihoods(bins: np.ndarray, folds: np.ndarray, class_mask: np.ndarray) -> np.ndarray:
    """Return P(bin | class) with each fold held out, of shape `(NUM_FOLDS, num_bins)`."""
    num_bins = bins.max() + 1
    flat_indices = folds[class_mask] * num_bins + bins[class_mask]
    counts = np.bincount(flat_indices, minlength=NUM_FOLDS * num_bins).reshape(NUM_FOLDS, num_bins)
    # Additive smoothing: one pseudo-count per bin, divided between the classes by their priors.
    smoothed_counts = counts.sum(axis=0) - counts + class_mask.mean()
    return smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True)


def _compute_mean_eer(scores: np.ndarray, is_real: np.ndarray, rng: np.random.Generator) -> float:
    """Average the EER over the rows of `scores`, of shape `(NUM_REPEATS, num_clips)`.

    Ties are broken at random, because the official rule would count every tie against the feature.
    """
    jittered_scores = scores + 1e-9 * rng.random(scores.shape)
    return float(np.mean([compute_eer(row[is_real], row[~is_real]) for row in jittered_scores]))


def _run_permutation_test(
    bins: np.ndarray, is_real: np.ndarray, num_permutations: int, rng: np.random.Generator
) -> float:
    """Return the p-value of the chi-squared statistic of labels against `bins`, under label permutation."""
    bin_sizes = np.bincount(bins)
    observed_counts = np.bincount(bins, is_real)
    permuted_counts = rng.multivariate_hypergeometric(bin_sizes, int(is_real.sum()), num_permutations)
    real_counts = np.vstack([observed_counts, permuted_counts])
    statistics = ((real_counts - bin_sizes * is_real.mean()) ** 2 / bin_sizes).sum(axis=1)
    return float(np.mean(statistics >= statistics[0] - 1e-9))


def _format_typical_value(feature: ShortcutFeature, values: np.ndarray) -> str:
    """Format the median of a numeric feature, or the mode of a categorical feature with its frequency."""
    if feature.is_numeric:
        return feature.value_format.format(np.median(values))
    mode, count = Counter(values.tolist()).most_common(1)[0]
    text = feature.value_format.format(mode)
    return text if count == len(values) else f"{text} in {count / len(values):.0%}"
