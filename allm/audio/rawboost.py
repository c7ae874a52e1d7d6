"""RawBoost (Tak et al., ICASSP 2022) with the published settings: convolutive, impulsive and stationary noise."""

from functools import reduce

import numpy as np
from numpy.random import Generator
from scipy import signal

from allm.audio.constants import SAMPLING_RATE
from allm.audio.effects import mix_at_snr
from allm.audio.waveform import limit_peak

PARALLEL_MODE = 8
NUM_NOTCH_FILTERS = 5
NONLINEARITY_ORDER = 5


def apply_rawboost(waveform: np.ndarray, mode: int, rng: Generator) -> np.ndarray:
    """Apply RawBoost to `waveform`.

    Args:
        waveform: 16 kHz samples.
        mode: 1 to 3 apply one noise type each, 4 to 7 apply several in series, and 8 applies 1 and 2 in parallel.
        rng: The source of all random parameters.
    """
    if mode == PARALLEL_MODE:
        combined = _add_convolutive_noise(waveform, rng) + _add_impulsive_noise(waveform, rng)
        return limit_peak(combined).astype(np.float32)
    for add_noise in _STEPS_BY_MODE[mode]:
        waveform = add_noise(waveform, rng)
    return waveform.astype(np.float32)


def _apply_notch_filters(waveform: np.ndarray, gain_db: float, rng: Generator) -> np.ndarray:
    """Apply a cascade of random band-stop filters whose combined frequency response peaks at `gain_db`."""
    notch_filters = []
    for _ in range(NUM_NOTCH_FILTERS):
        center_hz = rng.uniform(20, 8000)
        bandwidth_hz = rng.uniform(100, 1000)
        num_taps = int(rng.uniform(10, 100)) | 1  # a band-stop FIR filter needs an odd length
        edges_hz = [center_hz - bandwidth_hz / 2, center_hz + bandwidth_hz / 2]
        cutoffs_hz = np.clip(edges_hz, 0.001, SAMPLING_RATE / 2 - 0.001)
        notch_filters.append(signal.firwin(num_taps, cutoffs_hz, fs=SAMPLING_RATE))
    impulse_response = reduce(np.convolve, notch_filters)
    peak_gain = np.abs(np.fft.rfft(impulse_response, 1024)[:512]).max()
    impulse_response *= 10 ** (gain_db / 20) / peak_gain
    delay_samples = (len(impulse_response) + 1) // 2
    return signal.oaconvolve(waveform, impulse_response)[delay_samples : delay_samples + len(waveform)]


def _add_convolutive_noise(waveform: np.ndarray, rng: Generator) -> np.ndarray:
    powers = np.cumprod(np.tile(waveform, (NONLINEARITY_ORDER, 1)), axis=0)  # waveform**1, waveform**2, ...
    gains_db = [0, *rng.uniform(-20, -5, NONLINEARITY_ORDER - 1)]
    terms = [_apply_notch_filters(power, gain_db, rng) for power, gain_db in zip(powers, gains_db, strict=True)]
    distorted = np.sum(terms, axis=0)
    return limit_peak(distorted - distorted.mean())


def _add_impulsive_noise(waveform: np.ndarray, rng: Generator) -> np.ndarray:
    num_impulses = int(len(waveform) * rng.uniform(0, 0.1))
    indices = rng.choice(len(waveform), num_impulses, replace=False)
    distorted = waveform.copy()
    distorted[indices] *= 1 + 2 * rng.uniform(-1, 1, (2, num_impulses)).prod(axis=0)
    return limit_peak(distorted)


def _add_stationary_noise(waveform: np.ndarray, rng: Generator) -> np.ndarray:
    colored_noise = _apply_notch_filters(rng.standard_normal(len(waveform)), 0, rng)
    return mix_at_snr(waveform, colored_noise, snr_db=rng.uniform(10, 40))


_STEPS_BY_MODE = {
    1: (_add_convolutive_noise,),
    2: (_add_impulsive_noise,),
    3: (_add_stationary_noise,),
    4: (_add_convolutive_noise, _add_impulsive_noise, _add_stationary_noise),
    5: (_add_convolutive_noise, _add_impulsive_noise),
    6: (_add_convolutive_noise, _add_stationary_noise),
    7: (_add_impulsive_noise, _add_stationary_noise),
}
