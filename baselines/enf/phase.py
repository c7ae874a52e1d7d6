"""Input features of the phase network: how far the hum after each frame boundary deviates from the hum before it.

A splice shifts the phase of the fundamental by some angle, and that of harmonic k by k times that angle.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from allm.baselines.enf.baseband import (
    BASEBAND_RATE,
    CANDIDATE_OFFSETS_HZ,
    HARMONIC_ORDERS,
    compute_band_powers,
    compute_padded_spectrum,
    compute_peak_evidence,
    compute_phasor,
    demodulate_harmonics,
    gate_interference,
    interpolate_argmax,
)
from allm.grounding.stft import compute_power

FRAME_RATE = 5
PHASE_FRAME_SAMPLES = BASEBAND_RATE // FRAME_RATE
SELECTED_HARMONIC_COUNT = 4
COMPARISON_LENGTHS = (1, 2, 5, 10, 20)  # in frames, on each side of a boundary
# Seven statistics for each comparison length and for the inferred segments, each harmonic's SNR, and seven of context.
FEATURE_CHANNEL_COUNT = 7 * (len(COMPARISON_LENGTHS) + 1) + SELECTED_HARMONIC_COUNT + 7
COARSE_BANDWIDTH_HZ = 0.5  # wide enough for a peak that splices have broadened
FINE_RESOLUTION_HZ = 0.004
FINE_OFFSETS_HZ = FINE_RESOLUTION_HZ * np.arange(-16, 17)
CANDIDATE_JUMP_CYCLES = np.arange(48) / 48
# The limit of a frame's sum of k^2 x SNR. Above it, the grid's own frequency drift would be mistaken for splices.
MAX_PHASE_PRECISION = 80
MIN_SEGMENT_FRAMES = 3


class _HarmonicFrames(NamedTuple):
    """The strongest harmonics of each waveform, corrected for the grid's offset from its nominal frequency."""

    values: np.ndarray  # (batch, harmonics, frames), complex: the hum times `gains`, plus noise of variance `gains`
    gains: np.ndarray  # (batch, harmonics, frames): the mean gain of the gate
    orders: np.ndarray  # (batch, harmonics, 1)
    snr: np.ndarray  # (batch, harmonics, 1), in one frame

    @property
    def weights(self) -> np.ndarray:
        return self.snr / (self.snr + 0.25)

    def remove_offset(self, offsets_hz: np.ndarray) -> _HarmonicFrames:
        """Return a copy in which each waveform's fundamental is shifted down by its entry of `offsets_hz`."""
        time_seconds = np.arange(self.values.shape[-1]) / FRAME_RATE
        correction = compute_phasor(-offsets_hz[:, None, None] * self.orders * time_seconds)
        return self._replace(values=self.values * correction)


class _Segmentation(NamedTuple):
    """The posterior over all partitions of the frames into segments of constant phase."""

    offsets_hz: np.ndarray  # (batch,): the most likely frequency offset, which splices do not bias
    splice_log_odds: np.ndarray  # (batch, frames)
    # (batch, boundaries, frames): given a splice at a frame, the probability of each boundary being...
    start_probabilities: np.ndarray  # the start of the segment before it
    end_probabilities: np.ndarray  # the end of the segment after it


def extract_phase_features(waveforms: np.ndarray, nominal_hz: np.ndarray | int) -> np.ndarray:
    """Compute the phase network's input.

    Args:
        waveforms: Shape (batch, samples), at `ENF_SAMPLING_RATE`.
        nominal_hz: The nominal frequency of all waveforms, or of each.

    Returns:
        Shape (batch, `FEATURE_CHANNEL_COUNT`, frames). Column t describes the boundary at which frame t starts.
    """
    frames = _extract_harmonic_frames(waveforms, nominal_hz)
    segmentation = _infer_segmentation(frames)
    frames = frames.remove_offset(segmentation.offsets_hz)

    sums_before, sums_after = _sum_around_boundaries(frames.values, segmentation)
    gains_before, gains_after = _sum_around_boundaries(frames.gains, segmentation)
    statistics = _compute_change_statistics(
        frames, sums_before, sums_after, np.maximum(gains_before, 1e-3), np.maximum(gains_after, 1e-3)
    )
    channels: list[np.ndarray] = []
    for statistic in statistics:
        channels.extend(statistic)
    channels.extend(_compute_context_channels(frames, segmentation))
    return np.stack(np.broadcast_arrays(*channels), 1, dtype=np.float32)


def _extract_harmonic_frames(waveforms: np.ndarray, nominal_hz: np.ndarray | int) -> _HarmonicFrames:
    signals, gain = gate_interference(demodulate_harmonics(waveforms, nominal_hz))
    band_powers = compute_band_powers(signals, gain, COARSE_BANDWIDTH_HZ)
    offset_penalty = (CANDIDATE_OFFSETS_HZ / 0.25) ** 2
    offset_indices = (compute_peak_evidence(band_powers).sum(1) - offset_penalty).argmax(-1)
    batch_indices = np.arange(len(waveforms))
    snr_1hz = np.maximum(band_powers[batch_indices, :, offset_indices] - 1.3, 0.02) * COARSE_BANDWIDTH_HZ

    harmonic_indices = np.argsort(-snr_1hz)[:, :SELECTED_HARMONIC_COUNT]
    selection = (batch_indices[:, None], harmonic_indices)
    signals = signals[selection]
    gain = gain[selection]
    snr_1hz = snr_1hz[..., None][selection]
    orders = HARMONIC_ORDERS[harmonic_indices][..., None]

    sample_count = signals.shape[-1]
    offsets_hz = CANDIDATE_OFFSETS_HZ[offset_indices][:, None, None]
    signals = signals * compute_phasor(-offsets_hz * orders * np.arange(sample_count) / BASEBAND_RATE)
    signals = _suppress_interfering_tones(signals, snr_1hz)
    return _HarmonicFrames(
        values=split_phase_frames(signals).sum(-1) / PHASE_FRAME_SAMPLES**0.5,
        gains=split_phase_frames(gain).mean(-1),
        orders=orders,
        snr=snr_1hz / FRAME_RATE,
    )


def split_phase_frames(signals: np.ndarray) -> np.ndarray:
    """Reshape (..., time) to (..., frames, `PHASE_FRAME_SAMPLES`), and drop an incomplete last frame."""
    frame_count = signals.shape[-1] // PHASE_FRAME_SAMPLES
    return signals[..., : frame_count * PHASE_FRAME_SAMPLES].reshape(*signals.shape[:-1], -1, PHASE_FRAME_SAMPLES)


def _suppress_interfering_tones(signals: np.ndarray, snr_1hz: np.ndarray) -> np.ndarray:
    """Attenuate peaks next to a harmonic, such as a motor's tone, that exceed the leakage that splices can cause."""
    spectrum, frequencies_hz = compute_padded_spectrum(signals)
    density = uniform_filter1d(compute_power(spectrum), 3, mode="wrap") / signals.shape[-1]
    max_density = 4 + 0.2 * (snr_1hz + 1) / (frequencies_hz**2 + 1e-6)
    attenuation = max_density / np.maximum(density, max_density)
    return fft.ifft(spectrum * attenuation)[..., : signals.shape[-1]]


def _sum_around_boundaries(values: np.ndarray, segmentation: _Segmentation) -> tuple[np.ndarray, np.ndarray]:
    """Sum `values`, of shape (batch, harmonics, frames), before and after the start of each frame.

    Returns:
        Two arrays of shape (comparisons, batch, harmonics, frames). There is one comparison for each of
        `COMPARISON_LENGTHS`, and a last one with the expected sum over the adjacent segment.
    """
    prefix_sums = _compute_prefix_sums(values)
    boundary_sums = prefix_sums[..., :-1]
    frame_count = values.shape[-1]
    frame_indices = np.arange(frame_count)
    start_sums = [prefix_sums[..., np.maximum(frame_indices - length, 0)] for length in COMPARISON_LENGTHS]
    end_sums = [prefix_sums[..., np.minimum(frame_indices + length, frame_count)] for length in COMPARISON_LENGTHS]
    start_sums.append(prefix_sums @ segmentation.start_probabilities.astype(prefix_sums.dtype))
    end_sums.append(prefix_sums @ segmentation.end_probabilities.astype(prefix_sums.dtype))
    sums_before = np.stack([boundary_sums - start_sum for start_sum in start_sums])
    sums_after = np.stack([end_sum - boundary_sums for end_sum in end_sums])
    return sums_before, sums_after


def _compute_change_statistics(
    frames: _HarmonicFrames,
    sums_before: np.ndarray,
    sums_after: np.ndarray,
    gains_before: np.ndarray,
    gains_after: np.ndarray,
) -> list[np.ndarray]:
    """Return seven statistics of shape (comparisons, batch, frames), from the outputs of `_sum_around_boundaries`."""
    weights = frames.weights / (gains_before + gains_after)
    mean_difference = sums_after / gains_after - sums_before / gains_before
    change_energy = weights * gains_before * gains_after * compute_power(mean_difference)
    cross_product = 2 * weights * sums_after * sums_before.conj()
    cross_magnitude = np.abs(cross_product)

    # The log likelihood ratio of each candidate phase jump of the fundamental, against no jump.
    jump_phasors = compute_phasor(CANDIDATE_JUMP_CYCLES[:, None] * frames.orders.swapaxes(1, 2))
    jump_basis = np.concatenate([jump_phasors.real - 1, jump_phasors.imag], -1)
    jump_llrs = jump_basis @ np.concatenate([cross_product.real, cross_product.imag], -2)
    marginal_jump_llr = _compute_logsumexp(jump_llrs, 2) - np.float32(np.log(len(CANDIDATE_JUMP_CYCLES)))

    orders = frames.orders.astype(np.float32)
    small_jump_z_score = (orders * cross_product.imag).sum(2) / np.sqrt((orders**2 * cross_magnitude).sum(2) + 1)
    return [
        np.log1p(change_energy.sum(2)) - 1,
        np.log1p(change_energy[:, :, 0]),
        np.log1p(change_energy[:, :, 1]),
        np.log1p((cross_magnitude - cross_product.real).sum(2).clip(0)),
        np.arcsinh(marginal_jump_llr) / 2,
        np.arcsinh(small_jump_z_score),
        np.log1p(cross_magnitude.sum(2)) / 3,
    ]


def _compute_context_channels(frames: _HarmonicFrames, segmentation: _Segmentation) -> list[np.ndarray]:
    """Return the channels that do not depend on a comparison length. Each broadcasts to (batch, frames)."""
    normalized_weights = frames.weights / frames.weights.sum(1, keepdims=True)
    mean_gain = (normalized_weights * frames.gains).sum(1)
    weighted_power = (frames.weights * compute_power(frames.values)).sum(1)
    phase_precision = (frames.snr * frames.orders**2).sum(1)
    odd_harmonic_weight = (normalized_weights * (frames.orders % 2)).sum(1)
    frame_count = frames.values.shape[-1]
    frame_indices = np.arange(frame_count)
    edge_distance_seconds = np.minimum(frame_indices, frame_count - frame_indices) / FRAME_RATE
    log_snr_by_harmonic = np.log(frames.snr.swapaxes(0, 1) + 0.05) / 3
    return [
        np.arcsinh(segmentation.splice_log_odds / 2),
        mean_gain,
        np.log(frames.gains[:, 0] + 1e-3) / 2,
        np.log1p(weighted_power) / 3,
        np.log1p(phase_precision) / 4,
        odd_harmonic_weight,
        np.minimum(edge_distance_seconds, 2)[None] - 1,
        *log_snr_by_harmonic,
    ]


def _infer_segmentation(frames: _HarmonicFrames) -> _Segmentation:
    """Marginalize, by the forward-backward algorithm, over all partitions into segments that share one frequency."""
    batch_size, _, frame_count = frames.values.shape
    segment_scores = _score_segments(frames)
    forward, backward = np.zeros((2, frame_count + 1, *segment_scores.shape[2:]), np.float32)
    for end in range(1, frame_count + 1):
        start = frame_count - end
        forward[end] = _compute_logsumexp(forward[:end] + segment_scores[:end, end], 0)
        backward[start] = _compute_logsumexp(backward[start + 1 :] + segment_scores[start, start + 1 :], 0)
    offset_log_likelihoods = forward[-1]  # (batch, offsets)

    log_posterior = _compute_logsumexp(forward + backward, 2) - _compute_logsumexp(offset_log_likelihoods, 1)
    splice_log_probabilities = log_posterior[:-1].T.clip(-30, -1e-3)
    splice_log_probabilities[:, 0] = -30

    # The distributions of segment limits are conditional on the most likely offset.
    batch_indices = np.arange(batch_size)
    offset_indices = offset_log_likelihoods.argmax(-1)
    segment_scores = segment_scores[:, :, batch_indices, offset_indices]
    forward = forward[:, batch_indices, offset_indices]
    backward = backward[:, batch_indices, offset_indices]
    boundaries = np.arange(frame_count + 1)
    is_at_or_before = (boundaries[:, None] <= boundaries)[..., None]
    start_logits = np.where(is_at_or_before, forward[:, None] + segment_scores, -1e9)
    end_logits = np.where(~is_at_or_before, backward[:, None] + segment_scores.swapaxes(0, 1), -1e9)
    return _Segmentation(
        offsets_hz=FINE_OFFSETS_HZ[0] + FINE_RESOLUTION_HZ * interpolate_argmax(offset_log_likelihoods),
        splice_log_odds=splice_log_probabilities - np.log(-np.expm1(splice_log_probabilities)),
        start_probabilities=_normalize_boundary_logits(start_logits),
        end_probabilities=_normalize_boundary_logits(end_logits),
    )


def _score_segments(frames: _HarmonicFrames) -> np.ndarray:
    """Return the penalized log likelihood of constant phase in each segment: (start, end, batch, offsets)."""
    frame_count = frames.values.shape[-1]
    phase_precision = (frames.snr * frames.orders**2).sum(1, keepdims=True)
    tempering = np.minimum(1, MAX_PHASE_PRECISION / phase_precision).astype(np.float32)
    weights = frames.weights * tempering

    offset_cycles = -HARMONIC_ORDERS[:, None, None] * FINE_OFFSETS_HZ[:, None] * np.arange(frame_count) / FRAME_RATE
    corrections = compute_phasor(offset_cycles)[frames.orders[..., 0] - 1]
    prefix_sums = _compute_prefix_sums((frames.values * np.sqrt(weights))[:, :, None] * corrections)
    # (batch, offsets, boundaries, 2 x harmonics)
    points = np.concatenate([prefix_sums.real, prefix_sums.imag], 1).transpose(0, 2, 3, 1)
    # A segment's energy is the squared distance between two prefix sums: |a|^2 + |b|^2 - 2 a.b, as one matrix product.
    squared_norms = (points**2).sum(-1, keepdims=True)
    ones = np.ones_like(squared_norms)
    left_factor = np.concatenate([points, squared_norms, ones], -1)
    right_factor = np.concatenate([-2 * points, ones, squared_norms], -1).swapaxes(2, 3)
    scores = np.ascontiguousarray((left_factor @ right_factor).transpose(2, 3, 0, 1))

    harmonic_weights = frames.weights * frames.snr
    mean_gains = (harmonic_weights * frames.gains).sum(1) / harmonic_weights.sum(1)
    gain_prefix_sums = _compute_prefix_sums(mean_gains).T
    effective_lengths = np.maximum(gain_prefix_sums[None] - gain_prefix_sums[:, None], 0)
    # The penalty is the likelihood that a segment gains by fitting noise, plus the prior against a splice.
    total_snr = (frames.snr * tempering).sum((1, 2))
    penalties = weights.sum((1, 2)) + 0.5 * np.log1p(effective_lengths * total_snr) + 2.5
    boundaries = np.arange(frame_count + 1)
    penalties[boundaries - boundaries[:, None] < MIN_SEGMENT_FRAMES] = 1e4
    scores *= 1 / (effective_lengths[..., None] + 0.05)
    scores -= penalties[..., None]
    return scores


def _normalize_boundary_logits(logits: np.ndarray) -> np.ndarray:
    """Apply softmax over the first axis, and map (boundaries, frames + 1, batch) to (batch, boundaries, frames)."""
    weights = np.exp(np.maximum(logits - logits.max(0), -50))[:, :-1].transpose(2, 0, 1)
    return weights / weights.sum(1, keepdims=True)


def _compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(values, axis=-1, include_initial=True)


def _compute_logsumexp(values: np.ndarray, axis: int) -> np.ndarray:
    """Compute logsumexp at a fraction of the cost of scipy's."""
    maximum = values.max(axis, keepdims=True)
    return np.log(np.exp(np.maximum(values - maximum, -50)).sum(axis)) + maximum.squeeze(axis)
