import numpy as np

from allm.metrics.bootstrap import compare_metrics, compute_metrics, select_resampling_groups


def compute_bootstrap_metrics(scores, is_real, groups, num_resamples=100):
    return compute_metrics(scores, is_real, (scores >= 0) == is_real, groups, num_resamples=num_resamples)


def test_interval_coverage_requires_speaker_resampling():
    true_eer = 0.1587  # two unit-variance normal distributions whose means differ by 2
    rng = np.random.default_rng(0)
    speaker_ids = np.repeat(np.arange(40), 20)
    speaker_names = [f"s{speaker_id}" for speaker_id in speaker_ids]
    is_real = speaker_ids % 2 == 0
    coverage_counts = {"speaker": 0, "clip": 0}
    for _ in range(40):
        speaker_offsets = 0.8 * rng.standard_normal(40)
        scores = np.where(is_real, 1, -1) + speaker_offsets[speaker_ids] + 0.6 * rng.standard_normal(800)
        for columns in ({"speaker": speaker_names}, {}):
            groups = select_resampling_groups(is_real, columns)
            low, high = compute_bootstrap_metrics(scores, is_real, groups).intervals["eer"]
            coverage_counts[groups.unit] += low <= true_eer <= high
    assert coverage_counts["speaker"] >= 33
    assert coverage_counts["clip"] <= 26


def test_interval_has_nonzero_width_for_few_identical_groups():
    scores = np.tile(np.random.default_rng(0).standard_normal(20), 6)
    is_real = np.arange(120) % 2 == 0
    groups = select_resampling_groups(is_real, {"source": np.repeat(list("abcdef"), 20)})
    low, high = compute_bootstrap_metrics(scores, is_real, groups).intervals["eer"]
    assert high - low > 0.1


def test_select_resampling_groups_skips_columns_with_too_few_groups():
    is_real = np.arange(40) % 2 == 0
    speakers = ["a", "b", "c", "d"] * 10
    sources = [f"s{index // 4}" for index in range(40)]
    assert select_resampling_groups(is_real, {"speaker": speakers, "source": sources}).unit == "source"
    assert select_resampling_groups(is_real, {"speaker": speakers, "source": [None] * 40}).unit == "clip"


def test_compare_metrics_detects_difference_despite_overlapping_intervals():
    is_real = np.arange(600) % 2 == 0
    noise = np.random.default_rng(0).standard_normal(600)
    groups = select_resampling_groups(is_real, {})
    better = compute_bootstrap_metrics(np.where(is_real, 1.0, -1.0) + noise, is_real, groups, 300)
    worse = compute_bootstrap_metrics(np.where(is_real, 0.87, -0.87) + noise, is_real, groups, 300)
    assert better.intervals["eer"][1] > worse.intervals["eer"][0]
    assert compare_metrics(better, worse)["eer"]["p"] < 0.05
    assert compare_metrics(better, better)["eer"] == {"difference": 0, "interval": [0, 0], "p": 1}
