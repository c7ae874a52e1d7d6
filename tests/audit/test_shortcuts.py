import numpy as np

from allm.audit.features import ClipFeatures, extract_dataset_features
from allm.audit.shortcuts import find_shortcuts
from allm.data.loading import load_dataset
from allm.data.options import DataOptions


def has_shortcut(report):
    return any(entry["shortcut"] for entry in report["cues"])


def test_find_shortcuts_limits_false_positives_on_random_features():
    rng = np.random.default_rng(0)
    clips = [ClipFeatures((*rng.random(5), int(rng.choice([8000, 16000])), str(rng.integers(9)))) for _ in range(60)]
    reports = [find_shortcuts(clips, rng.permutation(60) < 25, seed) for seed in range(20)]
    assert sum(map(has_shortcut, reports)) <= 1


def test_find_shortcuts_limits_false_positives_on_shuffled_asvspoof2019_labels(reference_data_directory):
    dataset = load_dataset(DataOptions([str(reference_data_directory / "asvspoof2019")]))
    clips = extract_dataset_features(dataset["validation"], "Analyzing")
    reports = [find_shortcuts(clips, np.random.default_rng(seed).permutation(97) < 49, 0) for seed in range(20)]
    assert sum(map(has_shortcut, reports)) <= 1
