"""Decoding of one audio track to consecutive samples, with silence where the timestamps have a gap."""

import errno
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from copy import copy
from typing import BinaryIO, NamedTuple, cast

import av
import numpy as np

from allm.audio.constants import MIN_INTACT_FRACTION
from allm.audio.container import (
    get_declared_seconds,
    get_decodable_tracks,
    get_format_name,
    get_start_seconds,
    open_container,
    select_stream,
)
from allm.audio.conversion import to_float32
from allm.audio.elements import has_complete_elements
from allm.audio.file_range import Part, PartReader
from allm.audio.seeking import (
    CHECKPOINT_INTERVAL_SECONDS,
    Checkpoint,
    Packets,
    has_exact_timestamps,
    load_file_index,
    seek_to_checkpoint,
    seek_to_timestamp,
)
from allm.audio.timeline import Timeline
from allm.errors import AudioError

# In other formats, FFmpeg derives the timestamps from the packet count, and they are wrong after a change of rate.
TIMESTAMPED_FORMATS = frozenset({"mov", "matroska", "ogg", "flac", "asf", "avi", "flv", "mpeg", "mpegts", "mxf"})
DURATION_TOLERANCE_SECONDS = 0.25  # headers count codec delay and padding inconsistently


class DecodedChunk(NamedTuple):
    """Consecutive samples of a recording, at its native sampling rate and channel count."""

    samples: np.ndarray  # (time, channels), float32, full scale 1
    sampling_rate: int
    offset: int  # samples at `sampling_rate` from the start of the recording


def decode_file(file: BinaryIO, start: float = 0.0, track: int | None = None) -> Iterator[DecodedChunk]:
    """Decode one audio track of `file`.

    Args:
        file: A seekable binary file.
        start: The position in seconds that the first chunk contains.
        track: The index among the audio tracks, or None for the main track.

    Raises:
        AudioError: If the file is not decodable audio. Truncation may be detected only after the last chunk.
        OSError: If reading `file` fails with `EIO`.
    """
    with _translate_errors():
        yield from _TrackDecoder(file, start, track).iter_chunks()


def read_channel_counts(file: BinaryIO) -> dict[int, int]:
    """Return the channel count that the headers declare for each decodable track. Raises as `decode_file` does."""
    channel_counts: dict[int, int] = {}
    with _translate_errors():
        for part in load_file_index(file).parts:
            with _open_part(file, part) as container:
                for track, stream in get_decodable_tracks(container).items():
                    channel_counts[track] = max(channel_counts.get(track, 0), stream.codec_context.channels)
    return channel_counts


class _TrackDecoder:
    """One read of one track, through all parts of a file."""

    def __init__(self, file: BinaryIO, start: float, track: int | None) -> None:
        self._file = file
        self._start = start
        self._track = track
        self._index = load_file_index(file)
        self._timeline = Timeline()
        self._has_stream = False

    def iter_chunks(self) -> Iterator[DecodedChunk]:
        """Yield the chunks that end after `start`. If a seek fails, decode the file from its beginning."""
        last_part_index = yield from self._decode_from_seek_point()
        first_part_index = 0 if last_part_index is None else last_part_index + 1
        for part_index in range(first_part_index, len(self._index.parts)):
            with _open_part(self._file, self._index.parts[part_index]) as container:
                if stream := select_stream(container, self._track):
                    self._timeline.rebase(_get_origin_seconds(container))
                    yield from self._decode_part(part_index, container, stream, container.demux(stream))
        if not self._has_stream:
            description = "audio stream" if self._track is None else f"track {self._track}, counted from 0"
            raise AudioError(f"no audio: the file has no {description}")

    def _decode_from_seek_point(self) -> Generator[DecodedChunk, None, int | None]:
        """Seek to before `start` and decode the rest of that part. Return its index, or None if there was no seek."""
        if self._start <= 0:
            return None
        checkpoint = self._index.find_checkpoint(self._track, self._start)
        part_index = checkpoint.part_index if checkpoint else 0
        with _open_part(self._file, self._index.parts[part_index]) as container:
            stream = select_stream(container, self._track)
            packets = self._seek(container, stream, checkpoint) if stream else None
            if stream is None or packets is None:
                return None
            yield from self._decode_part(part_index, container, stream, packets)
        return part_index

    def _seek(
        self, container: av.container.InputContainer, stream: av.AudioStream, checkpoint: Checkpoint | None
    ) -> Packets | None:
        """Return the packets from a point before `start` and set the timeline to that point, or return None."""
        if len(self._index.parts) == 1 and has_exact_timestamps(container, stream):
            origin = _get_origin_seconds(container)
            if seek_result := seek_to_timestamp(container, stream, origin + self._start):
                timestamp, exact_packets = seek_result
                self._timeline = Timeline(position=timestamp - origin, timestamp_offset=-origin)
                return exact_packets
        elif checkpoint and (packets := seek_to_checkpoint(container, stream, checkpoint)):
            self._timeline = copy(checkpoint.timeline)
            return packets
        return None

    def _decode_part(
        self, part_index: int, container: av.container.InputContainer, stream: av.AudioStream, packets: Packets
    ) -> Iterator[DecodedChunk]:
        self._has_stream = True
        is_timestamped = get_format_name(container) in TIMESTAMPED_FORMATS
        num_packets = 0
        num_invalid_packets = 0
        for packet in self._record_checkpoints(part_index, packets):
            num_packets += 1
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:  # a tag or corrupt bytes between valid packets
                num_invalid_packets += 1
                continue
            for frame in frames:
                yield from self._iter_frame_chunks(frame, frame.time if is_timestamped else None)

        self._validate_duration(self._index.parts[part_index], container, stream)
        if num_invalid_packets > max(2, (1 - MIN_INTACT_FRACTION) * num_packets):
            raise AudioError(f"damaged: {num_invalid_packets} of {num_packets} packets cannot be decoded")

    def _record_checkpoints(self, part_index: int, packets: Packets) -> Packets:
        """Yield `packets`, and record a checkpoint before the first of each interval that has its own byte offset."""
        checkpoints = self._index.checkpoints.setdefault(self._track, {})
        timeline = self._timeline
        last_interval = None
        last_byte_offset = -1
        preroll_pts = None
        for packet in packets:
            byte_offset = packet.pos or 0
            if byte_offset > last_byte_offset:  # the packets of one Ogg page or Matroska block share an offset
                last_byte_offset = byte_offset
                interval = int((timeline.position - timeline.total_gap_seconds) // CHECKPOINT_INTERVAL_SECONDS)
                if interval != last_interval:
                    if interval and interval not in checkpoints:
                        checkpoint = Checkpoint(copy(timeline), part_index, byte_offset, packet.pts, preroll_pts)
                        checkpoints[interval] = checkpoint
                    last_interval = interval
                    preroll_pts = packet.pts if interval else None
            yield packet

    def _iter_frame_chunks(self, frame: av.AudioFrame, timestamp: float | None) -> Iterator[DecodedChunk]:
        """Yield the silence before `frame` in chunks of up to one second, and then its samples."""
        sampling_rate = frame.sample_rate
        if sampling_rate <= 0:
            raise AudioError(f"damaged: the sample rate is {sampling_rate} Hz")
        gap = self._timeline.append_frame(timestamp, frame.samples, sampling_rate)
        if self._timeline.position <= self._start:
            return
        samples = _convert_frame(frame)
        for offset in range(max(gap.start, int(self._start * sampling_rate)), gap.stop, sampling_rate):
            silence = np.broadcast_to(np.float32(0), (min(sampling_rate, gap.stop - offset), samples.shape[1]))
            yield DecodedChunk(silence, sampling_rate, offset)
        yield DecodedChunk(samples, sampling_rate, gap.stop)

    def _validate_duration(self, part: Part, container: av.container.InputContainer, stream: av.AudioStream) -> None:
        declared_seconds = get_declared_seconds(container, stream)
        end_timestamp = self._timeline.position - self._timeline.timestamp_offset
        actual_seconds = max(0.0, end_timestamp - get_start_seconds(stream))
        if actual_seconds >= MIN_INTACT_FRACTION * declared_seconds - DURATION_TOLERANCE_SECONDS:
            return
        # A complete file can declare too much: a gap at the end, or the duration of the file that it was cut from.
        reader = cast(BinaryIO, PartReader(self._file, part))
        if not has_complete_elements(reader, part.end - part.start, get_format_name(container)):
            raise AudioError(
                f"truncated: the header declares {declared_seconds:.1f} s and the file has {actual_seconds:.1f} s"
            )


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert the errors of demuxing and decoding to `AudioError`, except for `EIO` from the file."""
    try:
        yield
    # PyAV propagates the file object's exception when a damaged header makes it seek to an invalid offset.
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EIO and not isinstance(error, av.FFmpegError):
            raise
        cause = getattr(error, "strerror", None) or error
        raise AudioError(f"not audio: no supported format, or a damaged file ({cause})") from error


def _open_part(file: BinaryIO, part: Part) -> av.container.InputContainer:
    options = {"ignore_length": "1"} if part.ignore_length else {}
    return open_container(cast(BinaryIO, PartReader(file, part)), **options)


def _get_origin_seconds(container: av.container.InputContainer) -> float:
    """Return the timestamp that a player shows as 0, which is the earliest of all streams."""
    return (container.start_time or 0) / av.time_base


def _convert_frame(frame: av.AudioFrame) -> np.ndarray:
    """Return the samples of `frame` as float32 of shape (time, channels)."""
    if frame.format.name.startswith("s64"):  # PyAV cannot convert this sample format to an array
        raise AudioError("unsupported: the samples are 64-bit integers")
    samples = to_float32(frame.to_ndarray())
    return samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
