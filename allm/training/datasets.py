"""Torch datasets of the audio windows in labeled rows."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from allm.audio.vad import get_skip_reason
from allm.audio.windowing import Windowing
from allm.data.rows import get_row_audio
from allm.errors import AllmError
from allm.options import WindowOptions
from allm.utils.distributed import distributed_map
from allm.utils.logging import logger


class WindowDataset(torch.utils.data.Dataset):
    """Index every window of `rows` that inference would score. An item is `(waveform, is_real)`.

    Only the time ranges are held in memory. A waveform is decoded when its item is requested.

    Args:
        rows: Labeled rows with the schema of `allm.data.rows`.
        windowing: The segmentation of each recording.
        split: The name of the split in log and error messages.

    Attributes:
        row_indices: The index in `rows` of each window, with shape (num_windows,).
        time_ranges: The start and end of each window in seconds, with shape (num_windows, 2).
        is_real: The label of each window, with shape (num_windows,).

    Raises:
        AllmError: One of the two classes has no window.
    """

    def __init__(self, rows: Dataset, windowing: Windowing, split: str) -> None:
        self.rows = rows
        self.windowing = windowing
        time_ranges_by_row = distributed_map(self._find_time_ranges, rows, f"Finding {split} windows")
        window_counts = [len(time_ranges) for time_ranges in time_ranges_by_row]
        self.row_indices = np.repeat(np.arange(len(rows)), window_counts)
        self.time_ranges = np.array(list(chain.from_iterable(time_ranges_by_row)))
        self.is_real = (np.array(rows["label"][:]) == "real")[self.row_indices]
        if skipped_row_count := window_counts.count(0):
            logger.warning("%d %s rows are silent or too short, and are excluded.", skipped_row_count, split)
        if self.is_real.all() or not self.is_real.any():
            raise AllmError(
                f"All the real or all the fake {split} audio is silent or too short. Training requires both classes."
            )

    def _find_time_ranges(self, row: Mapping[str, Any]) -> list[tuple[float, float]]:
        windows = self.windowing(get_row_audio(row))
        return [(window.start, window.end) for window in windows if not get_skip_reason(window.waveform)]

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> tuple[np.ndarray, bool]:
        audio = get_row_audio(self.rows[int(self.row_indices[index])])
        start, end = self.time_ranges[index].tolist()
        return self.windowing.read_window(audio, start, end), bool(self.is_real[index])


class AugmentedWindowDataset(torch.utils.data.Dataset):
    """Balance and augment a `WindowDataset` for training. An item is `(waveform, is_real)`.

    An item depends only on `seed`, the epoch and its index, so the results are the same for any number of workers or
    processes, and after resuming.

    Args:
        windows: The training windows.
        options: Provides `augmentation`, and `balance_classes`, which oversamples the minority class.
        seed: The seed of the oversampling and of the augmentation.

    Attributes:
        window_indices: The index in `windows` of each item.
    """

    def __init__(self, windows: WindowDataset, options: WindowOptions, seed: int) -> None:
        self.windows = windows
        self.augmentation = options.augmentation
        self.seed = seed
        real_indices = np.flatnonzero(windows.is_real)
        fake_indices = np.flatnonzero(~windows.is_real)
        minority_indices, majority_indices = sorted((real_indices, fake_indices), key=len)
        if options.balance_classes:
            shuffled_indices = np.random.default_rng(seed).permutation(minority_indices)
            minority_indices = np.resize(shuffled_indices, len(majority_indices))
        self.window_indices = np.concatenate([majority_indices, minority_indices])
        # Shared memory propagates `set_epoch` to persistent data loader workers.
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Select the augmentations of `epoch`."""
        self.epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self.window_indices)

    def __getitem__(self, index: int) -> tuple[np.ndarray, bool]:
        waveform, is_real = self.windows[self.window_indices[index]]
        rng = np.random.default_rng([self.seed, int(self.epoch), index])
        return self.augmentation(waveform, rng), is_real
