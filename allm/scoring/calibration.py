"""Affine calibration (Platt scaling) of raw scores to log likelihood ratios."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit
lazy from scipy.optimize import minimize
lazy from scipy.stats import mannwhitneyu

from allm.results import Reading
lazy from allm.metrics.detection import compute_eer

BANDWIDTH_PERCENTILE = 5
CHANCE_EER = 0.5
SIGNIFICANCE_LEVEL = 0.05
MAX_UNTESTED_EER = 0.25  # a few clips can never be significant, and Platt's soft targets already limit their confidence


@dataclass(frozen=True)
class Calibration:
    """The map from a detector's raw scores to log likelihood ratios, and its decision threshold.

    Attributes:
        scale: The positive factor of the raw score.
        offset: The additive term.
        threshold: The calibrated score below which the verdict is `fake`.
        fitted: Whether `scale` and `offset` were fitted to data whose classes they separate better than chance.
        usual_bandwidth_hz: The bandwidth that 95% of the calibration audio reaches, or 0 if it is unknown.
    """

    scale: float = 1.0
    offset: float = 0.0
    threshold: float = 0.0
    fitted: bool = False
    usual_bandwidth_hz: float = 0.0

    @classmethod
    def fit(cls, readings: Sequence[Reading], is_real: Sequence[bool]) -> Calibration:
        """Fit a logistic regression to span scores, with equal weight for each class and each recording in a class.

        Args:
            readings: The raw scores of each recording. Those without spans are ignored.
            is_real: The label of each recording.

        Returns:
            The calibration. It is the identity, with `fitted` false, if a class has no spans or the scores do not
            increase with the label `real`. `fitted` is also false if the recordings fail `is_better_than_chance`.
        """
        examples = [(reading, int(label)) for reading, label in zip(readings, is_real, strict=True) if reading.spans]
        bandwidths_hz = [reading.bandwidth_hz for reading, _ in examples if reading.bandwidth_hz]
        bandwidth_hz = float(np.percentile(bandwidths_hz, BANDWIDTH_PERCENTILE)) if bandwidths_hz else 0.0
        class_counts = np.bincount([label for _, label in examples], minlength=2)
        if not class_counts.all():
            return cls(usual_bandwidth_hz=bandwidth_hz)

        span_rows = []
        for reading, label in examples:
            span_weight = 1 / len(reading.spans) / class_counts[label]
            span_rows += [(span.score, label, span_weight) for span in reading.spans]
        scores, labels, sample_weight = np.array(span_rows).T
        # Platt's soft targets keep the scale finite on a small, perfectly separated validation set.
        label_smoothing = 1 / (class_counts.min() + 2)
        targets = np.where(labels, 1 - label_smoothing, label_smoothing)
        scale, offset = _fit_logistic_regression(scores, targets, sample_weight)
        if scale <= 0:  # a negative scale would silently invert the detector's verdicts
            return cls(usual_bandwidth_hz=bandwidth_hz)
        recording_scores = np.array([np.mean([span.score for span in reading.spans]) for reading, _ in examples])
        real_mask = np.array([label for _, label in examples], bool)
        fitted = is_better_than_chance(recording_scores[real_mask], recording_scores[~real_mask])
        return cls(scale, offset, fitted=fitted, usual_bandwidth_hz=bandwidth_hz)

    def transform[Scores: (float, np.ndarray)](self, scores: Scores) -> Scores:
        """Convert raw scores to natural-log likelihood ratios."""
        return self.scale * scores + self.offset


def is_better_than_chance(real_scores: np.ndarray, fake_scores: np.ndarray) -> bool:
    """Return whether the EER is low, or is below 50% with `real_scores` significantly higher by a rank-sum test."""
    eer = compute_eer(real_scores, fake_scores)
    if eer <= MAX_UNTESTED_EER:
        return True
    if eer >= CHANCE_EER:
        return False
    return bool(mannwhitneyu(real_scores, fake_scores, alternative="greater").pvalue < SIGNIFICANCE_LEVEL)


def _fit_logistic_regression(scores: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray) -> tuple[float, float]:
    """Return the slope and intercept that minimize the weighted cross-entropy, or zeros if `scores` is constant."""
    mean, std = scores.mean(), scores.std()
    if not std > 0:
        return 0.0, 0.0
    design_matrix = np.stack([(scores - mean) / std, np.ones_like(scores)])  # (2, span_count)

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = coefficients @ design_matrix
        loss = sample_weight @ (np.logaddexp(0, logits) - targets * logits)
        gradient = design_matrix @ (sample_weight * (expit(logits) - targets))
        return loss, gradient

    slope, intercept = minimize(compute_loss_and_gradient, np.zeros(2), jac=True, tol=1e-9).x
    return float(slope / std), float(intercept - slope * mean / std)
