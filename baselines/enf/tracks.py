"""Estimation of the hum's frequency over time from baseband signals."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import median_filter

from allm.baselines.enf.baseband import BASEBAND_RATE, MAX_OFFSET_HZ, compute_phasor, interpolate_argmax
from allm.grounding.stft import compute_power

COMBINED_RESOLUTION_HZ = 0.002
TREND_FRAMES = 31
MAX_TREND_DEVIATION_HZ = 0.04
REFINEMENT_ITERATIONS = 3


def estimate_harmonic_tracks(
    signals: np.ndarray, max_offsets_hz: np.ndarray, window: np.ndarray, hop_samples: int
) -> np.ndarray:
    """Track the STFT peak of each harmonic separately.

    Args:
        signals: Shape (batch, harmonics, time).
        max_offsets_hz: For each harmonic, the search range on either side of its nominal frequency.
        window: The analysis window.
        hop_samples: The distance between frames.

    Returns:
        Offsets from each harmonic's nominal frequency in Hz, of shape (batch, harmonics, frames).
    """
    tracks = []
    for harmonic_index, max_offset_hz in enumerate(max_offsets_hz):
        bins_per_side = int(np.ceil(6 * max_offset_hz * len(window) / BASEBAND_RATE))
        frequencies_hz = np.linspace(-max_offset_hz, max_offset_hz, 2 * bins_per_side + 1)
        resolution_hz = frequencies_hz[1] - frequencies_hz[0]
        periodograms = _compute_periodograms(signals[:, harmonic_index], frequencies_hz, window, hop_samples)
        tracks.append(-max_offset_hz + resolution_hz * interpolate_argmax(periodograms))
    return np.stack(tracks, 1)


def estimate_combined_track(signals: np.ndarray, orders: np.ndarray, frame_samples: int) -> np.ndarray:
    """Estimate the fundamental's offset in Hz, once per second, from all harmonics jointly.

    Args:
        signals: Shape (harmonics, time), with unit noise variance.
        orders: The order of each harmonic.
        frame_samples: The length of the rectangular analysis window.
    """
    offsets_hz = np.arange(-MAX_OFFSET_HZ, MAX_OFFSET_HZ + 1e-9, COMBINED_RESOLUTION_HZ)
    window = np.ones(frame_samples)
    periodograms = np.stack(
        [
            _compute_periodograms(signal, order * offsets_hz, window, BASEBAND_RATE)
            for signal, order in zip(signals, orders, strict=True)
        ]
    )
    combined = np.log1p(periodograms).sum(0)  # (frames, offsets)
    frame_indices = np.arange(len(combined))
    for _ in range(REFINEMENT_ITERATIONS):
        # The grid frequency changes slowly, so the search is repeated near the running median to reject outliers.
        trend_hz = median_filter(offsets_hz[combined.argmax(-1)], TREND_FRAMES, mode="mirror")
        is_near_trend = np.abs(offsets_hz - trend_hz[:, None]) < MAX_TREND_DEVIATION_HZ
        peak_bins = np.where(is_near_trend, combined, 0).argmax(-1)
        snr = np.maximum(np.median(periodograms[:, frame_indices, peak_bins], -1) - 1.5, 0.01)
        combined = np.tensordot(snr / (1 + snr), periodograms, 1)

    bins_per_side = round(MAX_TREND_DEVIATION_HZ / COMBINED_RESOLUTION_HZ)
    search_bin_count = 2 * bins_per_side + 1
    first_bins = (np.searchsorted(offsets_hz, trend_hz) - bins_per_side).clip(0, len(offsets_hz) - search_bin_count)
    search_range = np.take_along_axis(combined, first_bins[:, None] + np.arange(search_bin_count), -1)
    return offsets_hz[first_bins] + COMBINED_RESOLUTION_HZ * interpolate_argmax(search_range)


def _compute_periodograms(
    signal: np.ndarray, frequencies_hz: np.ndarray, window: np.ndarray, hop_samples: int
) -> np.ndarray:
    """Map (..., time) to (..., frames, frequencies), scaled so that white noise of unit variance gives 1."""
    frames = sliding_window_view(signal, len(window), -1)[..., ::hop_samples, :]
    normalized_window = (window / np.linalg.norm(window)).astype(np.float32)
    time_seconds = np.arange(len(window)) / BASEBAND_RATE
    basis = normalized_window[:, None] * compute_phasor(-np.outer(time_seconds, frequencies_hz))
    spectra = frames.reshape(-1, len(window)) @ basis
    return compute_power(spectra).reshape(*frames.shape[:-1], len(frequencies_hz))
