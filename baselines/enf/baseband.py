"""Demodulation of the hum's harmonics to complex baseband signals, which the rest of this package analyzes."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from allm.audio import Audio
from allm.errors import AudioError
from allm.grounding.stft import compute_power

ENF_SAMPLING_RATE = 1000
BASEBAND_RATE = 35  # the paper's 350 values in 10 s
NOMINAL_FREQUENCIES_HZ = (50, 60)
HARMONIC_ORDERS = np.arange(1, 9)
MAX_OFFSET_HZ = 0.35  # the largest deviation of a grid from its nominal frequency
CANDIDATE_OFFSETS_HZ = np.linspace(-MAX_OFFSET_HZ, MAX_OFFSET_HZ, 141)
MAX_DURATION_HOURS = 24
PADDING_SECONDS = 2  # prevents circular convolution of a signal's end with its start
NOISE_BAND_HZ = 4  # the noise floor of a harmonic is estimated within this distance of it
# Power ratio. Below it lie a resampler's spectral images, which resemble harmonics.
DYNAMIC_RANGE = 1e-6


def read_waveform(audio: Audio) -> np.ndarray:
    """Decode a whole recording at `ENF_SAMPLING_RATE`, which takes 14 MB per hour.

    Raises:
        AudioError: If the audio cannot be decoded or is longer than `MAX_DURATION_HOURS`.
    """
    max_sample_count = MAX_DURATION_HOURS * 3600 * ENF_SAMPLING_RATE
    buffer = bytearray()
    for chunk in audio.iter_chunks(ENF_SAMPLING_RATE):
        buffer += chunk.tobytes()
        if len(buffer) > max_sample_count * chunk.itemsize:
            raise AudioError(
                f"too long: the hum is tracked for at most {MAX_DURATION_HOURS} hours; split the recording"
            )
    return np.frombuffer(buffer, np.float32)


def compute_phasor(cycles: np.ndarray) -> np.ndarray:
    """Return exp(2 pi j `cycles`) as complex64."""
    angle = (2 * np.pi * cycles).astype(np.float32)
    components = np.stack([np.cos(angle), np.sin(angle)], -1)
    return components.view(np.complex64)[..., 0]


def compute_quantile(values: np.ndarray, fraction: float) -> np.ndarray:
    """Return the `fraction` quantile along the last axis, which is kept with length 1.

    It does not interpolate, and is therefore several times faster than `np.quantile`.
    """
    index = int(fraction * values.shape[-1])
    return np.partition(values, index)[..., index : index + 1]


def compute_padded_spectrum(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spectrum of zero-padded baseband `signals`, and the frequency of each bin in Hz."""
    fft_size = fft.next_fast_len(signals.shape[-1] + PADDING_SECONDS * BASEBAND_RATE)
    frequencies_hz = fft.fftfreq(fft_size, 1 / BASEBAND_RATE).astype(np.float32)
    return fft.fft(signals, fft_size), frequencies_hz


def demodulate_harmonics(
    waveforms: np.ndarray, nominal_hz: np.ndarray | int, orders: Sequence[int] | np.ndarray = HARMONIC_ORDERS
) -> np.ndarray:
    """Shift each harmonic of `nominal_hz` to 0 Hz, and decimate it to `BASEBAND_RATE`.

    Args:
        waveforms: Shape (batch, samples), at `ENF_SAMPLING_RATE`.
        nominal_hz: The nominal frequency of all waveforms, or of each.
        orders: The harmonics to extract.

    Returns:
        Complex signals of shape (batch, harmonics, time).
    """
    batch_size, sample_count = waveforms.shape
    duration_seconds = -(-sample_count // ENF_SAMPLING_RATE)
    fft_seconds = fft.next_fast_len(duration_seconds + PADDING_SECONDS, real=True)
    normalized = waveforms - waveforms.mean(-1, keepdims=True)
    normalized /= np.abs(normalized).max(-1, keepdims=True) + np.float32(1e-30)
    spectrum = fft.rfft(normalized, fft_seconds * ENF_SAMPLING_RATE)

    offsets_hz = fft.fftfreq(fft_seconds * BASEBAND_RATE, 1 / BASEBAND_RATE)
    center_bins = np.broadcast_to(nominal_hz, batch_size)[:, None] * np.asarray(orders) * fft_seconds
    band_bins = center_bins[..., None] + np.rint(offsets_hz * fft_seconds).astype(int)
    edge_distance_hz = BASEBAND_RATE / 2 - np.abs(offsets_hz)
    taper = np.sin(np.pi / 2 * np.clip(edge_distance_hz / 4, 0, 1)).astype(np.float32)
    band_spectra = spectrum[np.arange(batch_size)[:, None, None], band_bins] * taper
    return fft.ifft(band_spectra)[..., : sample_count * BASEBAND_RATE // ENF_SAMPLING_RATE]


def gate_interference(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Attenuate baseband `signals` wherever speech or a transient is loud in the bands adjacent to the hum.

    Returns:
        The gated signals, scaled to unit noise variance, and the gain that the gate applied to each sample.
    """
    spectrum, frequencies_hz = compute_padded_spectrum(signals)
    max_harmonic_power = compute_power(signals).mean(-1, keepdims=True).max(-2, keepdims=True)
    power_floor = DYNAMIC_RANGE * BASEBAND_RATE * max_harmonic_power + np.float32(1e-20)

    highpass_response = np.clip((np.abs(frequencies_hz) - 3) / 4, 0, 1)
    interference = fft.ifft(spectrum * highpass_response)[..., : signals.shape[-1]]
    interference_power = np.maximum(uniform_filter1d(compute_power(interference), 9), 0) + power_floor
    # The lower bound keeps digital silence from setting the background level.
    background_power = np.maximum(
        compute_quantile(interference_power, 0.3), 1e-3 * compute_quantile(interference_power, 0.8)
    )
    gain = np.minimum(1, 2 * background_power / interference_power)
    gated_signals = signals * gain

    gated_spectrum, _ = compute_padded_spectrum(gated_signals)
    median_bin_power = compute_quantile(compute_power(gated_spectrum[..., np.abs(frequencies_hz) < NOISE_BAND_HZ]), 0.5)
    noise_power = median_bin_power / (np.float32(np.log(2)) * gain.sum(-1, keepdims=True)) + power_floor
    return gated_signals / np.sqrt(noise_power), gain


def compute_band_powers(signals: np.ndarray, gain: np.ndarray, bandwidth_hz: float) -> np.ndarray:
    """Compute the power, relative to the noise, in a narrow band at every harmonic of each candidate offset.

    Args:
        signals: Gated signals of shape (batch, harmonics, time), with all of `HARMONIC_ORDERS`.
        gain: The gain that `gate_interference` returned for them.
        bandwidth_hz: The equivalent rectangular bandwidth of each band.

    Returns:
        Shape (batch, harmonics, offsets), for `CANDIDATE_OFFSETS_HZ`. Noise alone gives about 1.
    """
    spectrum, frequencies_hz = compute_padded_spectrum(signals)
    bin_powers = compute_power(spectrum[..., np.abs(frequencies_hz) < NOISE_BAND_HZ]) / gain.sum(-1, keepdims=True)
    band_weights = _build_band_weights(len(frequencies_hz), bandwidth_hz)
    return (bin_powers.swapaxes(0, 1) @ band_weights).swapaxes(0, 1)


@lru_cache(8)
def _build_band_weights(fft_size: int, bandwidth_hz: float) -> np.ndarray:
    """Return Gaussian weights of shape (harmonics, bins, offsets), each of which sums to 1 over the bins."""
    frequencies_hz = fft.fftfreq(fft_size, 1 / BASEBAND_RATE)
    centers_hz = HARMONIC_ORDERS[:, None, None] * CANDIDATE_OFFSETS_HZ
    distance_hz = frequencies_hz[np.abs(frequencies_hz) < NOISE_BAND_HZ, None] - centers_hz
    weights = np.exp(-np.minimum(np.pi * (distance_hz / bandwidth_hz) ** 2, 30))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def compute_peak_evidence(band_powers: np.ndarray) -> np.ndarray:
    """Convert `band_powers` to evidence for a spectral peak.

    The result is small for noise and logarithmic for a strong peak, so that a single interfering tone cannot outweigh
    several harmonics.
    """
    return np.log1p(np.maximum(band_powers - 1, 0) ** 2)


def interpolate_argmax(values: np.ndarray) -> np.ndarray:
    """Return the fractional index of the maximum along the last axis, by three-point parabolic interpolation."""
    index = np.clip(values.argmax(-1), 1, values.shape[-1] - 2)
    neighborhood = np.take_along_axis(values, index[..., None] + np.arange(-1, 2), -1)
    left, center, right = np.moveaxis(neighborhood, -1, 0)
    curvature = np.maximum(2 * (2 * center - left - right), 1e-20)
    return index + np.clip((right - left) / curvature, -1, 1)
