"""Detection of mains hum in a recording, and of its nominal frequency."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from allm.baselines.enf.baseband import (
    BASEBAND_RATE,
    CANDIDATE_OFFSETS_HZ,
    ENF_SAMPLING_RATE,
    HARMONIC_ORDERS,
    NOMINAL_FREQUENCIES_HZ,
    compute_band_powers,
    compute_peak_evidence,
    compute_phasor,
    compute_quantile,
    demodulate_harmonics,
    gate_interference,
)
from allm.grounding.stft import compute_power

MIN_DURATION_SECONDS = 5
BLOCK_SECONDS = 30
MIN_HUM_FRACTION = 0.4  # of the blocks
NO_HUM_REASON = "no hum: no steady mains hum at 50 or 60 Hz was found, so edits cannot be seen"
TOO_SHORT_REASON = f"too short: following the hum takes at least {MIN_DURATION_SECONDS} s"

# Each test has a bandwidth, and the evidence that all harmonics except the strongest must exceed within it.
NARROW_BANDWIDTH_HZ = 0.1
NARROW_MIN_EVIDENCE = 6.0
WIDE_BANDWIDTH_HZ = 0.5
WIDE_MIN_EVIDENCE = 3.5
WIDE_TEST_MAX_SECONDS = 15  # in a shorter clip, splices may have broadened every peak

# SNRs are relative to the noise in 1 Hz.
MIN_HARMONIC_SNR_DB = -6
ISOLATED_FUNDAMENTAL_SNR_DB = 13  # above it, a peak at 50 or 60 Hz needs no other harmonic
# Nor does harmonic 2 or 4 in this range, where it is so weak that noise would mask the others.
ISOLATED_EVEN_SNR_RANGE_DB = (1, 16)
ISOLATED_EVEN_MAX_OFFSET_HZ = 0.12
DRIFT_SNR_DB = 28  # above it, the grid's frequency drift is measurable
MIN_PEAK_EVIDENCE = 3.0
MAX_COMPETING_PEAKS = 4
MAX_NEIGHBOR_POWER_RATIO = 8  # of another peak near a harmonic, to that harmonic
QUIET_MIN_GAIN = 0.7
SMOOTHING_SAMPLES = 2 * BASEBAND_RATE // 5


class EnfPresence(NamedTuple):
    """The result of `detect_hum`.

    Attributes:
        nominal_hz: The more likely of 50 and 60, even if there is no hum.
        hum_fraction: The fraction of the recording's blocks that contain hum.
        snr_db: The SNR of each of `HARMONIC_ORDERS`, relative to the noise in 1 Hz.
    """

    nominal_hz: int
    hum_fraction: float
    snr_db: np.ndarray

    @property
    def has_hum(self) -> bool:
        """Whether enough of the recording contains hum to track it."""
        return self.hum_fraction >= MIN_HUM_FRACTION

    @property
    def detected_orders(self) -> list[int]:
        """The harmonics that reach `MIN_HARMONIC_SNR_DB`, or the strongest if none does."""
        min_snr_db = min(MIN_HARMONIC_SNR_DB, self.snr_db.max())
        return HARMONIC_ORDERS[self.snr_db >= min_snr_db].tolist()


class _BlockResult(NamedTuple):
    """The result of testing one block. The first axis of each field indexes `NOMINAL_FREQUENCIES_HZ`."""

    has_hum: np.ndarray
    evidence: np.ndarray
    snr_db: np.ndarray  # (nominal frequencies, harmonics)


def detect_hum(waveform: np.ndarray) -> EnfPresence:
    """Test `waveform`, at `ENF_SAMPLING_RATE`, for hum in blocks within which the grid frequency is nearly constant."""
    block_size = min(len(waveform), BLOCK_SECONDS * ENF_SAMPLING_RATE)
    block_count = -(-len(waveform) // block_size)
    block_starts = np.linspace(0, len(waveform) - block_size, block_count).astype(int)
    block_results = [_analyze_block(waveform[start : start + block_size]) for start in block_starts]
    has_hum = np.stack([result.has_hum for result in block_results])
    evidence = np.stack([result.evidence for result in block_results])
    snr_db = np.stack([result.snr_db for result in block_results])

    nominal_index = int((evidence + 100 * has_hum).sum(0).argmax())
    return EnfPresence(
        nominal_hz=NOMINAL_FREQUENCIES_HZ[nominal_index],
        hum_fraction=float(has_hum[:, nominal_index].mean()),
        snr_db=np.median(snr_db[:, nominal_index], 0),
    )


def _analyze_block(waveform: np.ndarray) -> _BlockResult:
    # Expressed as harmonics of 1 Hz, the bands of both nominal frequencies share one FFT.
    centers_hz = np.outer(NOMINAL_FREQUENCIES_HZ, HARMONIC_ORDERS)
    signals = demodulate_harmonics(waveform[None], 1, centers_hz.ravel()).reshape(*centers_hz.shape, -1)
    signals, gain = gate_interference(signals)
    narrow = _detect_harmonic_peaks(signals, gain, NARROW_BANDWIDTH_HZ, NARROW_MIN_EVIDENCE)
    if len(waveform) >= WIDE_TEST_MAX_SECONDS * ENF_SAMPLING_RATE:
        return narrow
    wide = _detect_harmonic_peaks(signals, gain, WIDE_BANDWIDTH_HZ, WIDE_MIN_EVIDENCE)
    return _BlockResult(narrow.has_hum | wide.has_hum, narrow.evidence + wide.evidence, narrow.snr_db)


def _detect_harmonic_peaks(
    signals: np.ndarray, gain: np.ndarray, bandwidth_hz: float, min_evidence: float
) -> _BlockResult:
    band_powers = compute_band_powers(signals, gain, bandwidth_hz)
    # For noise alone, the standard deviation of a band's power is 1 / sqrt(time x bandwidth).
    noise_std = np.sqrt(BASEBAND_RATE / (gain.sum(-1, keepdims=True) * bandwidth_hz))
    evidence = compute_peak_evidence(1 + (band_powers - 1) / (2 * noise_std))

    nominal_indices = np.arange(len(signals))
    offset_indices = evidence.sum(1).argmax(-1)
    offsets_hz = CANDIDATE_OFFSETS_HZ[offset_indices]
    evidence = evidence[nominal_indices, :, offset_indices]
    band_powers = band_powers[nominal_indices, :, offset_indices]
    snr_db = 10 * np.log10(np.maximum((band_powers - 1) * bandwidth_hz, 0.01))

    # A single peak may be a fan or a musical note, so the general rule excludes the strongest.
    has_hum = evidence.sum(-1) - evidence.max(-1) > min_evidence
    has_hum |= snr_db[:, 0] > ISOLATED_FUNDAMENTAL_SNR_DB
    is_weak = np.digitize(snr_db, ISOLATED_EVEN_SNR_RANGE_DB) == 1
    is_isolated_even = is_weak & (evidence > MIN_PEAK_EVIDENCE) & np.isin(HARMONIC_ORDERS, (2, 4))
    has_hum |= is_isolated_even.any(-1) & (np.abs(offsets_hz) < ISOLATED_EVEN_MAX_OFFSET_HZ)
    # A maximum at the edge of the search range is leakage from a peak outside it.
    has_hum &= np.abs(offsets_hz) < CANDIDATE_OFFSETS_HZ[-2]

    time_seconds = np.arange(signals.shape[-1]) / BASEBAND_RATE
    for index in np.flatnonzero(has_hum):
        strongest = np.argsort(-snr_db[index])[:2]
        if evidence[index, strongest[1]] < MIN_PEAK_EVIDENCE or np.ptp(snr_db[index, strongest]) > 15:
            strongest = strongest[:1]
        offset_cycles = np.outer(HARMONIC_ORDERS[strongest] * offsets_hz[index], time_seconds)
        centered_signals = signals[index, strongest] * compute_phasor(-offset_cycles)
        has_hum[index] = not _is_music_or_voice(centered_signals, gain[index, strongest], snr_db[index])
    return _BlockResult(has_hum, evidence.sum(-1), snr_db)


def _is_music_or_voice(signals: np.ndarray, gains: np.ndarray, snr_db: np.ndarray) -> bool:
    """Return whether the one or two strongest harmonics, centered at 0 Hz, behave like music or a voice."""
    harmonics = list(zip(signals, gains, strict=True))
    if all(_has_dominant_neighbors(signal) or _is_modulated(signal, gain) for signal, gain in harmonics):
        return True
    if any(_is_correlated_with_transients(signal, gain) for signal, gain in harmonics):
        return True
    max_odd_snr_db = max(0, snr_db[::2].max())
    has_only_even_harmonics = snr_db.max() > max_odd_snr_db + DRIFT_SNR_DB
    return has_only_even_harmonics and _has_constant_frequency(signals[0], snr_db.max())


def _has_dominant_neighbors(signal: np.ndarray) -> bool:
    """Return whether the peak may be a sideband of a much stronger tone, or one of many peaks of a modulated voice."""
    sample_count = len(signal)
    density = uniform_filter1d(compute_power(np.fft.fft(signal)), 5, mode="wrap")
    peak_density = density[0]
    median_density = np.median(density)

    # The maximum of each 1 Hz band, without the bands next to the peak.
    band_starts = np.arange(BASEBAND_RATE) * sample_count // BASEBAND_RATE
    band_maxima = np.maximum.reduceat(density, band_starts)[2:-2]
    competing_threshold = np.clip(6 * median_density, 0.25 * peak_density, 0.55 * peak_density)
    if np.sum(band_maxima > competing_threshold) > MAX_COMPETING_PEAKS:
        return True

    # A sideband is close to its carrier or has a mirror image beyond it. Hum next to a motor's tone has neither.
    carrier_bin = int(density.argmax())
    is_carrier_dominant = density[carrier_bin] > MAX_NEIGHBOR_POWER_RATIO * peak_density
    is_carrier_close = min(carrier_bin, sample_count - carrier_bin) < 1.5 * sample_count / BASEBAND_RATE
    mirror_density = density.take(2 * carrier_bin + np.arange(-2, 3), mode="wrap").max()
    has_mirror_image = mirror_density > max(peak_density / 2, 4 * median_density)
    return bool(is_carrier_dominant and (is_carrier_close or has_mirror_image))


def _has_constant_frequency(signal: np.ndarray, snr_db: float) -> bool:
    """Return whether the phase is linear up to noise, which is true of an oscillator and never of a grid."""
    whole_seconds = signal[: len(signal) // BASEBAND_RATE * BASEBAND_RATE].reshape(-1, BASEBAND_RATE)
    phase = np.unwrap(np.angle(whole_seconds.sum(-1)))[1:-1]
    time_seconds = np.arange(len(phase))
    residual = phase - np.polyval(np.polyfit(time_seconds, phase, 1), time_seconds)
    return bool(residual.std() < 1.2 * 10 ** (-snr_db / 20) + 0.002)


def _is_correlated_with_transients(signal: np.ndarray, gain: np.ndarray) -> bool:
    """Return whether the tone itself is louder while the gate attenuates. Interference is not in phase with hum."""
    is_noisy = uniform_filter1d(gain, SMOOTHING_SAMPLES) < QUIET_MIN_GAIN
    if min(is_noisy.sum(), (~is_noisy).sum()) < BASEBAND_RATE:
        return False
    local_phase = np.angle(uniform_filter1d(signal, 2 * BASEBAND_RATE))
    aligned = signal / gain * np.exp(-1j * local_phase)
    standard_error = np.median(np.abs(aligned.imag[is_noisy])) * np.sqrt(BASEBAND_RATE / is_noisy.sum())
    noisy_amplitude = np.median(aligned.real[is_noisy])
    quiet_amplitude = np.median(aligned.real[~is_noisy])
    return bool(noisy_amplitude > 1.3 * quiet_amplitude + 3 * standard_error)


def _is_modulated(signal: np.ndarray, gain: np.ndarray) -> bool:
    """Return whether the tone has the amplitude modulation or vibrato of a note. Only quiet samples are used."""
    mean_gain = uniform_filter1d(gain, SMOOTHING_SAMPLES)
    is_quiet = mean_gain >= min(QUIET_MIN_GAIN, np.median(mean_gain))
    smoothed = uniform_filter1d(signal, SMOOTHING_SAMPLES)[is_quiet] / mean_gain[is_quiet]
    amplitude = np.abs(smoothed)

    residual = (signal[is_quiet] - smoothed * gain[is_quiet]) * smoothed.conj() / (amplitude + 1e-20)
    in_phase_residual = compute_quantile(np.abs(residual.real), 0.5)
    quadrature_residual = compute_quantile(np.abs(residual.imag), 0.5)
    low_amplitude = compute_quantile(amplitude, 0.2)
    high_amplitude = compute_quantile(amplitude, 0.8)

    max_amplitude_range = 0.33 * high_amplitude + min(in_phase_residual, quadrature_residual)
    has_amplitude_modulation = high_amplitude - low_amplitude > max_amplitude_range
    has_vibrato = quadrature_residual > 1.5 * in_phase_residual + 0.01 * high_amplitude
    return bool(has_amplitude_modulation or has_vibrato)
