import numpy as np
import pytest

from allm.baselines.coherence.adaptation import fit_coral_transform, fit_mmd_transform

FEATURE_SCALES = np.array([1e-6, 1e4])


@pytest.fixture
def domain_samples():
    rng = np.random.default_rng(0)
    source = rng.multivariate_normal([0, 0], [[1, -0.5], [-0.5, 1]], 300) * FEATURE_SCALES
    target = rng.multivariate_normal([5, -3], [[4, 4], [4, 9]], 300) * FEATURE_SCALES
    return source, target


def test_coral_transform_matches_target_mean_and_covariance(domain_samples):
    source, target = domain_samples
    transformed = fit_coral_transform(source, target)(source)
    np.testing.assert_allclose(transformed.mean(0), target.mean(0))
    np.testing.assert_allclose(np.cov(transformed.T), np.cov(target.T), rtol=1e-4)


def test_mmd_transform_approximates_target_mean_and_correlation(domain_samples):
    source, target = domain_samples
    transformed = fit_mmd_transform(source, target, seed=0)(source)
    np.testing.assert_allclose(transformed.mean(0) / FEATURE_SCALES, target.mean(0) / FEATURE_SCALES, atol=0.3)
    assert np.corrcoef(transformed.T)[0, 1] == pytest.approx(np.corrcoef(target.T)[0, 1], abs=0.1)
