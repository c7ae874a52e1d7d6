from types import SimpleNamespace

import numpy as np
import pytest
from datasets import Dataset

from allm.audio_llm.folds import assign_folds
from allm.model.kernel_ridge import NUM_FOLDS


def assign_recording_folds(sources, is_real):
    """Return the fold of each recording, after checking that both of its windows are in that fold."""
    recordings = [f"{index}.wav" for index in range(len(sources))]
    rows = Dataset.from_dict({"source": sources, "recording": recordings})
    row_indices = np.repeat(np.arange(len(sources)), 2)
    folds = assign_folds(SimpleNamespace(rows=rows, row_indices=row_indices, is_real=is_real[row_indices]))
    assert (folds[::2] == folds[1::2]).all()
    return folds[::2]


def test_assign_folds_keeps_each_source_in_one_fold():
    folds = assign_recording_folds([f"site {index % 8}" for index in range(64)], np.arange(64) < 32)
    assert (folds.reshape(8, 8) == folds[:8]).all()
    assert np.bincount(folds).tolist() == [64 // NUM_FOLDS] * NUM_FOLDS


@pytest.mark.parametrize("real_source", ["bonafide", None])
def test_assign_folds_distributes_class_with_single_or_missing_source(real_source):
    sources = [real_source] * 16 + [f"A{index % 8}" for index in range(16)]
    folds = assign_recording_folds(sources, np.arange(32) < 16)
    expected_sizes = [16 // NUM_FOLDS] * NUM_FOLDS
    assert np.bincount(folds[:16]).tolist() == expected_sizes
    assert np.bincount(folds[16:]).tolist() == expected_sizes
