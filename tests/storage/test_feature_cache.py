import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from allm.storage import cache_budget
from allm.storage.cache_budget import BLOCK_BYTES, compute_cache_limit
from allm.storage.feature_cache import FeatureCache

FEATURES = np.ones(8)


@pytest.fixture
def limit_cache_to_four_entries(monkeypatch):
    monkeypatch.setattr(cache_budget, "MAX_CACHE_BYTES", 4 * BLOCK_BYTES)


def put_entries(cache, keys):
    for key in keys:
        assert cache.put(np.float32([key]), FEATURES) is FEATURES


def list_cached_keys(cache, keys):
    return [key for key in keys if cache.get(np.float32([key])) is not None]


@pytest.mark.usefixtures("limit_cache_to_four_entries")
def test_full_cache_evicts_least_recently_used_entries_only(tmp_path):
    old_cache = FeatureCache(tmp_path, "old")
    put_entries(old_cache, range(4))
    (tmp_path / "notes/ab").mkdir(parents=True)
    user_file = tmp_path / "notes/ab/user.npy"
    user_file.write_text("user content")
    for path in tmp_path.rglob("*.npy"):
        os.utime(path, (1, 1))
    assert list_cached_keys(old_cache, [0, 2]) == [0, 2]

    new_cache = FeatureCache(tmp_path, "new")
    put_entries(new_cache, range(2))
    assert list_cached_keys(old_cache, range(4)) == [0, 2]
    assert list_cached_keys(new_cache, range(2)) == [0, 1]
    assert user_file.exists()


@pytest.mark.usefixtures("limit_cache_to_four_entries")
def test_run_that_exceeds_limit_stays_within_it(tmp_path):
    cache = FeatureCache(tmp_path, "features")
    put_entries(cache, range(20))
    assert len(list_cached_keys(cache, range(20))) == 4


def test_limit_depends_on_free_space(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**13, free=BLOCK_BYTES))
    assert compute_cache_limit(tmp_path) == BLOCK_BYTES / 2
    cache = FeatureCache(tmp_path, "features")
    put_entries(cache, [0])
    assert list_cached_keys(cache, [0]) == []
