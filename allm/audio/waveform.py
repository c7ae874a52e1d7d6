"""Basic operations on mono waveforms at `SAMPLING_RATE`."""

import numpy as np
from scipy import fft

from allm.audio.constants import SAMPLING_RATE, VAD_FRAME_SAMPLES


def limit_peak(waveform: np.ndarray) -> np.ndarray:
    """Attenuate `waveform` to a peak of 1 if it exceeds full scale."""
    peak = float(np.abs(waveform).max(initial=0))
    return waveform / max(1.0, peak)


def split_frames(waveform: np.ndarray) -> np.ndarray:
    """Return non-overlapping frames of shape (num_frames, VAD_FRAME_SAMPLES), dropping an incomplete last frame."""
    num_frames = len(waveform) // VAD_FRAME_SAMPLES
    return waveform[: num_frames * VAD_FRAME_SAMPLES].reshape(-1, VAD_FRAME_SAMPLES)


def estimate_bandwidth_hz(waveform: np.ndarray) -> float:
    """Return the highest frequency at which the mean power spectrum is within 60 dB of its peak."""
    window = np.blackman(VAD_FRAME_SAMPLES).astype(np.float32)
    spectra = fft.rfft(split_frames(waveform) * window)
    mean_power = (np.abs(spectra) ** 2).mean(axis=0)
    min_power = mean_power[2:].max() * 1e-6  # the first two bins contain any DC offset
    highest_bin = np.flatnonzero(mean_power >= min_power)[-1]
    return float(highest_bin * SAMPLING_RATE / VAD_FRAME_SAMPLES)
