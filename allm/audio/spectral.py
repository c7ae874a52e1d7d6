"""Spectral features of batched 16 kHz waveforms, all on one grid of 25 ms Hamming frames with a 10 ms hop.

MFCC and chroma match librosa at these settings, with chroma tuned to 440 Hz instead of a per-file estimate.
LFCC and CQCC follow the ASVspoof baselines. The features of a waveform do not depend on the rest of the batch.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft
from torch import Tensor
from transformers.audio_utils import chroma_filter_bank, mel_filter_bank
lazy from scipy.interpolate import CubicSpline

from allm.audio.constants import SAMPLING_RATE

FFT_SIZE = 512
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
NUM_BINS = FFT_SIZE // 2 + 1
NUM_MEL_FILTERS = 40
NUM_LINEAR_FILTERS = 128
NUM_CHROMA_BINS = 12
MFCC_DYNAMIC_RANGE_DB = 80.0
CQT_BINS_PER_OCTAVE = 96
CQT_NUM_OCTAVES = 9
CQT_MIN_HZ = SAMPLING_RATE / 2 / 2**CQT_NUM_OCTAVES
CQT_CENTERS_HZ = CQT_MIN_HZ * 2 ** (np.arange(CQT_BINS_PER_OCTAVE * CQT_NUM_OCTAVES) / CQT_BINS_PER_OCTAVE)
NUM_CQCC_COEFFICIENTS = 20
CQCC_DELTA_RADIUS = 3
EPSILON = 2.2e-16
MICRO_BATCH_SIZE = 4  # larger batches exceed the CPU cache


class SpectralAnalysis:
    """The spectral features of `waveforms` (batch, samples), computed from one shared STFT.

    Each `compute_*` method returns shape (batch, feature_size, 1 + samples // HOP_SAMPLES).
    """

    def __init__(self, waveforms: Tensor) -> None:
        self.waveforms = waveforms

    @cached_property
    def power_spectrogram(self) -> Tensor:
        """The STFT power, of shape (batch, frames, NUM_BINS)."""
        window = torch.hamming_window(WINDOW_SAMPLES)
        return compute_power_spectrogram(self.waveforms, FFT_SIZE, HOP_SAMPLES, window, "constant")

    def compute_log_spectrogram(self) -> Tensor:
        """Return the power spectrogram in decibels."""
        return power_to_db(self.power_spectrogram).mT

    def compute_mfcc(self) -> Tensor:
        """Return mel-frequency cepstral coefficients."""
        mel_db = power_to_db(self.power_spectrogram @ _build_mel_filterbank())
        floor_db = mel_db.amax((1, 2), keepdim=True) - MFCC_DYNAMIC_RANGE_DB
        return (mel_db.maximum(floor_db) @ _build_dct_matrix(NUM_MEL_FILTERS)).mT

    def compute_lfcc(self) -> Tensor:
        """Return linear-frequency cepstral coefficients."""
        log_energies = (self.power_spectrogram @ _build_linear_filterbank() + EPSILON).log10()
        return (log_energies @ _build_dct_matrix(NUM_LINEAR_FILTERS)).mT

    def compute_chroma(self) -> Tensor:
        """Return the energy of each pitch class, normalized to a maximum of 1 in each frame."""
        energies = self.power_spectrogram @ _build_chroma_filterbank()
        max_energies = energies.amax(2, keepdim=True).clamp(min=torch.finfo(energies.dtype).tiny)
        return (energies / max_energies).mT

    def compute_cqcc(self) -> Tensor:
        """Return constant-Q cepstral coefficients, followed by their deltas and delta-deltas."""
        coefficients = _build_cqcc_matrix() @ (self.compute_cqt_power() + EPSILON).log()
        deltas = _compute_deltas(coefficients, CQCC_DELTA_RADIUS)
        delta_deltas = _compute_deltas(deltas, CQCC_DELTA_RADIUS)
        return torch.cat([coefficients, deltas, delta_deltas], 1)

    def compute_cqt_power(self) -> Tensor:
        """Return the constant-Q power. Each band is the inverse FFT of a Hann-weighted slice of the full spectrum."""
        num_frames = 1 + self.waveforms.shape[1] // HOP_SAMPLES
        num_padded_frames = fft.next_fast_len(num_frames)
        bin_indices, weights = _build_cqt_filters(num_padded_frames)
        slices = torch.fft.rfft(self.waveforms, num_padded_frames * HOP_SAMPLES)[:, bin_indices] * weights
        # Aliasing the excess bins of a wide band samples that band exactly at the frame rate.
        band_spectra = slices[..., :num_padded_frames]
        excess_bins = slices[..., num_padded_frames:]
        band_spectra[..., : excess_bins.shape[-1]] += excess_bins
        return _compute_squared_magnitude(torch.fft.ifft(band_spectra)[..., :num_frames])


class SpectralFeature(NamedTuple):
    """The dimension of a feature, and the method that computes it."""

    size: int
    compute: Callable[[SpectralAnalysis], Tensor]


FEATURES = {
    "mfcc": SpectralFeature(NUM_MEL_FILTERS, SpectralAnalysis.compute_mfcc),
    "lfcc": SpectralFeature(NUM_LINEAR_FILTERS, SpectralAnalysis.compute_lfcc),
    "cqcc": SpectralFeature(3 * NUM_CQCC_COEFFICIENTS, SpectralAnalysis.compute_cqcc),
    "chroma": SpectralFeature(NUM_CHROMA_BINS, SpectralAnalysis.compute_chroma),
    "spectrogram": SpectralFeature(NUM_BINS, SpectralAnalysis.compute_log_spectrogram),
}


def compute_features(waveforms: Tensor, names: Sequence[str]) -> Tensor:
    """Compute several spectral features and concatenate them along the feature axis.

    Args:
        waveforms: A CPU tensor of shape (batch, samples).
        names: Keys of `FEATURES`.

    Returns:
        A tensor of shape (batch, total feature size, frames).
    """
    outputs = []
    for micro_batch in waveforms.split(MICRO_BATCH_SIZE):
        analysis = SpectralAnalysis(micro_batch)
        outputs.append(torch.cat([FEATURES[name].compute(analysis) for name in names], 1))
    return torch.cat(outputs)


def compute_power_spectrogram(
    waveforms: Tensor, fft_size: int, hop_samples: int, window: Tensor, pad_mode: str
) -> Tensor:
    """Return the STFT power of centered frames, of shape (batch, frames, bins)."""
    spectra = torch.stft(
        waveforms, fft_size, hop_samples, len(window), window.to(waveforms), pad_mode=pad_mode, return_complex=True
    )
    return _compute_squared_magnitude(spectra.mT)


def power_to_db(power: Tensor) -> Tensor:
    """Convert `power` to decibels, with a floor of -100 dB."""
    return 10 * power.clamp(min=1e-10).log10()


def _compute_deltas(features: Tensor, radius: int) -> Tensor:
    """Return the regression slope along the last axis over `radius` frames on each side, replicating edge frames."""
    offsets = torch.arange(-radius, radius + 1).to(features)
    padded = torch.nn.functional.pad(features, (radius, radius), mode="replicate")
    return padded.unfold(-1, len(offsets), 1) @ (offsets / offsets.square().sum())


def _compute_squared_magnitude(values: Tensor) -> Tensor:
    return values.real.square().addcmul_(values.imag, values.imag)


def _to_float_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))


@cache
def _build_dct_matrix(size: int) -> Tensor:
    return _to_float_tensor(fft.dct(np.eye(size), norm="ortho"))


@cache
def _build_mel_filterbank() -> Tensor:
    filterbank = mel_filter_bank(
        NUM_BINS, NUM_MEL_FILTERS, 0, SAMPLING_RATE / 2, SAMPLING_RATE, norm="slaney", mel_scale="slaney"
    )
    return _to_float_tensor(filterbank)


@cache
def _build_linear_filterbank() -> Tensor:
    # Both are in units of the spacing between adjacent triangular filters.
    bin_positions = np.linspace(0, NUM_LINEAR_FILTERS + 1, NUM_BINS)[:, None]
    filter_centers = np.arange(1, NUM_LINEAR_FILTERS + 1)
    return _to_float_tensor(np.maximum(0, 1 - np.abs(bin_positions - filter_centers)))


@cache
def _build_chroma_filterbank() -> Tensor:
    return _to_float_tensor(chroma_filter_bank(FFT_SIZE, NUM_CHROMA_BINS, SAMPLING_RATE).T)


@cache
def _build_cqt_filters(num_frames: int) -> tuple[Tensor, Tensor]:
    """Return the bin indices and weights of each band, for an FFT of `num_frames * HOP_SAMPLES` samples."""
    fft_size = num_frames * HOP_SAMPLES
    hz_per_bin = SAMPLING_RATE / fft_size
    relative_bandwidth = 2 ** (1 / CQT_BINS_PER_OCTAVE) - 2 ** (-1 / CQT_BINS_PER_OCTAVE)
    bandwidths_hz = relative_bandwidth * (CQT_CENTERS_HZ + 228.7)
    center_bins = CQT_CENTERS_HZ[:, None] / hz_per_bin
    bandwidth_bins = np.maximum(bandwidths_hz[:, None] / hz_per_bin, 4)
    bin_indices = np.ceil(center_bins - bandwidth_bins / 2).astype(int) + np.arange(int(bandwidth_bins.max()) + 1)
    hann_weights = np.cos(np.pi * np.minimum(np.abs(bin_indices - center_bins) / bandwidth_bins, 0.5)) ** 2
    nyquist_bin = fft_size // 2
    weights = np.where(bin_indices <= nyquist_bin, hann_weights, 0) * 2 / HOP_SAMPLES
    return torch.from_numpy(bin_indices.clip(0, nyquist_bin)), _to_float_tensor(weights)


@cache
def _build_cqcc_matrix() -> Tensor:
    """Return the (coefficients, bands) product of two linear maps: spline resampling to a uniform grid, and the DCT."""
    uniform_grid_hz = np.arange(CQT_MIN_HZ, CQT_CENTERS_HZ[-1], CQT_MIN_HZ / 16)
    resampling_matrix = CubicSpline(CQT_CENTERS_HZ, np.eye(len(CQT_CENTERS_HZ)))(uniform_grid_hz)
    dct_matrix = fft.idct(np.eye(NUM_CQCC_COEFFICIENTS, len(uniform_grid_hz)), norm="ortho")
    return _to_float_tensor(dct_matrix @ resampling_matrix)
