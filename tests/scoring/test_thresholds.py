import numpy as np
import pytest

from allm.scoring.thresholds import select_threshold


@pytest.mark.parametrize("label", ["real", "fake"])
def test_select_threshold_bounds_error_rate_with_95_percent_confidence(label):
    rng = np.random.default_rng(0)
    thresholds = np.array([select_threshold(rng.random(200), label, 0.05) for _ in range(1000)])
    true_error_rates = thresholds if label == "real" else 1 - thresholds  # the scores are uniform on [0, 1)
    assert 0.005 < np.mean(true_error_rates > 0.05) <= 0.05
