"""Extraction of frequency tracks from a recording of any length."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from allm.baselines.enf.baseband import (
    BASEBAND_RATE,
    ENF_SAMPLING_RATE,
    MAX_OFFSET_HZ,
    demodulate_harmonics,
    gate_interference,
)
from allm.baselines.enf.denoising import denoise_signals
from allm.baselines.enf.tracks import estimate_combined_track, estimate_harmonic_tracks

DEFAULT_FRAME_SECONDS = 16
CHUNK_SECONDS = 600
MARGIN_SECONDS = 20  # on each side of a chunk, for the filters' transients


class FrequencyTracks(NamedTuple):
    """Estimates of the fundamental frequency, one per second.

    Attributes:
        time_seconds: The center of each frame.
        combined_hz: The estimate from all harmonics jointly.
        hz_by_order: The estimate from each harmonic alone.
    """

    time_seconds: np.ndarray
    combined_hz: np.ndarray
    hz_by_order: dict[int, np.ndarray]


def extract_tracks(
    waveform: np.ndarray,
    nominal_hz: int,
    orders: Sequence[int],
    frame_seconds: int = DEFAULT_FRAME_SECONDS,
    denoising_stages: Collection[str] = (),
) -> FrequencyTracks:
    """Extract the frequency tracks in chunks, so that working memory does not grow with the recording's length.

    Args:
        waveform: Samples at `ENF_SAMPLING_RATE`.
        nominal_hz: 50 or 60.
        orders: The harmonics to use.
        frame_seconds: The length of the analysis window.
        denoising_stages: A subset of `DENOISING_STAGES`.
    """
    order_array = np.array(orders)
    max_offsets_hz = MAX_OFFSET_HZ * order_array
    frame_samples = frame_seconds * BASEBAND_RATE
    frame_count = len(waveform) // ENF_SAMPLING_RATE - frame_seconds + 1
    chunk_tracks = []
    # The hop is 1 s, so a frame's index is also its start time in seconds.
    for first_frame in range(0, frame_count, CHUNK_SECONDS):
        start_seconds = max(0, first_frame - MARGIN_SECONDS)
        end_seconds = first_frame + CHUNK_SECONDS + frame_seconds + MARGIN_SECONDS
        signals = demodulate_chunk(waveform, start_seconds, end_seconds, nominal_hz, order_array)
        if denoising_stages:
            signals = denoise_signals(signals, order_array, denoising_stages, max_offsets_hz.max() + 0.5)
        harmonic_tracks = estimate_harmonic_tracks(signals, max_offsets_hz, np.ones(frame_samples), BASEBAND_RATE)[0]
        combined_track = estimate_combined_track(signals[0], order_array, frame_samples)
        tracks = np.vstack([combined_track, harmonic_tracks / order_array[:, None]])
        margin_frames = first_frame - start_seconds
        chunk_frames = min(CHUNK_SECONDS, frame_count - first_frame)
        chunk_tracks.append(tracks[:, margin_frames : margin_frames + chunk_frames])

    combined_hz, *harmonic_hz = nominal_hz + np.hstack(chunk_tracks)
    time_seconds = np.arange(frame_count) + frame_seconds / 2
    return FrequencyTracks(time_seconds, combined_hz, dict(zip(orders, harmonic_hz, strict=True)))


def demodulate_chunk(
    waveform: np.ndarray, start_seconds: int, end_seconds: int, nominal_hz: int, orders: Sequence[int] | np.ndarray
) -> np.ndarray:
    """Return the gated baseband signals of a time range of `waveform`, with shape (1, harmonics, time)."""
    chunk = waveform[None, start_seconds * ENF_SAMPLING_RATE : end_seconds * ENF_SAMPLING_RATE]
    signals, _ = gate_interference(demodulate_harmonics(chunk, nominal_hz, orders))
    return signals
