"""Data that the page draws: the waveform, the spectrum, and the time ranges to listen to."""

import math
from typing import Any

import numpy as np

from allm.audio import Audio
from allm.audio.vad import get_skip_reason
from allm.audio.windowing import Windowing
from allm.errors import AudioError
from allm.grounding.tones import find_comb
from allm.results import Result, Segment
from allm.scoring.postprocessing import get_decisive_segment

ENVELOPE_SAMPLING_RATE = 8000
ENVELOPE_FRAME_SAMPLES = 80  # 10 ms
MAX_ENVELOPE_POINTS = 40_000  # about 0.1 s per point in a one-hour recording
MAX_ENVELOPE_VALUE = 99
MAX_COMB_SECONDS = 10.0  # truncates the segment of a detector that scores a whole file at once
MAX_SPECTRUM_POINTS = 1000
ZOOM_PEAK_COUNT = 12
MAX_PAUSE_SECONDS = 1.0  # a longer pause ends a fake range


def compute_waveform_envelope(audio: Audio) -> dict[str, Any]:
    """Compute the duration and peak envelope of `audio`. Browsers cannot decode every format, nor very long files.

    Returns:
        `seconds`, and `peaks`: evenly spaced integers from 0 to `MAX_ENVELOPE_VALUE`. If `audio` cannot be decoded,
        `seconds` is None and `peaks` is empty; each model's result reports the error.
    """
    frame_peaks = []
    pending_samples = np.zeros(0, np.float32)
    sample_count = 0
    try:
        for chunk in audio.iter_chunks(ENVELOPE_SAMPLING_RATE):
            sample_count += len(chunk)
            pending_samples = np.concatenate([pending_samples, np.abs(chunk)])
            framed_length = len(pending_samples) // ENVELOPE_FRAME_SAMPLES * ENVELOPE_FRAME_SAMPLES
            frames = pending_samples[:framed_length].reshape(-1, ENVELOPE_FRAME_SAMPLES)
            frame_peaks.append(frames.max(axis=1))
            pending_samples = pending_samples[framed_length:]
    except AudioError:
        return {"seconds": None, "peaks": []}
    envelope = _downsample_peaks(np.concatenate(frame_peaks), MAX_ENVELOPE_POINTS)
    scaled_envelope = MAX_ENVELOPE_VALUE * envelope / (envelope.max(initial=0) or 1)
    return {"seconds": sample_count / ENVELOPE_SAMPLING_RATE, "peaks": scaled_envelope.round().astype(int).tolist()}


def find_fake_ranges(result: Result) -> list[Segment]:
    """Merge consecutive segments with `p_fake` above 0.5 into ranges, each with the highest `p_fake` in it.

    Unlike `result.suspect()`, a range never spans a long pause, so at least two thirds of it is scored audio.

    Returns:
        The ranges that overlap `result.suspect()` and then the others, each by descending `p_fake`. The list is empty
        if `result.suspect()` is None.
    """
    top_segment = result.suspect()
    if not top_segment:
        return []
    ranges: list[Segment] = []
    is_range_open = False
    for segment in result.segments:
        is_fake = segment.p_fake > 0.5
        max_pause_seconds = min(MAX_PAUSE_SECONDS, (segment.end - segment.start) / 2)
        if is_fake and is_range_open and segment.start - ranges[-1].end <= max_pause_seconds:
            ranges[-1] = Segment(ranges[-1].start, segment.end, max(ranges[-1].p_fake, segment.p_fake))
        elif is_fake:
            ranges.append(segment)
        is_range_open = is_fake

    def get_priority(fake_range: Segment) -> tuple[bool, float]:
        return fake_range.start <= top_segment.end and top_segment.start <= fake_range.end, fake_range.p_fake

    return sorted(ranges, key=get_priority, reverse=True)


def compute_comb_plot(audio: Audio, result: Result) -> dict[str, Any] | None:
    """Compute the plot of the spectral comb in the window that determines `result`.

    Returns:
        The comb's time range, spacing, strength and `[frequency_hz, level]` peaks, the full spectrum, and the spectrum
        around the `ZOOM_PEAK_COUNT` consecutive peaks with the highest total level. None if no comb is detected.
    """
    start, end = _get_decisive_time_range(result)
    end = min(end, start + MAX_COMB_SECONDS)
    waveform = Windowing(MAX_COMB_SECONDS).read_window(audio, start, end)
    if get_skip_reason(waveform):  # For example, the time range of the evidence is a single instant.
        return None
    comb = find_comb(waveform)
    if not comb.found:
        return None

    frequencies_hz = comb.frequencies_hz
    peak_frequencies_hz = np.arange(comb.spacing_hz, frequencies_hz[-1], comb.spacing_hz)
    peak_levels = np.interp(peak_frequencies_hz, frequencies_hz, comb.levels)

    zoom_peak_count = min(ZOOM_PEAK_COUNT, len(peak_frequencies_hz))
    level_sums = np.convolve(peak_levels, np.ones(zoom_peak_count), "valid")
    first_peak_index = int(level_sums.argmax())
    zoom_low_hz = peak_frequencies_hz[first_peak_index] - comb.spacing_hz / 2
    zoom_high_hz = peak_frequencies_hz[first_peak_index + zoom_peak_count - 1] + comb.spacing_hz / 2
    zoom_mask = (frequencies_hz >= zoom_low_hz) & (frequencies_hz <= zoom_high_hz)
    return {
        "start": start,
        "end": end,
        "spacing_hz": float(comb.spacing_hz),
        "strength": float(comb.strength),
        "peaks": np.column_stack([peak_frequencies_hz, peak_levels]).round(2).tolist(),
        "full_spectrum": _serialize_spectrum(frequencies_hz, comb.levels),
        "zoomed_spectrum": _serialize_spectrum(frequencies_hz[zoom_mask], comb.levels[zoom_mask]),
    }


def _get_decisive_time_range(result: Result) -> tuple[float, float]:
    """Return the start and end in seconds of the first evidence item, or else of the decisive segment."""
    evidence = result.details.get("evidence")
    if evidence:
        return evidence[0]["start"], evidence[0]["end"]
    segment = get_decisive_segment(result)
    return segment.start, segment.end


def _serialize_spectrum(frequencies_hz: np.ndarray, levels: np.ndarray) -> dict[str, Any]:
    plotted_levels = _downsample_peaks(levels, MAX_SPECTRUM_POINTS).astype(float).round(2)
    return {"low_hz": float(frequencies_hz[0]), "high_hz": float(frequencies_hz[-1]), "levels": plotted_levels.tolist()}


def _downsample_peaks(values: np.ndarray, max_length: int) -> np.ndarray:
    """Max-pool `values` to at most `max_length` points, so that no peak is lost."""
    if len(values) <= max_length:
        return values
    stride = math.ceil(len(values) / max_length)
    return np.maximum.reduceat(values, np.arange(0, len(values), stride))
