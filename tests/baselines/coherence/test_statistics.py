import json

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist

from allm.baselines.coherence.statistics import STATISTIC_NAMES, compute_statistics


def compute_named_statistics(embeddings):
    return dict(zip(STATISTIC_NAMES, compute_statistics(embeddings), strict=True))


def test_compute_statistics_matches_paper_reference_vectors(reference_data_directory):
    reference = json.loads((reference_data_directory.parent / "facts/coherence_vectors.json").read_text())
    assert list(STATISTIC_NAMES) == reference["feature_names"]
    for case in reference["cases"]:
        expected = np.array([case["features"][name] for name in STATISTIC_NAMES], float)
        np.testing.assert_allclose(compute_statistics(np.array(case["embeddings"])), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("window_count", [5, 9, 40])
def test_compute_statistics_matches_scipy(window_count):
    embeddings = np.random.default_rng(window_count).standard_normal((window_count, 6)) + 1
    similarities = 1 - pdist(embeddings, "cosine")
    expected = {
        "std": similarities.std(),
        "skewness": stats.skew(similarities),
        "kurtosis": stats.kurtosis(similarities),
        "q10": np.percentile(similarities, 10),
        "iqr": stats.iqr(similarities),
        "trimmed_mean": stats.trim_mean(similarities, 0.1),
        "entropy": stats.entropy(np.histogram(similarities, 20)[0]),
        "gini_coefficient": np.abs(similarities[:, None] - similarities).mean() / (2 * similarities.mean()),
        "shapiro_p": stats.shapiro(similarities).pvalue,
        "normaltest_p": stats.normaltest(similarities).pvalue,
    }
    actual = compute_named_statistics(embeddings)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.filterwarnings("error")
def test_compute_statistics_returns_nan_shape_statistics_for_identical_windows():
    statistics = compute_named_statistics(np.tile([0.1, 0.7, 0.3], (9, 1)))
    assert statistics["mean"] == pytest.approx(1)
    assert statistics["entropy"] == 0
    assert np.isnan([statistics["skewness"], statistics["shapiro_p"]]).all()
