"""Torch datasets of spectral features."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from allm.audio.constants import SAMPLING_RATE
from allm.audio.spectral import HOP_SAMPLES
from allm.baselines.spectral.features import extract_features
from allm.baselines.spectral.options import SpectralOptions
from allm.training.datasets import AugmentedWindowDataset, WindowDataset

MAX_CACHE_BYTES = 2e9  # per split and per process
NOT_CACHED = -1


class FeatureDataset(Dataset):
    """The `features` and `labels` of each window.

    Args:
        windows: The source of `(waveform, is_real)` pairs.
        options: Selects the features.
        cache_path: A file that caches the first `MAX_CACHE_BYTES` of features for later epochs, or None for no cache.
    """

    def __init__(
        self, windows: WindowDataset | AugmentedWindowDataset, options: SpectralOptions, cache_path: Path | None
    ) -> None:
        self.windows = windows
        self.options = options
        self.cache_path = cache_path
        # All items have the shape and dtype of this one.
        self.template = extract_features([np.zeros(1, np.float32)], options)[0]
        cache_capacity = 0
        if cache_path:
            cache_capacity = min(len(windows), int(MAX_CACHE_BYTES // self.template.nbytes))
            cache_path.touch()
        # In shared memory, so that each data loader worker sees the entries that the others wrote.
        self.cached_labels = torch.full((cache_capacity,), NOT_CACHED).share_memory_()

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not self.cache_path or index >= len(self.cached_labels):
            return self._compute_item(index)
        with self.cache_path.open("r+b") as cache_file:
            cache_file.seek(index * self.template.nbytes)
            label = int(self.cached_labels[index])
            if label != NOT_CACHED:
                buffer = bytearray(cache_file.read(self.template.nbytes))
                features = torch.frombuffer(buffer, dtype=self.template.dtype).view(self.template.shape)
                return {"features": features, "labels": label}
            item = self._compute_item(index)
            cache_file.write(item["features"].numpy().tobytes())
        self.cached_labels[index] = item["labels"]  # only after the file is flushed
        return item

    def _compute_item(self, index: int) -> dict[str, Any]:
        waveform, is_real = self.windows[index]
        return {"features": extract_features([waveform], self.options)[0].contiguous(), "labels": int(is_real)}


class RandomCropDataset(FeatureDataset):
    """A random crop of each training window's features, determined only by the seed, the epoch and the index."""

    windows: AugmentedWindowDataset

    def set_epoch(self, epoch: int) -> None:
        """Select the augmentations and crops of `epoch`."""
        self.windows.set_epoch(epoch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = super().__getitem__(index)
        features: Tensor = item["features"]
        total_frames = features.shape[1]
        crop_frames = min(total_frames, 1 + round(self.options.crop_seconds * SAMPLING_RATE) // HOP_SAMPLES)
        # The trailing 1 makes this stream independent of the augmentation's.
        rng = np.random.default_rng([self.windows.seed, int(self.windows.epoch), index, 1])
        start_frame = int(rng.integers(total_frames - crop_frames + 1))
        return {**item, "features": features.narrow(1, start_frame, crop_frames)}
