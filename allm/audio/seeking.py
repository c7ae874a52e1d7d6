"""Seeking that reproduces sequential decoding.

In most formats, the timestamp after a seek is rounded or estimated, and does not tell how many samples precede it.
Sequential decoding therefore records checkpoints, from which a later read of the same content resumes.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import BinaryIO, NamedTuple

import av

from allm.audio.container import get_format_name
from allm.audio.file_range import Part, read_at
from allm.audio.parts import find_parts
from allm.audio.timeline import Timeline

CHECKPOINT_INTERVAL_SECONDS = 5
MAX_CACHED_FILES = 4096
CACHE_KEY_BYTES = 2**16
PCM_FORMATS = frozenset({"wav", "w64", "aiff", "au", "caf", "nistsphere"})

type Packets = Iterator[av.Packet[av.AudioStream]]


class Checkpoint(NamedTuple):
    """The state of sequential decoding before one packet."""

    timeline: Timeline
    part_index: int
    byte_offset: int  # of the packet in its part
    pts: int | None
    preroll_pts: int | None  # of an earlier packet from which the decoder converges, or None for the part's start


@dataclass
class FileIndex:
    """What earlier reads have found in one file.

    Attributes:
        parts: The file's parts.
        checkpoints: For each track, the checkpoints by the index of their interval of `CHECKPOINT_INTERVAL_SECONDS`.
    """

    parts: list[Part] = field(default_factory=list)
    checkpoints: dict[int | None, dict[int, Checkpoint]] = field(default_factory=dict)

    def find_checkpoint(self, track: int | None, position: float) -> Checkpoint | None:
        """Return the last checkpoint of `track` at or before `position` seconds."""
        checkpoints = list(self.checkpoints.get(track, {}).values())  # a copy, since other threads may add to it
        return next((item for item in reversed(checkpoints) if item.timeline.position <= position), None)


def load_file_index(file: BinaryIO) -> FileIndex:
    """Return the index of `file`, which is cached by the file's size and its first and last bytes.

    Raises:
        AudioError: As `find_parts` does.
    """
    file_size = file.seek(0, io.SEEK_END)
    head = read_at(file, 0, CACHE_KEY_BYTES)
    tail = read_at(file, max(len(head), file_size - CACHE_KEY_BYTES), CACHE_KEY_BYTES)
    index = _get_cached_index(file_size, hash((head, tail)))
    if not index.parts:
        index.parts = find_parts(file)
    return index


@lru_cache(MAX_CACHED_FILES)
def _get_cached_index(file_size: int, content_hash: int) -> FileIndex:
    return FileIndex()


def has_exact_timestamps(container: av.container.InputContainer, stream: av.AudioStream) -> bool:
    """Return whether each timestamp is a sample count and each packet decodes alone, so no checkpoint is needed."""
    format_name = get_format_name(container)
    is_pcm = format_name in PCM_FORMATS and stream.codec_context.name.startswith("pcm_")
    return is_pcm or format_name in {"flac", "wv"}


def seek_to_timestamp(
    container: av.container.InputContainer, stream: av.AudioStream, timestamp: float
) -> tuple[float, Packets] | None:
    """Return the time of a packet at or before `timestamp` seconds and the packets from it on, or None on failure."""
    with suppress(av.FFmpegError):
        container.seek(int(timestamp / (stream.time_base or 1)), stream=stream)
        packets = container.demux(stream)
        packet = next(packets)
        if packet.pts is not None and (packet_time := float(packet.pts * packet.time_base)) <= timestamp:
            return packet_time, chain([packet], packets)
    return None


def seek_to_checkpoint(
    container: av.container.InputContainer, stream: av.AudioStream, checkpoint: Checkpoint
) -> Packets | None:
    """Decode the preroll of `checkpoint`. Return the packets from its own on, or None if the seek missed it."""
    with suppress(av.FFmpegError):
        if checkpoint.preroll_pts is not None:
            container.seek(checkpoint.preroll_pts, stream=stream)
        packets = container.demux(stream)
        for packet in packets:
            if (packet.pos or 0) >= checkpoint.byte_offset:
                is_same_packet = (packet.pos, packet.pts) == (checkpoint.byte_offset, checkpoint.pts)
                return chain([packet], packets) if is_same_packet else None
            with suppress(av.FFmpegError):  # the first packets may depend on earlier ones
                stream.decode(packet)
    return None
