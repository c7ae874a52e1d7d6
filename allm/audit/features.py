"""Shortcut features: properties of a clip that are independent of its speech content."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from allm.audio import Audio
from allm.audio.constants import SAMPLING_RATE, VAD_FRAME_SAMPLES
from allm.audio.decoding import open_container
from allm.audio.effects import TRIM_THRESHOLD_DB
from allm.audio.fingerprint import EMPTY_FINGERPRINT, HEAD_SAMPLES, compute_fingerprint, read_head
from allm.audio.source import open_source
from allm.audio.waveform import estimate_bandwidth_hz, split_frames
from allm.data.rows import iter_trials
from allm.errors import AudioError
from allm.utils.distributed import thread_map
from allm.utils.logging import track_progress


class ShortcutFeature(NamedTuple):
    """The display name, the `str.format` template for a value, and the type of a shortcut feature."""

    name: str
    value_format: str
    is_numeric: bool = True


SHORTCUT_FEATURES = {
    "duration": ShortcutFeature("duration", "{:.2f} s"),
    "leading_silence": ShortcutFeature("leading silence", "{:.2f} s"),
    "trailing_silence": ShortcutFeature("trailing silence", "{:.2f} s"),
    "level": ShortcutFeature("level", "{:.1f} dBFS"),
    "bandwidth": ShortcutFeature("bandwidth", "{:,.0f} Hz"),
    "sample_rate": ShortcutFeature("sample rate", "{:,} Hz", is_numeric=False),
    "format": ShortcutFeature("file format", "{}", is_numeric=False),
}


class ClipFeatures(NamedTuple):
    """The shortcut features and the fingerprint of one clip.

    Attributes:
        values: Feature values, in the order of `SHORTCUT_FEATURES`. Empty if `error` is set.
        fingerprint: The audio fingerprint, or `EMPTY_FINGERPRINT`.
        error: The reason why the clip could not be analyzed.
    """

    values: tuple[Any, ...] = ()
    fingerprint: bytes = EMPTY_FINGERPRINT
    error: str | None = None


def extract_dataset_features(rows: Dataset, description: str) -> list[ClipFeatures]:
    """Extract the features of every row in a thread pool, with a progress bar labeled `description`."""
    audios = (trial.audio for trial in iter_trials(rows))
    return list(track_progress(thread_map(extract_clip_features, audios), description, len(rows)))


def extract_clip_features(audio: Audio, decoded_chunks: list[np.ndarray] | None = None) -> ClipFeatures:
    """Extract the shortcut features of `audio` in one streaming pass that stores one value per 20 ms frame.

    Args:
        audio: The clip.
        decoded_chunks: All samples of `audio` at 16 kHz, if they are already decoded. The fingerprint is then omitted.
    """
    try:
        chunks = [np.concatenate(decoded_chunks)] if decoded_chunks else audio.iter_chunks(SAMPLING_RATE)
        chunk_powers, head_chunks, num_samples = _scan_chunks(chunks)
    except AudioError as error:
        return ClipFeatures(error=str(error))
    if num_samples < VAD_FRAME_SAMPLES:
        return ClipFeatures(error="too short: under 20 ms of audio")

    frame_powers = np.concatenate(chunk_powers)
    head = read_head(head_chunks)
    active_frames = np.flatnonzero(frame_powers >= frame_powers.max() / 10 ** (TRIM_THRESHOLD_DB / 10))
    num_leading_frames = int(active_frames[0])
    num_trailing_frames = int(len(frame_powers) - 1 - active_frames[-1])
    level_dbfs = 10 * float(np.log10(frame_powers.mean() + 1e-12))
    file_sampling_rate, file_format = _probe_encoding(audio)
    values = (
        num_samples / SAMPLING_RATE,
        num_leading_frames * VAD_FRAME_SAMPLES / SAMPLING_RATE,
        num_trailing_frames * VAD_FRAME_SAMPLES / SAMPLING_RATE,
        level_dbfs,
        estimate_bandwidth_hz(head),
        file_sampling_rate,
        file_format,
    )
    return ClipFeatures(values, EMPTY_FINGERPRINT if decoded_chunks else compute_fingerprint(head))


def _scan_chunks(chunks: Iterable[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray], int]:
    """Return the frame powers of each chunk, the chunks that cover `HEAD_SAMPLES`, and the total sample count."""
    chunk_powers, head_chunks, num_samples = [], [], 0
    remainder = np.zeros(0, np.float32)
    for chunk in chunks:
        if num_samples < HEAD_SAMPLES:
            head_chunks.append(chunk)
        num_samples += len(chunk)
        samples = np.concatenate([remainder, chunk])
        frame_powers = split_frames(samples).var(axis=1)
        chunk_powers.append(frame_powers)
        remainder = samples[len(frame_powers) * VAD_FRAME_SAMPLES :]
    return chunk_powers, head_chunks, num_samples


def _probe_encoding(audio: Audio) -> tuple[int, str]:
    """Return the sampling rate and the `container/codec` name from the file header, ignoring the file extension."""
    if isinstance(audio.source, tuple):
        _, sampling_rate = audio.source
        return round(sampling_rate), "samples"
    with open_source(audio.source) as file, open_container(file) as container:
        stream: Any = container.streams.best("audio")
        container_name = container.format.name.split(",")[0]
        codec_name = stream.codec_context.codec.canonical_name
        file_format = container_name if container_name == codec_name else f"{container_name}/{codec_name}"
        return stream.codec_context.sample_rate, file_format
