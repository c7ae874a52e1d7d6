"""Simulation of hum and room noise, as a default training corpus and as augmentation for real recordings."""

import numpy as np
from scipy import fft
from scipy.signal import lfilter

from allm.baselines.enf.baseband import ENF_SAMPLING_RATE, HARMONIC_ORDERS, NOMINAL_FREQUENCIES_HZ

CONTROL_RATE = 20  # the sampling rate of slowly varying parameters
# Typical SNRs of harmonics 1 to 8, relative to the noise in 1 Hz.
ACOUSTIC_SNR_DB = np.array([-12, 9, -9, 6, -15, 0, -16, -4])  # transformers and lamps emit twice the mains frequency
ELECTRIC_SNR_DB = np.array([14, 0, 9, -4, 4, -8, 0, -10])
DIRECT_MAINS_SNR_DB = np.array([62, 10, 32, 0, 25, 0, 18, 0])


def simulate_recording(seconds: float, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Simulate an unedited recording at `ENF_SAMPLING_RATE`, whose background noise has about unit variance.

    Returns:
        The waveform, and its nominal frequency in Hz.
    """
    sample_count = round(seconds * ENF_SAMPLING_RATE)
    nominal_hz = int(rng.choice(NOMINAL_FREQUENCIES_HZ))
    profile_db = (ACOUSTIC_SNR_DB, ELECTRIC_SNR_DB, DIRECT_MAINS_SNR_DB)[rng.choice(3, p=[0.72, 0.14, 0.14])]
    snr_db = profile_db + rng.normal(0, 5, len(profile_db)) + rng.normal(0, 4)
    snr_db += max(0, 4 - snr_db.max())
    if profile_db is DIRECT_MAINS_SNR_DB:
        waveform = simulate_hum(sample_count, nominal_hz, snr_db, rng, modulation_depth=0.002)
        waveform += rng.standard_normal(sample_count)
    else:
        modulation_depth = _sample_log_uniform(rng, 0.01, 0.2)
        waveform = simulate_hum(sample_count, nominal_hz, snr_db, rng, modulation_depth)
        waveform += simulate_background(sample_count, rng)
        waveform += simulate_interference(sample_count, nominal_hz, rng)
    return waveform.astype(np.float32), nominal_hz


def simulate_hum(
    sample_count: int, nominal_hz: float, snr_db: np.ndarray, rng: np.random.Generator, modulation_depth: float
) -> np.ndarray:
    """Simulate the harmonics of a grid whose frequency drifts.

    Args:
        sample_count: The length of the result.
        nominal_hz: The nominal frequency of the fundamental.
        snr_db: The SNR of each of `HARMONIC_ORDERS`, relative to noise of unit variance in 1 Hz.
        rng: The random generator.
        modulation_depth: The standard deviation of each harmonic's own log amplitude and phase, which models movement
            in the room.
    """
    drift_std_hz = _sample_log_uniform(rng, 0.006, 0.05)
    mean_offset_hz = rng.normal(0, drift_std_hz)
    slow_drift_hz = drift_std_hz * _sample_random_walk(sample_count, 100, rng, smoothing_seconds=2)
    fast_drift_hz = 0.03 * drift_std_hz * _sample_random_walk(sample_count, 1, rng)
    offset_hz = mean_offset_hz + slow_drift_hz + fast_drift_hz
    fundamental_cycles = np.cumsum(nominal_hz + offset_hz.clip(-0.3, 0.3)) / ENF_SAMPLING_RATE

    waveform = np.zeros(sample_count)
    for order, harmonic_snr_db in zip(HARMONIC_ORDERS, snr_db, strict=True):
        if harmonic_snr_db <= -12:
            continue
        log_gain = modulation_depth * _sample_random_walk(sample_count, 8, rng)
        phase_radians = modulation_depth * _sample_random_walk(sample_count, 8, rng)
        cycles = order * fundamental_cycles + rng.random() + phase_radians / (2 * np.pi)
        waveform += _compute_amplitude(harmonic_snr_db) * np.exp(log_gain) * _compute_cosine(cycles)
    return waveform


def simulate_background(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate noise with a random spectral envelope and a slowly varying level."""
    spectrum = fft.rfft(rng.standard_normal(sample_count, np.float32))
    envelope_db = np.interp(np.linspace(0, 59, len(spectrum)), np.arange(60), rng.normal(0, 2, 60))
    noise = fft.irfft(spectrum * 10 ** (envelope_db / 20), sample_count)
    log_gain = rng.uniform(0, 0.3) * _sample_random_walk(sample_count, 2, rng)
    return noise * np.exp(log_gain)


def simulate_interference(sample_count: int, nominal_hz: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate a random mixture of motor tones, impacts and speech, at levels relative to noise of unit variance."""
    waveform = np.zeros(sample_count)
    for _ in range(rng.poisson(1.0)):
        waveform += _simulate_motor_tone(sample_count, nominal_hz, rng)

    impacts_per_second = _sample_log_uniform(rng, 0.01, 0.7)
    impact_count = rng.poisson(sample_count / ENF_SAMPLING_RATE * impacts_per_second)
    for start in rng.integers(sample_count, size=impact_count):
        impact = _simulate_impact(min(sample_count - start, ENF_SAMPLING_RATE), rng)
        waveform[start : start + len(impact)] += impact

    if rng.random() < 0.3:
        waveform += _simulate_speech(sample_count, rng)
    return waveform


def _simulate_motor_tone(sample_count: int, nominal_hz: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate a drifting tone 0.5 to 8 Hz from a harmonic."""
    harmonic_hz = nominal_hz * rng.choice([1, 2, 2, 2, 3, 4, 4, 6])
    offset_hz = rng.choice([-1, -1, 1]) * _sample_log_uniform(rng, 0.5, 8)
    drift_hz = _sample_log_uniform(rng, 0.005, 0.2) * _sample_random_walk(sample_count, 5, rng)
    cycles = np.cumsum(harmonic_hz + offset_hz + drift_hz) / ENF_SAMPLING_RATE
    return _compute_amplitude(rng.uniform(0, 26)) * _compute_cosine(cycles)


def _simulate_impact(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate an exponentially decaying noise burst with one resonance."""
    time_seconds = np.arange(sample_count) / ENF_SAMPLING_RATE
    noise = rng.standard_normal(sample_count)
    resonance = rng.uniform(0, 2) * _compute_cosine(rng.uniform(40, 300) * time_seconds)
    amplitude = _sample_log_uniform(rng, 1, 30)
    decay_seconds = _sample_log_uniform(rng, 0.01, 0.2)
    return amplitude * (noise + resonance) * np.exp(-time_seconds / decay_seconds)


def _simulate_speech(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate five harmonics of a varying pitch under a syllabic envelope."""
    pitch_hz = rng.uniform(90, 230) * np.exp(0.12 * _sample_random_walk(sample_count, 0.5, rng))
    cycles = np.cumsum(pitch_hz) / ENF_SAMPLING_RATE
    voiced = np.zeros(sample_count, np.float32)
    for order in range(1, 6):
        is_below_nyquist = order * pitch_hz < 0.48 * ENF_SAMPLING_RATE
        voiced += _compute_cosine(order * cycles) * is_below_nyquist * rng.uniform(0.4, 1)

    syllable_level = _sample_random_walk(sample_count, 0.15, rng)
    phrase_level = 0.7 * _sample_random_walk(sample_count, 2, rng)
    envelope = np.maximum(syllable_level + phrase_level + rng.uniform(-0.7, 0.5), 0)
    amplitude = _sample_log_uniform(rng, 1, 20)
    return amplitude * envelope * (voiced + 0.1 * rng.standard_normal(sample_count))


def _compute_amplitude(snr_db: float) -> float:
    """Return the amplitude of a tone whose SNR, relative to noise of unit variance in 1 Hz, is `snr_db`."""
    return float(np.sqrt(4 / ENF_SAMPLING_RATE * 10 ** (snr_db / 10)))


def _compute_cosine(cycles: np.ndarray) -> np.ndarray:
    return np.cos((2 * np.pi * (cycles - np.floor(cycles))).astype(np.float32))


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _sample_random_walk(
    sample_count: int, correlation_seconds: float, rng: np.random.Generator, smoothing_seconds: float = 0
) -> np.ndarray:
    """Sample an AR(1) process of about unit variance, low-pass filtered with the time constant `smoothing_seconds`."""
    innovations = rng.standard_normal(sample_count * CONTROL_RATE // ENF_SAMPLING_RATE + 2)
    decay = np.exp(-1 / (correlation_seconds * CONTROL_RATE))
    innovations[1:] *= np.sqrt(1 - decay**2)
    walk = lfilter([1], [1, -decay], innovations)
    if smoothing_seconds:
        smoothing_decay = np.exp(-1 / (smoothing_seconds * CONTROL_RATE))
        walk = walk[0] + lfilter([1 - smoothing_decay], [1, -smoothing_decay], walk - walk[0])
    positions = np.arange(sample_count) * (CONTROL_RATE / ENF_SAMPLING_RATE)
    return np.interp(positions, np.arange(len(walk)), walk)
