"""Conversion of windows to the spectral networks' input."""

import numpy as np
import torch
from torch import Tensor

from allm.audio.constants import SAMPLING_RATE
from allm.audio.spectral import compute_features
from allm.baselines.spectral.options import SpectralOptions


def extract_features(waveforms: list[np.ndarray], options: SpectralOptions) -> Tensor:
    """Compute `options.features` for a batch, with shape (batch, sum(options.feature_sizes), frames).

    Each waveform is tiled to `options.window_seconds` if it is shorter, and normalized to a peak of 1.
    """
    window_samples = round(options.window_seconds * SAMPLING_RATE)
    batch = torch.from_numpy(np.stack([np.resize(waveform, window_samples) for waveform in waveforms]))
    peaks = batch.abs().amax(1, keepdim=True).clamp(min=1e-8)
    return compute_features(batch / peaks, options.features)
