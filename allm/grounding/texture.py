"""Features of the fine structure of speech: harmonics, glottal pulses, spectrogram roughness, phase and LPC residual.

Each of them alone is only weakly discriminative.
"""

from itertools import combinations, product

import numpy as np
from scipy import fft, ndimage

from allm.grounding.feature_spec import FeatureSpec, build_band_labels
from allm.grounding.stft import (
    EPSILON,
    FFT_SIZE,
    MAGNITUDE_FLOOR,
    MAX_BAND_KHZ,
    StftAnalysis,
    compute_power,
    compute_stft,
)

NUM_BANDS = 8  # of 1 kHz each
DB_PER_NEPER = 20 / np.log(10)
PITCH_FRAME_SAMPLES = 640
PITCH_HOP_SAMPLES = 160
PITCH_FFT_SIZE = 1280
NUM_PITCH_BINS = 200  # pitch is estimated below 2.5 kHz
MIN_PITCH_LAG = 40  # samples: 400 Hz
MAX_PITCH_LAG = 260  # samples: 62 Hz
PULSE_FRAME_SAMPLES = 32  # envelope samples of 1 ms
# By STFT frame size: the adjectives in the names of its temporal and spectral roughness features.
ROUGHNESS_SCALES = {64: ("very quick", "broad"), 160: ("quick", "narrow"), 1024: ("slow", "fine")}
LPC_ORDER = 18

BAND_LABELS = build_band_labels(*range(MAX_BAND_KHZ + 1))
FRAME_GROUPS = ("loud", "quiet")
# Percentiles over the frames of a window, by their name in `FeatureSpec.name`.
ALL_PERCENTILES = {"20th-percentile": 20, "median": 50, "80th-percentile": 80}
OUTER_PERCENTILES = {"20th-percentile": 20, "80th-percentile": 80}


def _build_band_specs(key: str, name: str, unit: str) -> list[FeatureSpec]:
    return [FeatureSpec(f"{key}_{band.key}", f"{name} {band.name}", unit) for band in BAND_LABELS]


def _build_band_mean_specs(key: str, name: str, unit: str) -> list[FeatureSpec]:
    """Return the specs of the output of `_compute_band_means`."""
    specs = []
    for group in FRAME_GROUPS:
        specs += _build_band_specs(f"{key}_{group}", f"{name} in {group} moments", unit)
    return specs


def _build_harmonic_specs() -> list[FeatureSpec]:
    specs = []
    for label, percentile in ALL_PERCENTILES.items():
        specs += _build_band_specs(f"harmonics_p{percentile}", f"{label} clarity of the voice's overtones", "%")
    for label, percentile in ALL_PERCENTILES.items():
        specs.append(FeatureSpec(f"pitch_clarity_p{percentile}", f"{label} clarity of the pitch", "%"))
    for label, percentile in OUTER_PERCENTILES.items():
        specs += _build_band_specs(f"gaps_p{percentile}", f"{label} depth of the gaps between overtones", "dB")
    return specs


def _build_pulse_specs() -> list[FeatureSpec]:
    specs = []
    for group in FRAME_GROUPS:
        for label, percentile in OUTER_PERCENTILES.items():
            name = f"{label} sharpness of pulses in {group} moments"
            specs += _build_band_specs(f"pulses_{group}_p{percentile}", name, "dB")
        for low_khz, high_khz in combinations(range(MAX_BAND_KHZ), 2):
            name = f"timing match of pulses near {low_khz + 0.5:g} and {high_khz + 0.5:g} kHz in {group} moments"
            specs.append(FeatureSpec(f"pulse_sync_{group}_{low_khz}_{high_khz}", name, "%"))
    return specs


def _build_roughness_specs() -> list[FeatureSpec]:
    specs = []
    for frame_samples, (time_scale, frequency_scale) in ROUGHNESS_SCALES.items():
        specs += _build_band_mean_specs(f"flutter_{frame_samples}", f"{time_scale} flutter of the level", "dB")
        specs += _build_band_mean_specs(f"ripple_{frame_samples}", f"{frequency_scale} ripple of the spectrum", "dB")
    return specs


def _build_residual_specs() -> list[FeatureSpec]:
    moments = {"kurtosis": "peakedness", "skewness": "lopsidedness"}
    return [
        FeatureSpec(f"residual_{key}_p{percentile}", f"{label} {name} of the vocal-fold pulses", "(ratio)")
        for (label, percentile), (key, name) in product(ALL_PERCENTILES.items(), moments.items())
    ]


FEATURES = [
    *_build_harmonic_specs(),
    *_build_pulse_specs(),
    *_build_roughness_specs(),
    *_build_band_mean_specs("phase_time", "steadiness of the phase", "%"),
    *_build_band_mean_specs("phase_frequency", "alignment of the phase", "%"),
    *_build_residual_specs(),
]


def extract_features(analysis: StftAnalysis) -> np.ndarray:
    """Return the texture features of one window, in the order of `FEATURES`."""
    roughness = [_compute_roughness_features(analysis.waveform, frame_samples) for frame_samples in ROUGHNESS_SCALES]
    return np.r_[
        _compute_harmonic_features(analysis.waveform),
        _compute_pulse_features(analysis),
        *roughness,
        _compute_phase_features(analysis),
        _compute_residual_features(analysis),
    ]


def _compute_harmonic_features(waveform: np.ndarray) -> np.ndarray:
    """Compute pitch clarity, and each band's harmonicity and valley depth in the most voiced quarter of the frames."""
    stft = compute_stft(waveform, PITCH_FRAME_SAMPLES, PITCH_HOP_SAMPLES, PITCH_FFT_SIZE)
    magnitude = np.abs(stft)[:, :-1] + MAGNITUDE_FLOOR
    magnitude = magnitude[_select_upper_half((magnitude**2).sum(axis=1))]
    spectral_envelope = np.maximum(ndimage.uniform_filter1d(magnitude, 33, axis=1), MAGNITUDE_FLOOR)
    whitened_power = (magnitude / spectral_envelope) ** 2

    autocorrelation = fft.irfft(whitened_power[:, :NUM_PITCH_BINS], PITCH_FFT_SIZE)
    clarity_by_lag = autocorrelation[:, MIN_PITCH_LAG:MAX_PITCH_LAG] / autocorrelation[:, :1]
    pitch_clarity = clarity_by_lag.max(axis=1)
    is_voiced = _select_upper_half(pitch_clarity)
    pitch_lags = clarity_by_lag[is_voiced].argmax(axis=1) + MIN_PITCH_LAG

    band_power = whitened_power[is_voiced].reshape(len(pitch_lags), NUM_BANDS, -1)[:, :MAX_BAND_KHZ]
    pitch_phasors = np.exp(-2j * np.pi / PITCH_FFT_SIZE * pitch_lags[:, None, None] * np.arange(band_power.shape[2]))
    relative_power = band_power / band_power.mean(axis=2, keepdims=True) - 1
    harmonicity = np.abs((relative_power * pitch_phasors).mean(axis=2))
    valley_depth_db = -DB_PER_NEPER / 2 * np.log(band_power + 1e-6).mean(axis=2)
    return np.r_[
        _compute_percentiles(100 * harmonicity, ALL_PERCENTILES),
        _compute_percentiles(100 * pitch_clarity, ALL_PERCENTILES),
        _compute_percentiles(valley_depth_db, OUTER_PERCENTILES),
    ]


def _compute_pulse_features(analysis: StftAnalysis) -> np.ndarray:
    """Compute the peakiness of each band's envelope, and the envelope correlation of each pair of bands.

    A glottal closure excites all bands simultaneously. Generators either blur or exaggerate this.
    """
    envelopes = analysis.compute_band_envelopes(NUM_BANDS)[:MAX_BAND_KHZ] + EPSILON
    num_frames = envelopes.shape[1] // PULSE_FRAME_SAMPLES
    frames = envelopes[:, : num_frames * PULSE_FRAME_SAMPLES].reshape(MAX_BAND_KHZ, num_frames, -1)
    frames = frames / frames.mean(axis=2, keepdims=True)
    peakiness_db = 10 * np.log10((frames * frames).mean(axis=2)).T

    standardized = (frames - 1) / (frames.std(axis=2, keepdims=True) + 1e-6)
    # einsum avoids BLAS, whose threads would compete with the threads that process other windows.
    band_products = np.einsum("atk,btk->tab", standardized, standardized)
    correlations = 100 / PULSE_FRAME_SAMPLES * band_products[:, *np.triu_indices(MAX_BAND_KHZ, 1)]

    stft_frame_indices = np.linspace(0, len(analysis.frame_energy) - 1, num_frames).astype(int)
    is_loud = _select_upper_half(analysis.frame_energy[stft_frame_indices])
    features = []
    for frame_mask in (is_loud, ~is_loud):
        features.append(_compute_percentiles(peakiness_db[frame_mask], OUTER_PERCENTILES))
        features.append(correlations[frame_mask].mean(axis=0))
    return np.concatenate(features)


def _compute_roughness_features(waveform: np.ndarray, frame_samples: int) -> np.ndarray:
    """Compute the roughness of the log spectrogram along time and along frequency."""
    stft = compute_stft(waveform, frame_samples, frame_samples // 2)
    level_db = DB_PER_NEPER * np.log(np.abs(stft) + MAGNITUDE_FLOOR)
    temporal_roughness = np.abs(np.diff(level_db[:, 1:], 2, axis=0))
    spectral_roughness = np.abs(np.diff(level_db[1:-1], axis=1))
    is_loud = _select_upper_half(level_db[1:-1, 1 : frame_samples // 8].mean(axis=1))
    return np.r_[_compute_band_means(temporal_roughness, is_loud), _compute_band_means(spectral_roughness, is_loud)]


def _compute_phase_features(analysis: StftAnalysis) -> np.ndarray:
    """Compute the cosine of the phase's second difference, along time and along frequency."""
    phasors = analysis.stft / analysis.magnitude
    time_difference = phasors[1:, 1:] * phasors[:-1, 1:].conj()
    frequency_difference = phasors[1:-1, 1:] * phasors[1:-1, :-1].conj()
    time_cosine = (time_difference[1:] * time_difference[:-1].conj()).real
    frequency_cosine = (frequency_difference * np.roll(frequency_difference, 1, axis=1).conj()).real
    is_loud = _select_upper_half(analysis.frame_energy[1:-1])
    return 100 * np.r_[_compute_band_means(time_cosine, is_loud), _compute_band_means(frequency_cosine, is_loud)]


def _compute_residual_features(analysis: StftAnalysis) -> np.ndarray:
    """Compute the kurtosis and absolute skewness of the linear prediction residual in loud frames."""
    spectra = analysis.stft[_select_upper_half(analysis.frame_energy)][::2]
    autocorrelation = fft.irfft(compute_power(spectra).astype(np.float64))[:, : LPC_ORDER + 1]
    autocorrelation[:, 0] = autocorrelation[:, 0] * (1 + 1e-6) + EPSILON
    toeplitz_lags = np.abs(np.subtract.outer(np.arange(LPC_ORDER), np.arange(LPC_ORDER)))
    lpc_coefficients = np.linalg.solve(autocorrelation[:, toeplitz_lags], autocorrelation[:, 1:, None])[..., 0]

    inverse_filters = np.c_[np.ones(len(spectra)), -lpc_coefficients]
    residuals = fft.irfft(spectra * fft.rfft(inverse_filters, FFT_SIZE))[:, FFT_SIZE // 4 : -FFT_SIZE // 4]
    residuals /= residuals.std(axis=1, keepdims=True) + EPSILON
    squared_residuals = residuals * residuals
    kurtosis = (squared_residuals * squared_residuals).mean(axis=1)
    skewness = np.abs((squared_residuals * residuals).mean(axis=1))
    return _compute_percentiles(np.c_[kurtosis, skewness], ALL_PERCENTILES)


def _select_upper_half(values: np.ndarray) -> np.ndarray:
    """Return a mask of the larger half of `values`. It is rank-based, so ties leave neither half empty."""
    ranks = values.argsort(kind="stable").argsort(kind="stable")
    return ranks >= len(values) // 2


def _compute_percentiles(frame_values: np.ndarray, percentiles: dict[str, int]) -> np.ndarray:
    return np.percentile(frame_values, list(percentiles.values()), axis=0).ravel()


def _compute_band_means(values: np.ndarray, is_loud: np.ndarray) -> np.ndarray:
    """Average `values` (frames, bins) in each band, first over the loud frames and then over the quiet ones."""
    band_means = []
    for frame_mask in (is_loud, ~is_loud):
        bin_means = values[frame_mask].mean(axis=0)
        band_means.append(bin_means.reshape(NUM_BANDS, -1)[:MAX_BAND_KHZ].mean(axis=1))
    return np.concatenate(band_means)
