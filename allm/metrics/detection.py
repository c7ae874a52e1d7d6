"""Detection metrics, as the official ASVspoof packages define them.

A higher score means real, and rates are fractions. A miss is a real trial that is rejected, and a false alarm is a
fake trial that is accepted.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

# ASVspoof 5: a spoof prior of 0.05 and costs of 1 and 10 give DCF = 1.9 Pmiss + Pfa.
MISS_WEIGHT = 1.9
BAYES_THRESHOLD = -math.log(MISS_WEIGHT)
# The JSON key and the display name of each metric, in output order.
METRIC_TITLES = {
    "eer": "EER",
    "min_dcf": "minDCF",
    "act_dcf": "actDCF",
    "cllr": "Cllr",
    "min_tdcf_2021": "min t-DCF (2021)",
    "min_tdcf_2019": "min t-DCF (2019)",
    "roc_auc": "ROC AUC",
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "precision_real": "Precision, real",
    "recall_real": "Recall, real",
    "f1_real": "F1, real",
    "precision_fake": "Precision, fake",
    "recall_fake": "Recall, fake",
    "f1_fake": "F1, fake",
}


class Verifier(NamedTuple):
    """Error rates of an automatic speaker verification (ASV) system at its EER threshold, as t-DCF requires.

    Attributes:
        name: Display name of the system.
        miss: Fraction of target trials that it rejects.
        false_alarm: Fraction of nontarget trials that it accepts.
        spoof_accepted: Fraction of spoof trials that it accepts.
    """

    name: str
    miss: float
    false_alarm: float
    spoof_accepted: float

    @classmethod
    def from_scores(
        cls, name: str, target_scores: np.ndarray, nontarget_scores: np.ndarray, spoof_scores: np.ndarray
    ) -> Verifier:
        """Compute the error rates at the EER threshold of `target_scores` against `nontarget_scores`."""
        _, threshold = compute_eer_and_threshold(target_scores, nontarget_scores)
        return cls(
            name,
            miss=float(np.mean(target_scores < threshold)),
            false_alarm=float(np.mean(nontarget_scores >= threshold)),
            spoof_accepted=float(np.mean(spoof_scores >= threshold)),
        )

    @property
    def costs(self) -> tuple[float, float, float]:
        """The t-DCF coefficients C0, C1 and C2.

        The target, nontarget and spoof priors are 0.9405, 0.0095 and 0.05. A miss costs 1, and a false alarm 10.
        """
        cost_floor = 0.9405 * self.miss + 0.095 * self.false_alarm
        return cost_floor, 0.9405 - cost_floor, 0.5 * self.spoof_accepted


VERIFIERS = {
    "asvspoof2019": Verifier("ASVspoof 2019 LA eval", 0.024581005586592177, 0.024604674888228765, 0.7606524529601453),
    "asvspoof5": Verifier("ASVspoof 5", 0.01880141010575793, 0.01881016557566423, 0.4607082907604729),
}


def compute_det_curve(real_scores: np.ndarray, fake_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the detection error tradeoff (DET) curve, with one operating point per trial.

    A tie between a real and a fake score counts against the system.

    Returns:
        The miss rates, false alarm rates and thresholds, each of shape `(num_trials + 1,)`.
    """
    scores = np.concatenate([real_scores, fake_scores])
    order = np.argsort(scores, kind="stable")
    num_real_rejected = np.r_[0, np.cumsum(order < len(real_scores))]
    num_fake_rejected = np.arange(len(order) + 1) - num_real_rejected
    num_fake_accepted = len(fake_scores) - num_fake_rejected
    thresholds = np.r_[scores[order[0]] - 0.001, scores[order]]
    return num_real_rejected / len(real_scores), num_fake_accepted / len(fake_scores), thresholds


def compute_eer_and_threshold(real_scores: np.ndarray, fake_scores: np.ndarray) -> tuple[float, float]:
    """Compute the equal error rate and the score threshold at which it occurs."""
    miss_rates, false_alarm_rates, thresholds = compute_det_curve(real_scores, fake_scores)
    index = np.argmin(np.abs(miss_rates - false_alarm_rates))
    return float(miss_rates[index] + false_alarm_rates[index]) / 2, float(thresholds[index])


def compute_eer(real_scores: np.ndarray, fake_scores: np.ndarray) -> float:
    """Compute the equal error rate."""
    eer, _ = compute_eer_and_threshold(real_scores, fake_scores)
    return eer


def compute_cllr(real_scores: np.ndarray, fake_scores: np.ndarray) -> float:
    """Compute the log likelihood ratio cost, in bits, of natural-log scores. An uninformative system has Cllr 1."""
    return float(_compute_log_loss_bits(real_scores).mean() + _compute_log_loss_bits(-fake_scores).mean()) / 2


def impute_missing_scores(scores: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Replace each NaN with a score of the wrong sign whose magnitude exceeds that of every other score."""
    is_missing = np.isnan(scores)
    magnitude = np.abs(scores[~is_missing]).max(initial=0) + 1
    wrong_scores = np.where(is_real, -magnitude, magnitude)
    return np.where(is_missing, wrong_scores, scores)


class SortedTrials:
    """Trials that are sorted once, so that each bootstrap resample takes linear time.

    Args:
        scores: Finite scores, of shape `(num_trials,)`.
        is_real: Whether each trial's label is real.
        is_correct: Whether each trial's verdict equals its label.
        verifier: The ASV system for t-DCF, or None to omit t-DCF.

    Attributes:
        order: Trial indices: the real trials by ascending score, then the fake trials by ascending score.
        num_real: Number of real trials.
    """

    def __init__(
        self, scores: np.ndarray, is_real: np.ndarray, is_correct: np.ndarray, verifier: Verifier | None = None
    ) -> None:
        order = np.argsort(scores)
        self.order = np.r_[order[is_real[order]], order[~is_real[order]]]
        self.num_real = int(is_real.sum())
        self._verifier = verifier

        real_scores, fake_scores = np.split(scores[self.order], [self.num_real])
        is_real_correct, is_fake_correct = np.split(is_correct[self.order], [self.num_real])
        # Per-trial terms, (4, num_trials): count, correct verdict, error at BAYES_THRESHOLD, log loss.
        is_miss, real_losses = real_scores < BAYES_THRESHOLD, _compute_log_loss_bits(real_scores)
        is_false_alarm, fake_losses = fake_scores >= BAYES_THRESHOLD, _compute_log_loss_bits(-fake_scores)
        self._real_terms = np.stack([np.ones(len(real_scores)), is_real_correct, is_miss, real_losses])
        self._fake_terms = np.stack([np.ones(len(fake_scores)), is_fake_correct, is_false_alarm, fake_losses])

        # Every cost is minimal immediately before a real trial is rejected, or at the last operating point.
        # Only these corners of the DET curve are evaluated.
        self._num_fakes_below = np.r_[np.searchsorted(fake_scores, real_scores, "left"), len(fake_scores)]
        self._num_fakes_at_or_below = np.searchsorted(fake_scores, real_scores, "right")

    def compute_metrics(self, counts: np.ndarray | None = None) -> dict[str, float]:
        """Compute every metric of `METRIC_TITLES`.

        Args:
            counts: Multiplicity of each trial, in the order of `self.order`. By default every trial counts once.

        Returns:
            The value of each metric, or NaN if the metric is undefined for these trials.
        """
        if counts is None:
            counts = np.ones(len(self.order), np.int64)
        real_counts, fake_counts = counts[: self.num_real], counts[self.num_real :]
        real_sums = self._real_terms @ real_counts.astype(float)
        fake_sums = self._fake_terms @ fake_counts.astype(float)
        num_real, num_real_correct, num_misses, real_loss = real_sums.tolist()
        num_fake, num_fake_correct, num_false_alarms, fake_loss = fake_sums.tolist()

        metrics = dict.fromkeys(METRIC_TITLES, math.nan)
        metrics |= _compute_classification_metrics(num_real, num_real_correct, num_fake, num_fake_correct)
        if not (num_real and num_fake):
            return metrics

        cumulative_fake_counts = _compute_prefix_sums(fake_counts)
        fakes_below = cumulative_fake_counts[self._num_fakes_below]
        fakes_at_or_below = cumulative_fake_counts[self._num_fakes_at_or_below]
        miss_rates = _compute_prefix_sums(real_counts) / num_real
        false_alarm_rates = (num_fake - fakes_below) / num_fake

        metrics["eer"] = _compute_eer_from_corners(miss_rates, false_alarm_rates, num_real, num_fake)
        metrics["min_dcf"] = float((MISS_WEIGHT * miss_rates + false_alarm_rates).min())
        metrics["act_dcf"] = MISS_WEIGHT * num_misses / num_real + num_false_alarms / num_fake
        metrics["cllr"] = (real_loss / num_real + fake_loss / num_fake) / 2
        metrics["roc_auc"] = float(real_counts @ (fakes_below[:-1] + fakes_at_or_below)) / (2 * num_real * num_fake)
        if self._verifier:
            metrics |= _compute_min_tdcf(miss_rates, false_alarm_rates, self._verifier)
        return metrics


def _compute_log_loss_bits(scores: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, -scores) / math.log(2)


def _compute_prefix_sums(counts: np.ndarray) -> np.ndarray:
    """Return the cumulative sums of `counts`, preceded by 0."""
    prefix_sums = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=prefix_sums[1:])
    return prefix_sums


def _compute_classification_metrics(
    num_real: float, num_real_correct: float, num_fake: float, num_fake_correct: float
) -> dict[str, float]:
    """Compute accuracy, precision, recall and F1. With one class, only accuracy and its recall are defined."""
    metrics = {"accuracy": (num_real_correct + num_fake_correct) / (num_real + num_fake)}
    has_both_classes = num_real and num_fake
    for label, support, true_positives, false_positives in (
        ("real", num_real, num_real_correct, num_fake - num_fake_correct),
        ("fake", num_fake, num_fake_correct, num_real - num_real_correct),
    ):
        if support:
            metrics[f"recall_{label}"] = true_positives / support
        if has_both_classes:
            num_predicted = true_positives + false_positives
            metrics[f"precision_{label}"] = true_positives / num_predicted if true_positives else 0.0
            metrics[f"f1_{label}"] = 2 * true_positives / (support + num_predicted)
    if has_both_classes:
        metrics["macro_f1"] = (metrics["f1_real"] + metrics["f1_fake"]) / 2
    return metrics


def _compute_min_tdcf(miss_rates: np.ndarray, false_alarm_rates: np.ndarray, verifier: Verifier) -> dict[str, float]:
    """Compute the normalized minimum t-DCF in its ASVspoof 2021 and 2019 forms."""
    cost_floor, miss_cost, false_alarm_cost = verifier.costs
    min_cost = float((miss_cost * miss_rates + false_alarm_cost * false_alarm_rates).min())
    default_cost = min(miss_cost, false_alarm_cost)
    return {
        "min_tdcf_2021": (cost_floor + min_cost) / (cost_floor + default_cost),
        "min_tdcf_2019": min_cost / default_cost,
    }


def _compute_eer_from_corners(
    miss_rates: np.ndarray, false_alarm_rates: np.ndarray, num_real: float, num_fake: float
) -> float:
    """Compute the EER from the corners of the DET curve.

    Between two corners, real trials are rejected first and fake trials second. The rates cross on one of these two
    segments, and the EER is the mean of the rates at the nearest operating point.
    """
    corner = bisect_left(range(len(miss_rates)), True, key=lambda index: miss_rates[index] >= false_alarm_rates[index])
    if corner and miss_rates[corner] >= false_alarm_rates[corner - 1]:
        false_alarm_rate = float(false_alarm_rates[corner - 1])
        miss_counts = math.floor(false_alarm_rate * num_real), math.ceil(false_alarm_rate * num_real)
        candidates = [(count / num_real, false_alarm_rate) for count in miss_counts]
    else:
        miss_rate = float(miss_rates[corner])
        false_alarm_counts = math.ceil(miss_rate * num_fake), math.floor(miss_rate * num_fake)
        candidates = [(miss_rate, count / num_fake) for count in false_alarm_counts]
    nearest_point = min(candidates, key=lambda point: abs(point[0] - point[1]))
    return sum(nearest_point) / 2
