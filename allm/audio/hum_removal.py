"""Mains hum removal.

Hum is independent of how the speech was produced, and it masks the low-energy frames that reveal synthesis.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import polynomial
from scipy import fft, ndimage

from allm.audio.constants import SAMPLING_RATE

NOMINAL_FREQUENCIES_HZ = (50, 60)
MAX_DEVIATION_HZ = 0.2
MAX_HARMONIC_HZ = 2400  # stationary tones above this frequency are more often vocoder artefacts
NUM_DETECTION_HARMONICS = 8
DETECTION_STEP_HZ = 0.01
REFINEMENT_STEP_HZ = 0.001
FRAME_SAMPLES = 1600  # a whole number of cycles at 50 and 60 Hz, so that harmonics do not leak into each other
HOP_SAMPLES = 400
MIN_WAVEFORM_SAMPLES = 5 * FRAME_SAMPLES
# Power ratios to the fit's error: of all detection harmonics together, and of a single harmonic.
MIN_COMB_SNR = 80.0
MIN_HARMONIC_SNR = 14.0
POLYNOMIAL_DEGREE = 1  # of the model of a harmonic's complex amplitude over time
NUM_FIT_ITERATIONS = 4


def remove_hum(waveform: np.ndarray) -> np.ndarray:
    """Subtract 50 or 60 Hz hum and its harmonics from a 16 kHz waveform.

    Each harmonic is fitted by iteratively reweighted least squares, which emphasizes the frames where speech is
    weakest at its frequency.

    Returns:
        A new array, or `waveform` itself if no hum is detected.
    """
    if len(waveform) < MIN_WAVEFORM_SAMPLES:
        return waveform
    window = np.hanning(FRAME_SAMPLES + 1)[:-1].astype(np.float32)
    frames = sliding_window_view(waveform, FRAME_SAMPLES)[::HOP_SAMPLES] * window
    spectra = fft.rfft(frames)

    candidates = []
    for nominal_hz in NOMINAL_FREQUENCIES_HZ:
        comb_snr, _ = _search_fundamental(spectra, nominal_hz, NUM_DETECTION_HARMONICS, DETECTION_STEP_HZ)
        candidates.append((comb_snr, nominal_hz))
    comb_snr, nominal_hz = max(candidates)
    if comb_snr < MIN_COMB_SNR:
        return waveform

    num_harmonics = MAX_HARMONIC_HZ // nominal_hz
    _, fundamental_hz = _search_fundamental(spectra, nominal_hz, num_harmonics, REFINEMENT_STEP_HZ)
    harmonics_hz = fundamental_hz * np.arange(1, num_harmonics + 1)
    coefficients, harmonic_snr = _fit_harmonics(_demodulate_frames(frames, harmonics_hz), len(waveform))
    is_present = harmonic_snr > MIN_HARMONIC_SNR
    return waveform - _synthesize_tones(harmonics_hz[is_present], coefficients[is_present], len(waveform))


def _search_fundamental(
    spectra: np.ndarray, nominal_hz: int, num_harmonics: int, step_hz: float
) -> tuple[float, float]:
    """Return `(snr, fundamental_hz)` of the strongest harmonic comb within `MAX_DEVIATION_HZ` of `nominal_hz`."""
    orders = np.arange(1, num_harmonics + 1)
    amplitudes = spectra[:, orders * nominal_hz * FRAME_SAMPLES // SAMPLING_RATE]  # (frames, harmonics)
    weights = _compute_inverse_power(amplitudes)
    weighted_amplitudes = weights * amplitudes / np.sqrt(weights.sum(axis=0))

    # A second transform, across frames, resolves `step_hz`. Frequencies alias modulo the frame rate.
    fft_size = round(SAMPLING_RATE / HOP_SAMPLES / step_hz)
    fine_spectra = fft.fft(weighted_amplitudes.T.astype(np.complex64), fft_size)
    first_step = round((nominal_hz - MAX_DEVIATION_HZ) / step_hz)
    last_step = round((nominal_hz + MAX_DEVIATION_HZ) / step_hz)
    candidate_steps = np.arange(first_step, last_step + 1)
    harmonic_bins = orders[:, None] * candidate_steps % fft_size
    comb_snr = (np.abs(np.take_along_axis(fine_spectra, harmonic_bins, axis=1)) ** 2).sum(axis=0)
    return float(comb_snr.max()), step_hz * int(candidate_steps[comb_snr.argmax()])


def _fit_harmonics(amplitudes: np.ndarray, num_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Fit a polynomial in time, scaled to [-1, 1], to each column of the complex `amplitudes` (frames, harmonics).

    Returns:
        The coefficients, of shape (harmonics, POLYNOMIAL_DEGREE + 1), and the SNR of each harmonic.
    """
    frame_centers = (2 * HOP_SAMPLES * np.arange(len(amplitudes)) + FRAME_SAMPLES) / num_samples - 1
    basis = polynomial.polyvander(frame_centers, POLYNOMIAL_DEGREE)
    residuals = amplitudes
    for _ in range(NUM_FIT_ITERATIONS):
        weights = _compute_inverse_power(residuals)
        gram_matrices = np.einsum("th,ti,tj->hij", weights, basis, basis)
        projections = np.einsum("th,ti->hi", weights * amplitudes, basis)
        coefficients = np.linalg.solve(gram_matrices, projections[..., None])[..., 0]
        residuals = amplitudes - np.einsum("ti,hi->th", basis, coefficients)
    harmonic_snr = np.abs((weights * amplitudes).sum(axis=0)) ** 2 / weights.sum(axis=0)
    return coefficients, harmonic_snr


def _compute_phasors(frequencies_hz: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
    """Return unit phasors of shape (samples, frequencies)."""
    return np.exp(2j * np.pi / SAMPLING_RATE * np.outer(sample_indices, frequencies_hz)).astype(np.complex64)


def _demodulate_frames(frames: np.ndarray, frequencies_hz: np.ndarray) -> np.ndarray:
    """Return complex amplitudes of shape (frames, frequencies). They are constant over time for a stationary tone."""
    # Viewing complex64 as pairs of float32 makes this a real matrix product.
    kernel = _compute_phasors(-frequencies_hz, np.arange(FRAME_SAMPLES)).view(np.float32)
    frame_amplitudes = np.einsum("tn,nh->th", frames, kernel).view(np.complex64)
    frame_starts = np.arange(len(frames)) * HOP_SAMPLES
    return 4 / FRAME_SAMPLES * frame_amplitudes * _compute_phasors(-frequencies_hz, frame_starts)


def _compute_inverse_power(amplitudes: np.ndarray) -> np.ndarray:
    """Return the reciprocal of the power of `amplitudes` (frames, harmonics), averaged over three frames."""
    power = ndimage.convolve1d(np.abs(amplitudes).astype(np.float64) ** 2, np.ones(3) / 3, axis=0)
    return 1 / (power + 1e-7 * power.mean() + 1e-30)


def _synthesize_tones(frequencies_hz: np.ndarray, coefficients: np.ndarray, num_samples: int) -> np.ndarray:
    """Return the sum of tones whose complex amplitudes follow the polynomials from `_fit_harmonics`."""
    block_phasors = _compute_phasors(frequencies_hz, np.arange(0, num_samples, HOP_SAMPLES))
    block_amplitudes = np.einsum("bh,hi->ibh", block_phasors, coefficients.astype(np.complex64), order="C")
    kernel = _compute_phasors(-frequencies_hz, np.arange(HOP_SAMPLES)).view(np.float32)
    blocks = np.einsum("ibk,nk->ibn", block_amplitudes.view(np.float32), kernel)
    term_waveforms = blocks.reshape(len(blocks), -1)[:, :num_samples]  # one per polynomial term
    scaled_time = np.linspace(-1, 1, num_samples, endpoint=False, dtype=np.float32)
    return polynomial.polyval(scaled_time, term_waveforms, tensor=False).astype(np.float32)
