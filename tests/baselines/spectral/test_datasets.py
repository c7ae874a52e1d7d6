import torch
from support.tiny_models import synthesize_speech

from allm.baselines.spectral import datasets
from allm.baselines.spectral.options import SpectralOptions


def test_feature_dataset_reuses_cached_features_up_to_size_limit(tmp_path, monkeypatch):
    options = SpectralOptions(window_seconds=1)
    windows = [(synthesize_speech(1, seed), seed % 2 == 0) for seed in range(4)]
    uncached_dataset = datasets.FeatureDataset(windows, options, cache_path=None)
    expected_items = [uncached_dataset[index] for index in range(4)]
    max_cache_bytes = 3 * expected_items[0]["features"].nbytes
    monkeypatch.setattr(datasets, "MAX_CACHE_BYTES", max_cache_bytes)

    cached_dataset = datasets.FeatureDataset(windows, options, tmp_path / "cache")
    for index in (2, 0, 3, 1):
        torch.testing.assert_close(cached_dataset[index], expected_items[index])
    windows[:3] = [None] * 3  # recomputing a cached item would now raise
    torch.testing.assert_close([cached_dataset[index] for index in range(4)], expected_items)
    assert (tmp_path / "cache").stat().st_size == max_cache_bytes
