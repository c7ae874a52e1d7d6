"""The cross-fitting folds of the kernel ridge regression."""

from collections import Counter
from typing import Any

import numpy as np

from allm.data.rows import get_column
from allm.model.kernel_ridge import NUM_FOLDS
from allm.options import WindowOptions
from allm.training.datasets import AugmentedWindowDataset, WindowDataset


class FoldedWindowDataset(AugmentedWindowDataset):
    """Class-balanced, augmented training windows. An item is `(waveform, is_real, fold)`."""

    def __init__(self, windows: WindowDataset, folds: np.ndarray, options: WindowOptions, seed: int) -> None:
        super().__init__(windows, options, seed)
        self.folds = folds[self.window_indices]

    def __getitem__(self, index: int) -> Any:
        waveform, is_real = super().__getitem__(index)
        return waveform, is_real, self.folds[index]


def assign_folds(windows: WindowDataset) -> np.ndarray:
    """Return the fold of each window.

    All windows of a recording are in one fold. So are all windows of a source, unless the source has more than
    `1 / NUM_FOLDS` of the windows of a class.
    """
    sources = np.array(get_column(windows.rows, "source"), object)[windows.row_indices]
    recordings = np.array(get_column(windows.rows, "recording"), object)[windows.row_indices]
    labels = windows.is_real.tolist()
    class_sizes = Counter(labels)
    source_sizes = Counter(zip(sources, labels, strict=True))
    large_sources = {source for (source, label), size in source_sizes.items() if size > class_sizes[label] / NUM_FOLDS}

    groups = [
        ("source", source) if source and source not in large_sources else ("recording", recording)
        for source, recording in zip(sources, recordings, strict=True)
    ]
    group_sizes = Counter(groups)
    group_labels = dict(zip(groups, labels, strict=True))
    # Round-robin assignment by class and decreasing size balances the folds.
    ranked_groups = sorted(group_sizes, key=lambda group: (group_labels[group], -group_sizes[group]))
    group_folds = {group: rank % NUM_FOLDS for rank, group in enumerate(ranked_groups)}
    return np.array([group_folds[group] for group in groups])
