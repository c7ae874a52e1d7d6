"""Removal of a significant DC offset. Audio without one keeps its exact samples."""

from collections.abc import Iterable, Iterator

import numpy as np

# An offset up to the first value is kept, and one from the second on is removed. The transition between them is
# gradual, since a threshold would add steps to a recording whose offset is close to it.
OFFSET_RANGE = (0.005, 0.01)
MIN_ESTIMATION_SECONDS = 0.25  # the mean of a shorter chunk depends on the phase of the signal
MIN_STANDARD_ERRORS = 5
MIN_SILENCE_SAMPLES = 32


def remove_dc_offset(chunks: Iterable[np.ndarray], sampling_rate: int) -> Iterator[np.ndarray]:
    """Subtract from each mono chunk of up to one second its own offset, or its predecessor's if it is too short.

    Digital silence at either end of a chunk, as in a gap, has no offset and stays zero.
    """
    previous_offset = 0.0
    for chunk in chunks:
        signal_range = _find_signal_range(chunk)
        signal = chunk[signal_range]
        if len(signal) >= MIN_ESTIMATION_SECONDS * sampling_rate:
            offset = previous_offset = _estimate_significant_offset(signal)
        else:
            offset, previous_offset = previous_offset, 0.0
        if offset:
            chunk = chunk.copy()
            chunk[signal_range] -= offset
        yield chunk


def _find_signal_range(chunk: np.ndarray) -> slice:
    """Return the range of `chunk` without its leading and trailing digital silence."""
    start = 0 if chunk[:MIN_SILENCE_SAMPLES].any() else int(np.argmax(chunk != 0))
    end = len(chunk) if chunk[-MIN_SILENCE_SAMPLES:].any() else len(chunk) - int(np.argmax(chunk[::-1] != 0))
    return slice(start, end)


def _estimate_significant_offset(signal: np.ndarray) -> float:
    """Return the part of the mean of `signal` to remove. A mean that changes sign is rumble, and gives 0."""
    quarter_means = signal[: len(signal) // 4 * 4].reshape(4, -1).mean(axis=1)
    if abs(quarter_means.mean()) <= OFFSET_RANGE[0] or quarter_means.min() * quarter_means.max() <= 0:
        return 0.0
    mean = np.average(signal, weights=np.hanning(len(signal)))  # the window suppresses leakage from the pitch
    if abs(mean) < MIN_STANDARD_ERRORS * signal.std() / np.sqrt(len(signal)):  # as loud noise has by chance
        return 0.0
    return float(mean * np.interp(abs(mean), OFFSET_RANGE, (0, 1)))
