"""The STFT of one window and the signals derived from it, shared by all artefact features."""

import math
from functools import cache, cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from allm.audio.hum_removal import remove_hum

FFT_SIZE = 512
HOP_SAMPLES = 128
MAX_BAND_KHZ = 7  # no feature covers only frequencies above this, since every resampler alters them
EPSILON = 1e-9
MAGNITUDE_FLOOR = 1e-5  # for a waveform with unit standard deviation
# Noise 66 dB below the signal. Without it, features of empty bands and digital silence would measure rounding errors.
# RandomState, unlike numpy's Generator, guarantees the same sequence in every numpy version.
DITHER = (10 ** (-66 / 20) * np.random.RandomState(0).standard_normal(2**17)).astype(np.float32)


class StftAnalysis:
    """The level-independent STFT analysis of one window.

    Attributes:
        waveform: The input without DC offset and mains hum, at unit standard deviation, with `DITHER` added.
        stft: The complex STFT of `waveform`, of shape (frames, bins).
        magnitude: The magnitude of `stft`, plus `MAGNITUDE_FLOOR`.
        smoothed_magnitude: `magnitude`, averaged over 3 frames and 9 bins.
        frame_energy: The energy of each frame above 125 Hz, which excludes low-frequency noise.
    """

    def __init__(self, waveform: np.ndarray) -> None:
        centered = remove_hum((waveform - waveform.mean()).astype(np.float32))
        self.waveform = centered / (centered.std() + EPSILON) + np.resize(DITHER, len(waveform))
        self.stft = compute_stft(self.waveform, FFT_SIZE, HOP_SAMPLES)
        self.magnitude = np.abs(self.stft) + MAGNITUDE_FLOOR
        self.smoothed_magnitude = np.maximum(ndimage.uniform_filter(self.magnitude, (3, 9)), MAGNITUDE_FLOOR)
        self.frame_energy = (self.magnitude[:, 4:] ** 2).sum(axis=1)

    @cached_property
    def whitened_waveform(self) -> np.ndarray:
        """The waveform with its level equalized over time and frequency, which suppresses the speech envelope."""
        return invert_stft(self.stft / self.smoothed_magnitude)

    def compute_band_envelopes(self, num_bands: int, oversampling: int = 1) -> np.ndarray:
        """Return the power envelopes of `whitened_waveform` in `num_bands` equal bands, of shape (bands, time).

        The envelopes' sampling rate is `oversampling` times the width of a band.
        """
        num_bins = self._whitened_spectrum.size
        ifft_size = oversampling * num_bins // num_bands
        analytic_signals = fft.ifft(self._whitened_spectrum.reshape(num_bands, -1), ifft_size)
        unpadded_length = ifft_size * len(self.whitened_waveform) // (2 * num_bins)
        return compute_power(analytic_signals[:, :unpadded_length])

    @cached_property
    def _whitened_spectrum(self) -> np.ndarray:
        """The spectrum of `whitened_waveform`, zero-padded so that the bins split into 8 bands of a fast FFT size."""
        num_bins = 8 * fft.next_fast_len(math.ceil(len(self.whitened_waveform) / 16))
        return fft.rfft(self.whitened_waveform, 2 * num_bins)[:num_bins]


def compute_stft(waveform: np.ndarray, frame_samples: int, hop_samples: int, fft_size: int | None = None) -> np.ndarray:
    """Return the Hann-windowed STFT of shape (frames, bins). `fft_size` defaults to `frame_samples`."""
    frames = sliding_window_view(waveform, frame_samples)[::hop_samples]
    return fft.rfft(frames * _build_hann_window(frame_samples), fft_size)


def invert_stft(stft: np.ndarray) -> np.ndarray:
    """Invert `compute_stft(waveform, FFT_SIZE, HOP_SAMPLES)` by overlap-add, with a gain of 1.5."""
    hops_per_frame = FFT_SIZE // HOP_SAMPLES
    frames = fft.irfft(stft) * _build_hann_window(FFT_SIZE)
    output = np.zeros((len(frames) + hops_per_frame - 1, HOP_SAMPLES), np.float32)
    for offset, frame_segments in enumerate(np.split(frames, hops_per_frame, axis=1)):
        output[offset : offset + len(frames)] += frame_segments
    return output.ravel()


def compute_power(values: np.ndarray) -> np.ndarray:
    """Return the squared magnitude of the complex `values`."""
    return values.real**2 + values.imag**2


@cache
def _build_hann_window(size: int) -> np.ndarray:
    return np.hanning(size + 1)[:-1].astype(np.float32)
