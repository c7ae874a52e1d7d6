"""`Audio`: a recording, or a time range of one, that can be decoded repeatedly at any sampling rate."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from allm.audio.chunking import rechunk_to_seconds, resample_chunks, trim_chunks
from allm.audio.conversion import infer_full_scale, to_float32, to_time_major
from allm.audio.dc_offset import MIN_ESTIMATION_SECONDS, remove_dc_offset
from allm.audio.decoding import DecodedChunk, decode_file, read_channel_counts
from allm.audio.downmix import count_active_channels, downmix_chunks
from allm.audio.voices import find_voice_channels
from allm.errors import AudioError
from allm.utils.paths import expand_path

MIN_SAMPLING_RATE = 200  # reference recordings of the mains frequency are sampled at 400 Hz
MAX_SAMPLING_RATE = 768_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 2**32  # float samples may exceed full scale, but far above this value their squares overflow


class _Segment(NamedTuple):
    """A run of constant format. Concatenated files can change the sampling rate and the channel count."""

    sampling_rate: int
    num_channels: int
    offset: int  # the index of the first sample in the recording
    chunks: Iterator[np.ndarray]  # (time, channels), split at whole seconds of the recording


@dataclass(frozen=True, eq=False)
class Audio:
    """A lazily decoded recording.

    The source is neither opened nor validated until samples are read, so an invalid input fails only its own result.

    Attributes:
        source: A path, the bytes of a file, a `(samples, sampling_rate)` tuple, or a function that returns a new
            seekable binary file on each call.
        name: The name that results report.
        start: The start of the time range, in seconds.
        end: The end of the time range in seconds, or None for the end of the recording.
        channel: The zero-based index of the channel to read, or None to downmix all channels.
        track: The zero-based index among the file's audio tracks, or None for the main track.
        on_progress: Called once per decoded second, with the position in seconds. An exception that it raises
            propagates to the reader, so it can cancel decoding or limit the duration.
    """

    source: Path | bytes | tuple[Any, Any] | Callable[[], BinaryIO]
    name: str | None = None
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    track: int | None = None
    on_progress: Callable[[float], None] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, item: AudioLike) -> Audio:
        """Create an `Audio` from any single input that `Detector.detect` accepts.

        Args:
            item: An `Audio`, a path, the bytes of a file, or a `(samples, sampling_rate)` tuple.

        Raises:
            TypeError: If `item` has any other type.
        """
        if isinstance(item, Audio):
            return item
        if isinstance(item, str | os.PathLike):
            return cls(expand_path(item), os.fspath(item))
        if isinstance(item, bytes | bytearray | memoryview):
            return cls(bytes(item))
        if is_samples_and_rate(item):
            return cls(item)
        raise TypeError(f"Audio is a path, a file's bytes or an (array, sample rate) pair, not {type(item).__name__}.")

    def slice_time(self, start: float, end: float) -> Audio:
        """Return the range from `start` to `end`, both in seconds from the start of the full recording."""
        return replace(self, start=start, end=end if self.end is None else min(end, self.end))

    def split_streams(self) -> list[Audio]:
        """Return one `Audio` per track, and per active channel of a track whose channels carry different voices.

        An ordinary recording gives `[self]`, as does an undecodable input, which raises when it is read. A track with
        several channels is decoded once to compare them.
        """
        if self.channel is not None:
            return [self]
        streams = []
        for audio, num_channels in self._split_tracks():
            channels = audio._find_voice_channels() if num_channels > 1 else []
            streams += [replace(audio, channel=index) for index in channels] or [audio]
        return streams

    def split_channels(self) -> list[Audio]:
        """Return one `Audio` per channel of each track. An undecodable one is unsplit, and raises when it is read."""
        if self.channel is not None:
            return [self]
        streams = []
        for audio, _ in self._split_tracks():
            streams += [replace(audio, channel=index) for index in range(audio._count_channels())] or [audio]
        return streams

    def iter_chunks(self, sampling_rate: int) -> Iterator[np.ndarray]:
        """Yield mono float32 samples at `sampling_rate`, in chunks of about one second.

        A gap in the timestamps is digital silence, and a significant DC offset is removed.

        Raises:
            AudioError: If the source cannot be decoded, or has no samples in the time range.
        """
        has_samples = False
        get_num_active_channels = cache(self._count_active_channels)
        get_num_channels = cache(replace(self, start=0.0, end=None)._count_channels)
        for segment in self._iter_segments():
            if self.channel is not None and self.channel >= segment.num_channels:
                _validate_channel(self.channel, max(segment.num_channels, get_num_channels()))
            if self.channel is None and segment.num_channels > 1:
                chunks = downmix_chunks(segment.chunks, get_num_active_channels(segment.num_channels))
            else:
                chunks = (_select_channel(chunk, self.channel or 0) for chunk in segment.chunks)
            chunks = self._trim_segment(segment, remove_dc_offset(chunks, segment.sampling_rate))
            for chunk in resample_chunks(chunks, segment.sampling_rate, sampling_rate):
                has_samples = True
                yield chunk
        if not has_samples:
            raise AudioError(f"no audio: it ends before {self.start:g} s" if self.start else "empty: it has no samples")

    def read(self, sampling_rate: int) -> np.ndarray:
        """Return all samples as one mono float32 array at `sampling_rate`. Use `iter_chunks` for long recordings.

        Raises:
            AudioError: If the source cannot be decoded, or has no samples in the time range.
        """
        return np.concatenate(list(self.iter_chunks(sampling_rate)))

    def _split_tracks(self) -> list[tuple[Audio, int]]:
        """Return an `Audio` and the declared channel count of each decodable track, or `self` and 0 on an error."""
        try:
            if isinstance(self.source, tuple):
                return [(self, to_time_major(self.source[0]).shape[1])]
            with _open_readable_source(self.source) as file:
                channel_counts = read_channel_counts(file)
        except AudioError:
            return [(self, 0)]
        if self.track is not None:
            return [(self, channel_counts.get(self.track, 0))]
        if len(channel_counts) <= 1:
            return [(self, sum(channel_counts.values()))]
        return [(replace(self, track=track), count) for track, count in sorted(channel_counts.items())]

    def _find_voice_channels(self) -> list[int]:
        """Return the channels to score separately. There are none if the downmix suffices or decoding fails."""
        channels: set[int] = set()
        try:
            for segment in self._iter_segments():
                channels |= find_voice_channels(self._trim_segment(segment, segment.chunks), segment.sampling_rate)
        except AudioError:
            return []
        return sorted(channels)

    def _count_channels(self) -> int:
        """Return the highest channel count in the time range, or 0 if decoding fails."""
        try:
            return max((segment.num_channels for segment in self._iter_segments()), default=0)
        except AudioError:
            return 0

    def _count_active_channels(self, num_channels: int) -> int:
        """Count the active channels in the first non-silent second that has `num_channels` channels.

        The count is taken from the full recording, so that the downmix gain is constant and equal for every slice.
        """
        full_audio = replace(self, start=0.0, end=None)
        for segment in full_audio._iter_segments():
            if segment.num_channels != num_channels:
                continue
            for chunk in segment.chunks:
                if num_active_channels := count_active_channels(chunk):
                    return num_active_channels
        return num_channels

    def _trim_segment(self, segment: _Segment, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Trim `chunks`, which are aligned with `segment.chunks`, to `start` and `end`."""
        end_index = None if self.end is None else round(self.end * segment.sampling_rate)
        return trim_chunks(chunks, segment.offset, round(self.start * segment.sampling_rate), end_index)

    def _iter_segments(self) -> Iterator[_Segment]:
        """Yield the segments of the whole seconds that cover the time range."""
        runs = groupby(self._decode_whole_seconds(), lambda chunk: (chunk.sampling_rate, chunk.samples.shape[1]))
        for (sampling_rate, num_channels), run in runs:
            _validate_format(sampling_rate, num_channels)
            first_chunk = next(run)
            samples = chain([first_chunk.samples], (chunk.samples for chunk in run))
            chunks = map(_validate_samples, rechunk_to_seconds(samples, first_chunk.offset, sampling_rate))
            yield _Segment(sampling_rate, num_channels, first_chunk.offset, chunks)

    def _decode_whole_seconds(self) -> Iterator[DecodedChunk]:
        """Yield the decoded chunks of the time range, extended so that it has the DC offsets of the full recording."""
        start = max(0, math.floor(self.start - MIN_ESTIMATION_SECONDS))
        end = None if self.end is None else math.ceil(self.end)
        reported_second = -1
        for samples, sampling_rate, offset in self._decode_source(start):
            if self.on_progress and offset // sampling_rate > reported_second:
                reported_second = offset // sampling_rate
                self.on_progress(offset / sampling_rate)
            start_index = max(0, start * sampling_rate - offset)
            end_index = len(samples) if end is None else end * sampling_rate - offset
            if start_index < min(end_index, len(samples)):
                yield DecodedChunk(samples[start_index:end_index], sampling_rate, offset + start_index)
            if end_index < len(samples):
                return

    def _decode_source(self, start: int) -> Iterator[DecodedChunk]:
        if isinstance(self.source, tuple):
            yield from _split_array(to_time_major(self.source[0]), self.source[1], start)
            return
        with _open_readable_source(self.source) as file:
            yield from decode_file(file, start, self.track)


AudioLike = Audio | str | os.PathLike[str] | bytes | tuple[Any, int]


def is_samples_and_rate(item: object) -> bool:
    """Return whether `item` is a single `(samples, sampling_rate)` input, as opposed to a tuple of two inputs."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | float | np.number)


def open_source(source: Path | bytes | Callable[[], BinaryIO]) -> BinaryIO:
    """Open an `Audio.source` that is not an array as a seekable binary file.

    Raises:
        AudioError: If `source` is a path that does not name a regular file.
    """
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, Path):
        return source()
    if not source.is_file():
        raise AudioError("not audio: not a regular file" if source.exists() else "missing: no such file")
    raw_file = io.FileIO(source)
    # FFmpeg uses the name in format detection, and would treat `take%03d.png` as an image sequence.
    raw_file.name = ""
    return io.BufferedReader(raw_file)


@contextmanager
def _open_readable_source(source: Path | bytes | Callable[[], BinaryIO]) -> Iterator[BinaryIO]:
    """Open `source`, and convert an `OSError` from opening or reading it to `AudioError`."""
    try:
        with open_source(source) as file:
            yield file
    except OSError as error:
        raise AudioError(f"unreadable: {error.strerror}") from error


def _split_array(samples: np.ndarray, sampling_rate: float, start: int) -> Iterator[DecodedChunk]:
    """Yield `samples` (time, channels) from second `start` on, as float32 chunks of one second."""
    if not samples.size:
        return
    _validate_format(sampling_rate, samples.shape[1])
    full_scale = infer_full_scale(samples)
    integer_rate = round(sampling_rate)
    for offset in range(start * integer_rate, len(samples), integer_rate):
        yield DecodedChunk(to_float32(samples[offset : offset + integer_rate], full_scale), integer_rate, offset)


def _select_channel(chunk: np.ndarray, channel: int) -> np.ndarray:
    """Return one channel of `chunk` (time, channels), or silence if only other segments have that channel."""
    if channel >= chunk.shape[1]:
        return np.zeros(len(chunk), np.float32)
    return np.ascontiguousarray(chunk[:, channel])


def _validate_channel(channel: int, num_channels: int) -> None:
    if channel >= num_channels:
        raise AudioError(f"no audio: there is no channel {channel}; it has {num_channels}, counted from 0")


def _validate_format(sampling_rate: float, num_channels: int) -> None:
    if not MIN_SAMPLING_RATE <= sampling_rate <= MAX_SAMPLING_RATE:
        raise AudioError(
            f"unsupported: the sample rate is {sampling_rate} Hz, "
            f"outside {MIN_SAMPLING_RATE:,} to {MAX_SAMPLING_RATE:,}"
        )
    if num_channels > MAX_CHANNELS:
        raise AudioError(f"unsupported: it has {num_channels} channels, and the limit is {MAX_CHANNELS}")


def _validate_samples(chunk: np.ndarray) -> np.ndarray:
    if not np.abs(chunk).max() <= MAX_AMPLITUDE:  # negated so that NaN is rejected too
        raise AudioError("damaged: some samples are not finite numbers, or are far beyond full scale")
    return chunk
