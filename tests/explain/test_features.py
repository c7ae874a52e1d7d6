import numpy as np
import pytest

from allm.explain.features import AcousticFeature, format_feature_values

JITTER = AcousticFeature("egemaps", 0, "jitterLocal", "wobble in pitch", "dB", ("jitterLocal", "jitter"), 1.0, 2.0, 3.0)


def test_format_feature_values_preserves_order():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        low, median, high = np.sort(rng.normal(size=3) * 10.0 ** rng.integers(-5, 5)).tolist()
        value = float(rng.choice([low, high])) * (1 + rng.normal() * 10.0 ** rng.integers(-7, 1))
        feature = JITTER._replace(low=low, median=median, high=high)
        printed_value, printed_low, printed_high, _ = map(float, format_feature_values(feature, value))
        assert (printed_value > printed_high) == (value > high)
        assert (printed_value < printed_low) == (value < low)
        assert printed_value == pytest.approx(value, rel=0.006, abs=1e-6)
