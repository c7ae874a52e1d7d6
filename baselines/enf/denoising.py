"""The paper's noise reduction, applied to baseband signals.

The stages are a band-pass filter, variational mode decomposition (VMD) and the robust filtering algorithm (RFA).
"""

from collections.abc import Collection

import numpy as np
from scipy import fft

from allm.baselines.enf.baseband import BASEBAND_RATE, ENF_SAMPLING_RATE, compute_padded_spectrum, compute_phasor
from allm.baselines.enf.tracks import estimate_harmonic_tracks
from allm.grounding.stft import compute_power

DENOISING_STAGES = ("vmd", "rfa")
PASSBAND_HZ = 1.0
VMD_PENALTY = 2000
VMD_TOLERANCE = 1e-7
VMD_MAX_ITERATIONS = 500
RFA_MAX_LAG_SECONDS = 3.75
RFA_FRAME_SECONDS = 8
RFA_ITERATIONS = 2
RFA_MAX_OFFSET_HZ = 0.1  # of the fundamental


def denoise_signals(
    signals: np.ndarray, orders: np.ndarray, stages: Collection[str], passband_hz: float = PASSBAND_HZ
) -> np.ndarray:
    """Apply the band-pass filter and then `stages`.

    Args:
        signals: Shape (batch, harmonics, time), which is also the shape of the result.
        orders: The order of each harmonic.
        stages: A subset of `DENOISING_STAGES`.
        passband_hz: The width of the passband on either side of each harmonic.
    """
    spectrum, frequencies_hz = compute_padded_spectrum(signals)
    is_in_passband = np.abs(frequencies_hz) <= passband_hz
    spectrum[..., ~is_in_passband] = 0
    if "vmd" in stages:
        modes, _ = decompose_modes(spectrum[..., is_in_passband], frequencies_hz[is_in_passband] / ENF_SAMPLING_RATE)
        spectrum[..., is_in_passband] = modes.sum(0)
    filtered = fft.ifft(spectrum)[..., : signals.shape[-1]]
    return _apply_rfa(filtered, orders) if "rfa" in stages else filtered


def decompose_modes(
    spectrum: np.ndarray, frequencies: np.ndarray, mode_count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Run VMD without the dual ascent step.

    Args:
        spectrum: Shape (..., bins).
        frequencies: The frequency of each bin, in cycles per sample of the audio.
        mode_count: The number of modes.

    Returns:
        The spectra of the modes, of shape (modes, ..., bins), and their center frequencies, of shape (modes, ...).
    """
    modes = np.zeros((mode_count, *spectrum.shape), spectrum.dtype)
    centers = np.zeros((mode_count, *spectrum.shape[:-1], 1), frequencies.dtype)
    centers.T[...] = np.linspace(frequencies.min(), frequencies.max(), mode_count + 2)[1:-1]
    for _ in range(VMD_MAX_ITERATIONS):
        previous_modes = modes.copy()
        for index in range(mode_count):
            residual = spectrum - modes.sum(0) + modes[index]
            modes[index] = residual / (1 + VMD_PENALTY * (frequencies - centers[index]) ** 2)
            weights = compute_power(modes[index]) + 1e-30
            centers[index] = (weights * frequencies).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
        update_energy = compute_power(modes - previous_modes).sum((0, -1))
        if np.all(update_energy <= VMD_TOLERANCE * compute_power(modes).sum((0, -1))):
            break
    return modes, centers[..., 0]


def apply_rfa_filter(signals: np.ndarray, probe_hz: np.ndarray) -> np.ndarray:
    """Run one RFA iteration along the frequency track `probe_hz`, which has one value per sample.

    With unwrapped phases, the iteration is a linear filter with taps |m|, centered on the probe frequency.
    """
    max_lag = round(RFA_MAX_LAG_SECONDS * BASEBAND_RATE)
    sample_count = signals.shape[-1]
    taps = np.abs(np.arange(-max_lag, max_lag + 1, dtype=np.float32))
    carrier = compute_phasor(np.cumsum(probe_hz, -1) / BASEBAND_RATE)
    fft_size = fft.next_fast_len(sample_count + 2 * max_lag)
    filtered = fft.ifft(fft.fft(signals * carrier.conj(), fft_size) * fft.fft(taps / taps.sum(), fft_size))
    return filtered[..., max_lag : max_lag + sample_count] * carrier


def _apply_rfa(signals: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Filter the harmonic whose order is nearest to 2 first, and use its track as the others' initial probe."""
    seed_indices = [int(np.abs(orders - 2).argmin())]
    other_indices = np.delete(np.arange(len(orders)), seed_indices)
    seed_signals = signals[:, seed_indices]
    filtered = np.empty_like(signals)
    filtered[:, seed_indices], probe_hz = _iterate_rfa(seed_signals, orders[seed_indices], np.zeros(seed_signals.shape))
    if len(other_indices):
        filtered[:, other_indices], _ = _iterate_rfa(signals[:, other_indices], orders[other_indices], probe_hz)
    return filtered


def _iterate_rfa(signals: np.ndarray, orders: np.ndarray, probe_hz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Filter `signals` repeatedly, each time along the track of the previous output. Also return the final probe."""
    sample_count = signals.shape[-1]
    frame_samples = min(RFA_FRAME_SECONDS * BASEBAND_RATE, sample_count)
    nearest_frames = (np.arange(sample_count) - frame_samples // 2 + BASEBAND_RATE // 2) // BASEBAND_RATE
    filtered = apply_rfa_filter(signals, probe_hz * orders[:, None])
    for _ in range(RFA_ITERATIONS - 1):
        tracks = estimate_harmonic_tracks(filtered, RFA_MAX_OFFSET_HZ * orders, np.ones(frame_samples), BASEBAND_RATE)
        fundamental_tracks = tracks / orders[:, None]
        probe_hz = fundamental_tracks[..., nearest_frames.clip(0, tracks.shape[-1] - 1)]
        filtered = apply_rfa_filter(signals, probe_hz * orders[:, None])
    return filtered, probe_hz
