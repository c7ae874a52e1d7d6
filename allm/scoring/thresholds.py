"""Selection of a decision threshold that bounds the error rate on one class."""

import math

import numpy as np
from scipy.special import bdtr

from allm.errors import AllmError

CONFIDENCE = 0.95  # the probability that the bound holds on new clips
MIN_CLIPS_PER_CLASS = 5
THRESHOLD_MARGIN = 1e-4  # keeps the clip that defines the threshold correctly classified despite rounding errors


def validate_sample_size(real_count: int, fake_count: int, label: str, max_error_rate: float | None) -> None:
    """Check that there are enough scored clips to fit a calibration and to bound an error rate.

    Args:
        real_count: The number of scored real clips.
        fake_count: The number of scored fake clips.
        label: The class whose error rate is bounded: `real` or `fake`.
        max_error_rate: The bound, or None for no bound.

    Raises:
        AllmError: If a class has fewer than `MIN_CLIPS_PER_CLASS` clips, or even zero errors would not establish
            `max_error_rate` at `CONFIDENCE`.
    """
    if min(real_count, fake_count) < MIN_CLIPS_PER_CLASS:
        raise AllmError(
            f"Calibration needs at least {MIN_CLIPS_PER_CLASS} scored clips of each class, "
            f"and has {real_count:,} real and {fake_count:,} fake."
        )
    if not max_error_rate:
        return
    clip_count = real_count if label == "real" else fake_count
    required_count = math.ceil(math.log1p(-CONFIDENCE) / math.log1p(-max_error_rate))
    if clip_count < required_count:
        min_error_rate = 1 - (1 - CONFIDENCE) ** (1 / clip_count)
        suggested_rate = math.ceil(1000 * min_error_rate) / 1000
        raise AllmError(
            f"{clip_count:,} scored {label} clips are too few to support a rate of {max_error_rate:g}: "
            f"that takes {required_count:,}. Add {label} clips, or ask for {suggested_rate:g} or more."
        )


def select_threshold(scores: np.ndarray, label: str, max_error_rate: float) -> float:
    """Select the least conservative threshold whose error rate on class `label` is at most `max_error_rate`.

    This is a one-sided binomial test: at any higher true error rate, as few errors as the threshold makes on `scores`
    would occur with a probability below `1 - CONFIDENCE`.

    Args:
        scores: The calibrated scores of clips of class `label`.
        label: `real` or `fake`.
        max_error_rate: The bound on the fraction of new clips of that class that are misclassified.
    """
    clip_count = len(scores)
    error_count_cdf = bdtr(np.arange(clip_count), clip_count, max_error_rate)
    max_error_count = max(0, int(np.sum(error_count_cdf <= 1 - CONFIDENCE)) - 1)
    sorted_scores = np.sort(scores)
    if label == "real":
        return float(sorted_scores[max_error_count] - THRESHOLD_MARGIN)
    return float(sorted_scores[-1 - max_error_count] + THRESHOLD_MARGIN)
