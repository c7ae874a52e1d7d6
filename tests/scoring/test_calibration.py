import numpy as np
import pytest

from allm.results import Reading, Span
from allm.scoring.calibration import Calibration
from allm.scoring.postprocessing import UNCALIBRATED_WARNING, build_result


def fit_calibration(real_scores, fake_scores):
    readings = [Reading([Span(0, 1, score)]) for score in (*real_scores, *fake_scores)]
    return Calibration.fit(readings, [True] * len(real_scores) + [False] * len(fake_scores))


def test_fit_recovers_llr_with_imbalanced_classes():
    rng = np.random.default_rng(0)
    calibration = fit_calibration(rng.normal(6, 1, 2000), rng.normal(4, 1, 18_000))  # the true LLR is 2 * (x - 5)
    assert (calibration.scale, calibration.offset) == pytest.approx((2, -10), rel=0.05)


def test_fit_limits_confidence_on_small_separable_sample():
    calibration = fit_calibration([5, 6], [-5, -6])
    assert 0.1 < build_result(Reading([Span(0, 1, 6)]), calibration).p_fake < 0.5


@pytest.mark.parametrize(("real_scores", "fake_scores"), [([0, 1], [2, 3]), ([1, 1], [1, 1])])
def test_fit_returns_identity_for_inverted_or_constant_scores(real_scores, fake_scores):
    result = build_result(Reading([Span(0, 1, 3)]), fit_calibration(real_scores, fake_scores))
    assert (result.score, result.warnings) == (3, [UNCALIBRATED_WARNING])


def test_fit_is_uncalibrated_if_outliers_hide_an_eer_above_chance():
    calibration = fit_calibration(
        [*np.linspace(-2, -1, 12), *[30] * 8], [*np.linspace(1, 2, 12), *[-30] * 8]
    )  # EER 60%
    assert not calibration.fitted
    assert build_result(Reading([Span(0, 1, 3)]), calibration).warnings == [UNCALIBRATED_WARNING]


@pytest.mark.parametrize(("clip_count", "expected"), [(20, False), (2000, True)])
def test_fit_requires_significant_separation_at_high_eer(clip_count, expected):
    fake_scores = np.linspace(0, 1, clip_count)
    assert fit_calibration(fake_scores + 0.1, fake_scores).fitted is expected  # EER 45%
