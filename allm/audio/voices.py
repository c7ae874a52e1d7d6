"""Detection of channels that carry different voices, such as the two sides of a call.

Channels are compared by their magnitude spectrograms, which gain, polarity, delay and reverberation barely change.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

FRAMES_PER_SECOND = 20
MIN_FRAMES = 10
SPEECH_BAND_HZ = (200, 4000)
MIN_LEVEL_DBFS = -70.0
MAX_LEVEL_RANGE_DB = 30.0  # a chunk further below the channel's loudest is a pause
MIN_POWER_VARIATION = 0.4  # the coefficient of variation of frame power; hiss and hum have less
MAX_CORRELATION = 0.4  # spectrograms with a higher correlation show the same source
MIN_DOMINANCE_DB = 10.0  # a channel this much louder than another is the source, and the other has its crosstalk
MIN_EVIDENCE_CHUNKS = 2


class _ChunkComparison(NamedTuple):
    """The channels of one chunk of about one second."""

    levels_db: np.ndarray  # (channels,), in the speech band; -inf where the signal is silent or stationary
    is_independent: np.ndarray  # (channels, channels): whether the row's signal is not explained by the column's


def find_voice_channels(chunks: Iterable[np.ndarray], sampling_rate: int) -> set[int]:
    """Return the indices of the active channels if two of them carry different voices, and otherwise an empty set.

    Two channels carry different voices if each, at some time, has a non-stationary signal that the other lacks.

    Args:
        chunks: Consecutive chunks of up to one second, of shape (time, channels).
        sampling_rate: Their sampling rate.
    """
    frame_samples = sampling_rate // FRAMES_PER_SECOND
    comparisons = [
        _compare_channels(chunk, frame_samples)
        for chunk in chunks
        if chunk.shape[1] > 1 and len(chunk) >= MIN_FRAMES * frame_samples and chunk.any()
    ]
    if not comparisons:
        return set()
    levels_db = np.stack([comparison.levels_db for comparison in comparisons])  # (chunks, channels)
    is_independent = np.stack([comparison.is_independent for comparison in comparisons])
    is_active = levels_db > levels_db.max(axis=0) - MAX_LEVEL_RANGE_DB

    evidence_counts = (is_independent & is_active[:, :, None]).sum(axis=0)  # (channels, channels)
    has_own_voice = evidence_counts >= min(MIN_EVIDENCE_CHUNKS, len(comparisons) / 3)
    if not (has_own_voice & has_own_voice.T).any():
        return set()
    return set(np.flatnonzero(is_active.any(axis=0)).tolist())


def _compare_channels(chunk: np.ndarray, frame_samples: int) -> _ChunkComparison:
    num_frames = len(chunk) // frame_samples
    frames = chunk[: num_frames * frame_samples].T.reshape(-1, num_frames, frame_samples)
    spectra = np.fft.rfft(frames * np.hanning(frame_samples).astype(np.float32), norm="forward")
    low_bin, high_bin = (frequency_hz // FRAMES_PER_SECOND for frequency_hz in SPEECH_BAND_HZ)
    magnitudes = np.abs(spectra[:, :, low_bin:high_bin]).astype(np.float64)  # (channels, frames, bins)

    frame_powers = np.square(magnitudes).sum(axis=2) * 16 / 3  # corrects for the window and the one-sided spectrum
    mean_powers = frame_powers.mean(axis=1)
    levels_db = 10 * np.log10(mean_powers + 1e-20)
    is_active = (levels_db > MIN_LEVEL_DBFS) & (frame_powers.std(axis=1) > MIN_POWER_VARIATION * mean_powers)

    # Subtracting the mean of each bin removes the long-term spectrum, which all voices have in common.
    fluctuations = (magnitudes - magnitudes.mean(axis=1, keepdims=True)).reshape(len(magnitudes), -1)
    covariance = np.einsum("ci,di->cd", fluctuations, fluctuations)
    variances = np.diag(covariance)
    is_uncorrelated = covariance < MAX_CORRELATION * np.sqrt(np.outer(variances, variances))
    is_dominant = levels_db[:, None] > levels_db + MIN_DOMINANCE_DB
    return _ChunkComparison(np.where(is_active, levels_db, -np.inf), is_uncorrelated | is_dominant)
