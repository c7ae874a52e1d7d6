"""The metrics of any system's score file. This module imports neither torch nor `datasets`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from allm.data.table import RawTable
from allm.errors import AllmError
from allm.eval.score_files import TrialKey, build_trial_key, join_scores, read_key_file, read_score_file
from allm.eval.swapped_classes import SCORE_FILE_REMEDY, describe_swapped_classes
from allm.eval.verifiers import DEFAULT_VERIFIER_NAME, get_official_verifier, load_verifier
from allm.metrics.bootstrap import (
    DEFAULT_NUM_RESAMPLES,
    MetricResults,
    compare_metrics,
    compute_metrics,
    select_resampling_groups,
)
from allm.metrics.detection import VERIFIERS, Verifier
from allm.utils.formatting import format_count, format_truncated_list

RESAMPLING_COLUMNS = ("speaker", "source", "group")  # in order of preference; `allm eval` writes `group`


def evaluate_score_file(
    score_path: Path,
    key_path: Path | None = None,
    *,
    baseline_path: Path | None = None,
    threshold: float | None = None,
    label_map: str | None = None,
    phase: str = "eval",
    verifier_specification: str | None = None,
    num_resamples: int = DEFAULT_NUM_RESAMPLES,
    seed: int = 0,
) -> dict[str, Any]:
    """Compute the metrics of a score file, and optionally compare them with those of a second system.

    Args:
        score_path: The score file. A higher score means real.
        key_path: The key file, or None if the score file has labels.
        baseline_path: Another system's score file of the same trials, for a paired bootstrap test.
        threshold: The score below which a trial is fake. By default the file's verdicts are used, or else 0.
        label_map: The meaning of nonstandard labels, as in `0=real,1=fake`.
        phase: The ASVspoof 2021 phase to evaluate.
        verifier_specification: The ASV system for t-DCF, as `load_verifier` accepts it.
        num_resamples: Number of bootstrap resamples. 0 disables the confidence intervals.
        seed: Random seed of the bootstrap.

    Returns:
        The JSON-serializable report that `allm metrics --json` prints.

    Raises:
        AllmError: If a file or an argument is invalid.
    """
    if threshold is not None and not math.isfinite(threshold):
        raise AllmError(f"--threshold must be a finite number, not {threshold}.")
    if baseline_path and not num_resamples:
        raise AllmError("--against runs a paired bootstrap test, so --bootstrap cannot be 0.")
    score_table = read_score_file(score_path)
    key = build_trial_key(read_key_file(key_path) if key_path else score_table, label_map, phase)
    groups = select_resampling_groups(key.is_real, {unit: key.get_column(unit) for unit in RESAMPLING_COLUMNS})
    verifier = load_verifier(verifier_specification) if verifier_specification else _get_default_verifier(key)

    def evaluate_table(table: RawTable) -> MetricResults:
        scores, verdicts = join_scores(table, key)
        is_scored = ~np.isnan(scores)
        if verdicts and threshold is None:
            applied_threshold = None
            is_correct = np.array(verdicts) == np.where(key.is_real, "real", "fake")
        else:
            applied_threshold = threshold or 0.0
            is_correct = ((scores >= applied_threshold) == key.is_real) & is_scored
        metrics = compute_metrics(scores, key.is_real, is_correct, groups, verifier, num_resamples, seed)
        metrics.metadata.update(threshold=applied_threshold, coverage=float(1 - (~is_scored).mean()))
        metrics.warnings.extend(_build_score_warnings(key, scores))
        return metrics

    metrics = evaluate_table(score_table)
    report = {**metrics.to_dict(), "warnings": list(metrics.warnings)}
    if baseline_path:
        baseline_metrics = evaluate_table(read_score_file(baseline_path))
        report["comparison"] = compare_metrics(metrics, baseline_metrics)
        for warning in baseline_metrics.warnings:
            if warning not in metrics.warnings:
                report["warnings"].append(f"{baseline_path}: {warning}")
    return report


def _get_default_verifier(key: TrialKey) -> Verifier | None:
    """Return the official verifier for a challenge protocol, and `DEFAULT_VERIFIER_NAME` for any other key."""
    if "challenge" in key.table.columns:
        return get_official_verifier(key.table.columns["challenge"][0], key.ids[0])
    return VERIFIERS[DEFAULT_VERIFIER_NAME]


def _build_score_warnings(key: TrialKey, scores: np.ndarray) -> list[str]:
    warnings = []
    unscored_ids = [key.ids[index] for index in np.flatnonzero(np.isnan(scores))]
    if unscored_ids:
        warnings.append(
            f"There is no score for {format_count(len(unscored_ids), 'clip')}, and a missing score counts as an error: "
            f"{format_truncated_list(unscored_ids)}."
        )
    if swap_warning := describe_swapped_classes(scores, key.is_real, SCORE_FILE_REMEDY):
        warnings.append(swap_warning)
    if scores.min() >= 0 and scores.max() <= 1:
        warnings.append(
            "Every score is from 0 to 1, which suggests probabilities. actDCF and Cllr interpret scores as log "
            "likelihood ratios, and accuracy requires a suitable --threshold."
        )
    return warnings
