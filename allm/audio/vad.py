"""Energy-based voice activity detection: pause removal, and the check that a window contains enough active audio."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from allm.audio.constants import MIN_DURATION_SECONDS, SAMPLING_RATE, VAD_FRAME_SAMPLES
from allm.audio.waveform import split_frames

MIN_ACTIVE_SECONDS = 0.25
SILENCE_DBFS = -70.0
DIGITAL_SILENCE_DBFS = -90.0  # padding and noise gates, below the noise floor of any microphone
# Audio below MAX_NOISE_DBFS whose level varies by at most MAX_NOISE_RANGE_DB is stationary room or line noise.
MAX_NOISE_DBFS = -50.0
MAX_NOISE_RANGE_DB = 6.0
# Minimum pause lengths. They are odd so that each filter window has a center frame. Silence has the lower limit
# because models treat digital silence as evidence of synthesis.
SILENCE_PAUSE_FRAMES = 25
NOISE_PAUSE_FRAMES = 75
SILENCE_REASON = (
    f"silence: less than {MIN_ACTIVE_SECONDS} s of sound above {SILENCE_DBFS:g} dBFS and above the steady noise"
)


class ActiveChunk(NamedTuple):
    """Consecutive samples that lie outside any pause."""

    samples: np.ndarray
    end_sample: int  # exclusive, counted from the start of the audio
    num_skipped_samples: int  # total length of all earlier pauses, so it is equal for contiguous chunks


def get_skip_reason(waveform: np.ndarray) -> str | None:
    """Return the reason why `waveform` cannot be scored (too short, or silent), or None if it can be."""
    if len(waveform) < MIN_DURATION_SECONDS * SAMPLING_RATE:
        duration_seconds = len(waveform) * 100 // SAMPLING_RATE / 100  # rounded down, to stay below the limit
        return f"too short: {duration_seconds:g} s of audio, and at least {MIN_DURATION_SECONDS} s is needed"
    level_db, highpass_db = _compute_frame_levels_db(waveform)
    is_above_noise_floor = highpass_db > highpass_db.min() + MAX_NOISE_RANGE_DB
    is_active = (level_db > MAX_NOISE_DBFS) | ((level_db > SILENCE_DBFS) & is_above_noise_floor)
    num_active_samples = np.count_nonzero(is_active) * VAD_FRAME_SAMPLES
    return SILENCE_REASON if num_active_samples < MIN_ACTIVE_SECONDS * SAMPLING_RATE else None


def iter_active_chunks(chunks: Iterable[np.ndarray]) -> Iterator[ActiveChunk]:
    """Yield the samples of `chunks` without the pauses, in constant memory.

    A frame is classified once `NOISE_PAUSE_FRAMES` frames of context are buffered on each side of it.
    """
    context_samples = NOISE_PAUSE_FRAMES * VAD_FRAME_SAMPLES
    buffer = np.zeros(0, np.float32)
    buffer_offset = 0  # samples that precede the buffer
    output_start = 0  # the buffer's samples before this index are only context
    num_yielded_samples = 0
    for chunk in chain(chunks, [None]):
        if chunk is None:
            output_end = len(buffer)
        else:
            buffer = np.concatenate([buffer, chunk])
            if len(buffer) < 8 * context_samples:
                continue
            output_end = len(buffer) // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES - context_samples

        is_pause = _detect_pauses(buffer, is_first_buffer=buffer_offset == 0, is_last_buffer=chunk is None)
        boundaries = np.flatnonzero(np.diff(np.r_[True, is_pause, True])) * VAD_FRAME_SAMPLES
        active_ranges = boundaries.clip(output_start, output_end).reshape(-1, 2)
        for start, end in active_ranges.tolist():
            if start < end:
                num_skipped_samples = buffer_offset + start - num_yielded_samples
                yield ActiveChunk(buffer[start:end], buffer_offset + end, num_skipped_samples)
                num_yielded_samples += end - start

        num_discarded_samples = output_end - context_samples
        buffer = buffer[num_discarded_samples:]
        buffer_offset += num_discarded_samples
        output_start = context_samples


def _detect_pauses(waveform: np.ndarray, is_first_buffer: bool, is_last_buffer: bool) -> np.ndarray:
    """Return a mask of the frames inside a pause, with one extra entry for the samples after the last full frame."""
    if len(waveform) < VAD_FRAME_SAMPLES:
        return np.zeros(1, bool)
    level_db, highpass_db = _compute_frame_levels_db(waveform)

    # Erosion finds the centers of pauses. Dilation extends each center by half a pause in both directions.
    range_db = maximum_filter1d(highpass_db, NOISE_PAUSE_FRAMES) - minimum_filter1d(highpass_db, NOISE_PAUSE_FRAMES)
    is_low_level = minimum_filter1d(level_db <= MAX_NOISE_DBFS, NOISE_PAUSE_FRAMES, mode="constant")
    is_noise_center = is_low_level & (range_db <= MAX_NOISE_RANGE_DB)
    is_silence_center = minimum_filter1d(level_db <= SILENCE_DBFS, SILENCE_PAUSE_FRAMES, mode="constant")
    is_pause = maximum_filter1d(is_noise_center, NOISE_PAUSE_FRAMES)
    is_pause |= maximum_filter1d(is_silence_center, SILENCE_PAUSE_FRAMES)

    # Leading and trailing digital silence is a pause at any length.
    is_digital_silence = level_db <= DIGITAL_SILENCE_DBFS
    if is_first_buffer:
        is_pause |= np.logical_and.accumulate(is_digital_silence)
    if is_last_buffer:
        is_pause |= np.logical_and.accumulate(is_digital_silence[::-1])[::-1]
    return np.r_[is_pause, is_pause[-1]]


def _compute_frame_levels_db(waveform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the level of each frame and the level of its first difference, in dBFS.

    The first difference is a high-pass filter. Its level is stationary in room noise, unlike the low frequencies.
    """
    frames = split_frames(waveform)
    level_db = 10 * np.log10(frames.var(axis=1) + 1e-20)
    highpass_db = 10 * np.log10(np.diff(frames).var(axis=1) + 1e-20)
    return level_db, highpass_db
