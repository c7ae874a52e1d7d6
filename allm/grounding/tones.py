"""Features of stationary tones and envelope modulation at a generator's frame rate.

The upsampling layers of a neural vocoder or codec produce weak tones at multiples of its frame rate (Pons et al., arXiv
2010.14356), and modulate the level of its noise at that rate. Detecting them requires a frequency resolution of
0.25 Hz, which no speech encoder has. Tones below 1 kHz are excluded, since mains hum lies there.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import fft, sparse

from allm.audio.constants import SAMPLING_RATE
from allm.grounding.feature_spec import FeatureSpec, build_band_labels
from allm.grounding.stft import EPSILON, MAX_BAND_KHZ, StftAnalysis, compute_power, invert_stft

GENERATOR_HOP_SIZES = {  # of published generators, by sampling rate
    16_000: (64, 80, 100, 128, 160, 200, 256, 320, 400, 640),
    22_050: (110, 128, 220, 256, 275, 300, 512),
    24_000: (128, 256, 320, 512),
}
FRAME_RATES_HZ = tuple(
    sorted({sampling_rate / hop for sampling_rate, hops in GENERATOR_HOP_SIZES.items() for hop in hops})
)
MAX_SEGMENT_SECONDS = 4
BIN_WIDTH_HZ = 0.125
SEARCH_BIN_WIDTH_HZ = 0.5
BASELINE_WIDTH_HZ = 25
MIN_TONE_HZ = 1000
TELEPHONE_CUTOFF_HZ = 3500
MAX_TONE_HZ = 7900
# Between consecutive spacings, the highest comb peak moves by one search bin.
SEARCH_SPACINGS_HZ = tuple(np.exp(np.arange(np.log(45), np.log(180), SEARCH_BIN_WIDTH_HZ / MAX_TONE_HZ)).tolist())
COMB_DETECTION_THRESHOLD = 5.5  # standard deviations; noise reaches about 4
ENVELOPE_SAMPLING_RATE = 4000
MIN_MODULATION_HZ = 20
MAX_MODULATION_HZ = {"slow": 450, "fast": 1500}

Z_SCORE_UNIT = "standard deviations"
SHORT_NAMES = {  # by key, for the features that appear in prompts
    "comb": "tone comb",
    "comb_1-3.5khz": "low-band tones",
    "comb_3.5-8khz": "high-band tones",
    "comb_1-8khz": "vocoder tones",
    "flicker_fast_0-8khz": "flicker",
}


def _build_spec(key: str, name: str, unit: str = Z_SCORE_UNIT) -> FeatureSpec:
    return FeatureSpec(key, name, unit, SHORT_NAMES.get(key, ""))


def _build_tone_specs(key_prefix: str, name_suffix: str) -> list[FeatureSpec]:
    """Return the specs of the output of `_compute_tone_features`."""
    comb_name = f"strength of steady tones at a generator's frame rate{name_suffix}"
    comb_bands = [*build_band_labels(1, 3.5, 8), *build_band_labels(1, 8)]
    bands = build_band_labels(*range(1, MAX_BAND_KHZ + 1))
    specs = []
    for band in comb_bands:
        specs.append(_build_spec(f"{key_prefix}comb_{band.key}", f"{comb_name}, {band.name}"))
    for rank in ("fourth", "third", "second"):
        specs.append(_build_spec(f"{key_prefix}comb_{rank}", f"{rank} highest {comb_name}"))
    for band in bands:
        specs.append(_build_spec(f"{key_prefix}tone_{band.key}", f"strongest steady tone{name_suffix} {band.name}"))
    for band in bands:
        name = f"spikiness of the spectrum{name_suffix} {band.name}"
        specs.append(_build_spec(f"{key_prefix}spikes_{band.key}", name, "(ratio)"))
    return specs


def _build_modulation_specs() -> list[FeatureSpec]:
    bands = [*build_band_labels(0, 2, 4, 6, 8), *build_band_labels(0, 8)]
    return [
        _build_spec(f"flicker_{speed}_{band.key}", f"strength of a {speed} machine-regular flicker {band.name}")
        for speed, band in product(MAX_MODULATION_HZ, bands)
    ]


FEATURES = [
    _build_spec("comb", "strength of evenly spaced steady tones"),
    *(
        _build_spec(f"comb_every_{frame_rate:.4g}hz", f"strength of steady tones every {frame_rate:.4g} Hz")
        for frame_rate in FRAME_RATES_HZ
    ),
    *_build_tone_specs("", ""),
    *_build_tone_specs("loud_", " in loud moments"),
    *_build_tone_specs("quiet_", " in quiet moments"),
    *_build_modulation_specs(),
]


class Comb(NamedTuple):
    """The strongest series of evenly spaced stationary tones in a window.

    Attributes:
        frequencies_hz: The frequency axis of `levels`.
        levels: The whitened spectrum, in standard deviations.
        spacing_hz: The distance between adjacent tones.
        strength: The z-score of the comb.
        found: Whether `strength` exceeds `COMB_DETECTION_THRESHOLD`.
    """

    frequencies_hz: np.ndarray
    levels: np.ndarray
    spacing_hz: float
    strength: float
    found: bool


def find_comb(waveform: np.ndarray) -> Comb:
    """Find the strongest comb with a spacing of 45 to 180 Hz in a mono 16 kHz waveform."""
    whitened_waveform = StftAnalysis(waveform).whitened_waveform
    return _search_comb(_compute_prominence(whitened_waveform, SAMPLING_RATE))


def extract_features(analysis: StftAnalysis) -> np.ndarray:
    """Return the tone features of one window, in the order of `FEATURES`."""
    magnitude = analysis.smoothed_magnitude
    quiet_level, loud_level = np.percentile(magnitude[::4], (20, 70), axis=0).astype(np.float32)
    # Whitened waveforms in which the quiet, or the loud, time-frequency regions are attenuated.
    loud_waveform = invert_stft(analysis.stft / np.maximum(magnitude, loud_level))
    quiet_waveform = invert_stft(analysis.stft * (np.minimum(quiet_level / magnitude, 1) / magnitude))
    waveforms = np.stack([analysis.whitened_waveform, loud_waveform, quiet_waveform])
    prominences = _compute_prominence(waveforms, SAMPLING_RATE)
    return np.r_[
        _search_comb(prominences[0]).strength,
        _compute_comb_strengths(prominences[0], MIN_TONE_HZ, MAX_TONE_HZ),
        *map(_compute_tone_features, prominences),
        _compute_modulation_features(analysis),
    ]


def _compute_prominence(signals: np.ndarray, sampling_rate: int) -> np.ndarray:
    """Return the z-scored prominence of each `BIN_WIDTH_HZ` bin over its `BASELINE_WIDTH_HZ` block.

    The last axis of `signals` is time, and the last axis of the result is frequency.
    """
    fft_size = round(sampling_rate / BIN_WIDTH_HZ)
    num_segments = math.ceil(signals.shape[-1] / (MAX_SEGMENT_SECONDS * sampling_rate))
    segments = np.array_split(signals, num_segments, axis=-1)
    segment_powers = [compute_power(fft.rfft(segment, fft_size)[..., :-1]) for segment in segments]
    power = np.sum(segment_powers, axis=0) + EPSILON**2
    blocks = power.reshape(*power.shape[:-1], -1, round(BASELINE_WIDTH_HZ / BIN_WIDTH_HZ))
    # The geometric mean is robust to a strong tone. The logarithm prevents a single tone from dominating a comb.
    baseline = 3.5 * np.exp(np.log(blocks).mean(axis=-1, keepdims=True))
    return _compute_z_scores(np.log1p(blocks / baseline).reshape(power.shape))


def _compute_z_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=-1, keepdims=True)) / (values.std(axis=-1, keepdims=True) + EPSILON)


def _build_comb_filters(
    spacings_hz: Sequence[float], low_hz: float, high_hz: float, bin_width_hz: float, num_bins: int
) -> sparse.csr_array:
    """Return a (spacings, num_bins) matrix whose rows sum a spectrum at the n multiples of a spacing, over sqrt(n)."""
    spacings = np.array(spacings_hz)
    first_orders = np.ceil(low_hz / spacings).astype(int)
    peak_counts = np.ceil(high_hz / spacings).astype(int) - first_orders
    row_offsets = np.r_[0, peak_counts.cumsum()]
    orders = np.arange(row_offsets[-1]) + np.repeat(first_orders - row_offsets[:-1], peak_counts)
    peak_bins = np.rint(orders * np.repeat(spacings / bin_width_hz, peak_counts)).astype(np.int32)
    weights = np.repeat(peak_counts.astype(np.float32) ** -0.5, peak_counts)
    return sparse.csr_array((weights, peak_bins, row_offsets.astype(np.int32)), (len(spacings), num_bins))


@cache
def _build_frame_rate_filters(low_hz: float, high_hz: float, num_bins: int) -> sparse.csr_array:
    return _build_comb_filters(FRAME_RATES_HZ, low_hz, high_hz, BIN_WIDTH_HZ, num_bins)


@cache
def _build_search_filters() -> sparse.csr_array:
    num_bins = round(SAMPLING_RATE / 2 / SEARCH_BIN_WIDTH_HZ)
    return _build_comb_filters(SEARCH_SPACINGS_HZ, MIN_TONE_HZ, MAX_TONE_HZ, SEARCH_BIN_WIDTH_HZ, num_bins)


def _compute_comb_strengths(prominence: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
    """Return the comb strength at each of `FRAME_RATES_HZ`, for `prominence` of shape (bins,) or (bins, signals)."""
    return _build_frame_rate_filters(low_hz, high_hz, len(prominence)) @ prominence


def _search_comb(prominence: np.ndarray) -> Comb:
    """Search all spacings, to cover generators that are not in `GENERATOR_HOP_SIZES` and speed-changed audio."""
    pool_size = round(SEARCH_BIN_WIDTH_HZ / BIN_WIDTH_HZ)
    shifted = [np.roll(prominence, shift)[::pool_size] for shift in range(-1, pool_size - 1)]
    levels = _compute_z_scores(np.maximum.reduce(shifted))
    strengths = _build_search_filters() @ levels
    best_index = int(strengths.argmax())
    strength = float(strengths[best_index])
    return Comb(
        frequencies_hz=np.arange(len(levels)) * SEARCH_BIN_WIDTH_HZ,
        levels=levels,
        spacing_hz=SEARCH_SPACINGS_HZ[best_index],
        strength=strength,
        found=strength > COMB_DETECTION_THRESHOLD,
    )


def _compute_tone_features(prominence: np.ndarray) -> np.ndarray:
    """Compute the strongest combs, and the maximum and third moment of `prominence` in each 1 kHz band."""
    low_band_strengths = _compute_comb_strengths(prominence, MIN_TONE_HZ, TELEPHONE_CUTOFF_HZ)
    high_band_strengths = _compute_comb_strengths(prominence, TELEPHONE_CUTOFF_HZ, MAX_TONE_HZ)
    sorted_strengths = np.sort(_compute_comb_strengths(prominence, MIN_TONE_HZ, MAX_TONE_HZ))
    bands = prominence.reshape(8, -1)[1:MAX_BAND_KHZ]
    return np.r_[
        low_band_strengths.max(),
        high_band_strengths.max(),
        sorted_strengths[-1],
        sorted_strengths[-4:-1],
        bands.max(axis=1),
        (bands * bands * bands).mean(axis=1),
    ]


def _compute_modulation_features(analysis: StftAnalysis) -> np.ndarray:
    """Compute the strongest comb in the spectrum of the log envelope, in each of four bands and in their sum."""
    envelopes = analysis.compute_band_envelopes(4, oversampling=2)
    log_envelopes = np.log(envelopes + 0.3 * envelopes.mean(axis=1, keepdims=True) + EPSILON)
    log_envelopes -= log_envelopes.mean(axis=1, keepdims=True)
    signals = np.r_[log_envelopes, log_envelopes.sum(axis=0, keepdims=True)]
    prominence = _compute_prominence(signals, ENVELOPE_SAMPLING_RATE).T
    features = []
    for max_hz in MAX_MODULATION_HZ.values():
        features.append(_compute_comb_strengths(prominence, MIN_MODULATION_HZ, max_hz).max(axis=0))
    return np.concatenate(features)
