"""Selection of the windows that contain speech, so that music, tones and noise get no verdict."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from allm.audio.silero import FRAME_SAMPLES, iter_speech_probabilities
from allm.audio.source import Audio
from allm.audio.vad import get_skip_reason
from allm.audio.windowing import Window, Windowing

SPEECH_DETECTION_VARIABLE = "ALLM_SPEECH_DETECTION"
NO_SPEECH_REASON = "no speech: the audio has only other sounds, such as music, tones or noise"
MIN_SPEECH_PROBABILITY = 0.3
MIN_SPEECH_FRAMES = 10  # of 32 ms, in one window
MIN_SPEECH_FRAME_FRACTION = 0.25  # replaces MIN_SPEECH_FRAMES in a short window
CLEAR_SPEECH_FACTOR = 2  # a window with this multiple of the minimum has clear speech
MIN_SPEECH_WINDOW_FRACTION = 0.25  # of a recording without clear speech
RECTIFIED_GAIN = 0.5
DEFAULT_WINDOWING = Windowing(4.0)


def iter_speech_windows(windows: Iterable[Window]) -> Iterator[Window]:
    """Yield the windows of one recording that contain speech, or all if `ALLM_SPEECH_DETECTION` is 0.

    An occasional window of music passes for speech. Windows are therefore withheld until one has clear speech, and
    without such a window they are yielded only if they are `MIN_SPEECH_WINDOW_FRACTION` of the recording.
    """
    if os.environ.get(SPEECH_DETECTION_VARIABLE) == "0":
        yield from windows
        return
    pending_windows = []
    window_count = 0
    has_clear_speech = False
    for window in windows:
        window_count += 1
        speech_ratio = _measure_speech_ratio(window.waveform, 1 if has_clear_speech else CLEAR_SPEECH_FACTOR)
        if speech_ratio >= 1:
            pending_windows.append(window)
        has_clear_speech = has_clear_speech or speech_ratio >= CLEAR_SPEECH_FACTOR
        if has_clear_speech:
            yield from pending_windows
            pending_windows.clear()
    if len(pending_windows) >= MIN_SPEECH_WINDOW_FRACTION * window_count:
        yield from pending_windows


def contains_speech(audio: Audio) -> bool:
    """Return whether `iter_speech_windows` accepts any window of `audio`. Decoding stops at the first."""
    active_windows = (window for window in DEFAULT_WINDOWING(audio) if not get_skip_reason(window.waveform))
    return next(iter_speech_windows(active_windows), None) is not None


def _measure_speech_ratio(waveform: np.ndarray, max_ratio: int) -> float:
    """Return the number of speech frames over the minimum for this length. Inference stops at `max_ratio`."""
    min_frame_count = min(MIN_SPEECH_FRAMES, round(MIN_SPEECH_FRAME_FRACTION * len(waveform) / FRAME_SAMPLES))
    # Rectification restores the fundamental that a telephone channel removes, without which the model misses speech.
    rectified_waveform = waveform + RECTIFIED_GAIN * np.abs(waveform)
    centered_waveform = rectified_waveform - rectified_waveform.mean()
    probabilities = iter_speech_probabilities(centered_waveform / np.abs(centered_waveform).max())
    speech_frames = (probability for probability in probabilities if probability > MIN_SPEECH_PROBABILITY)
    return len(list(islice(speech_frames, max_ratio * min_frame_count))) / min_frame_count
