"""Segmentation of a recording into fixed-length windows of active audio."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from allm.audio.constants import SAMPLING_RATE
from allm.audio.source import Audio
from allm.audio.vad import get_skip_reason, iter_active_chunks
from allm.audio.waveform import limit_peak


class Window(NamedTuple):
    """One model input and its position in the recording."""

    start: float  # seconds from the start of the recording
    end: float
    waveform: np.ndarray  # (num_samples,) float32 at SAMPLING_RATE, within [-1, 1]


@dataclass(frozen=True)
class Windowing:
    """The segmentation that a model uses in both training and inference.

    Attributes:
        seconds: The window length.
        max_seconds: If set, only this much of the start of each input is processed. Detection does not apply it.
    """

    seconds: float
    max_seconds: float | None = None

    def __call__(self, audio: Audio) -> Iterator[Window]:
        """Yield consecutive windows over the active audio between pauses, in constant memory.

        The last window before a pause or the end overlaps the previous one, so that it has full length.
        """
        audio = truncate_audio(audio, self.max_seconds)
        window_samples = round(self.seconds * SAMPLING_RATE)
        active_chunks = iter_active_chunks(audio.iter_chunks(SAMPLING_RATE))
        for _, contiguous_chunks in groupby(active_chunks, lambda chunk: chunk.num_skipped_samples):
            waveform = np.zeros(0, np.float32)
            buffer = np.zeros(0, np.float32)
            for chunk in contiguous_chunks:
                buffer = np.concatenate([buffer, chunk.samples])
                while len(buffer) >= window_samples:
                    waveform = buffer[:window_samples]
                    buffer = buffer[window_samples:]
                    yield _create_window(audio, waveform, chunk.end_sample - len(buffer))
            if len(buffer):
                last_waveform = np.concatenate([waveform, buffer])[-window_samples:]
                yield _create_window(audio, last_waveform, chunk.end_sample)

    def read_window(self, audio: Audio, start: float, end: float) -> np.ndarray:
        """Return the waveform of the window from `start` to `end` seconds, without decoding the audio before it."""
        waveform = audio.slice_time(start, end).read(SAMPLING_RATE)
        return limit_peak(waveform[: round(self.seconds * SAMPLING_RATE)])


def truncate_audio(audio: Audio, max_seconds: float | None) -> Audio:
    """Return the first `max_seconds` of `audio`, or all of it if `max_seconds` is None."""
    return audio if max_seconds is None else audio.slice_time(audio.start, audio.start + max_seconds)


def read_first_window(audio: Audio, windowing: Windowing) -> np.ndarray | None:
    """Return the first window that is neither silent nor too short."""
    return next((window.waveform for window in windowing(audio) if not get_skip_reason(window.waveform)), None)


def _create_window(audio: Audio, waveform: np.ndarray, end_sample: int) -> Window:
    start = audio.start + (end_sample - len(waveform)) / SAMPLING_RATE
    end = audio.start + end_sample / SAMPLING_RATE
    return Window(start, end, limit_peak(waveform))
