"""Locating the samples of a WAV file whose header is stale, has a placeholder size, or is repeated before each chunk.

FFmpeg stops at the declared size of the first header, and does not report a WAV that is shorter than that.
"""

from typing import BinaryIO, NamedTuple

from allm.audio.constants import MIN_INTACT_FRACTION
from allm.audio.file_range import Part, iter_signature_offsets, read_at
from allm.audio.iff import CHUNK_ID, WAV, find_declared_end
from allm.errors import AudioError

# Streaming encoders declare a large round size, such as 0x7FFF0000, 0x7F000000 or 2e9. Each pair is (unit, tolerance).
PLACEHOLDER_UNITS = ((2**30, 2**17), (2**24, 128), (10**8, 128))


class _Header(NamedTuple):
    """The sizes that a WAV header declares. Offsets are from the start of the file."""

    riff_end: int | None  # None for a placeholder
    data_start: int
    data_size: int


def find_wav_parts(file: BinaryIO, start: int, file_size: int) -> list[Part]:
    """Return one part for each WAV header that is followed by samples. The first header is at offset `start`.

    Raises:
        AudioError: If the file has less than `MIN_INTACT_FRACTION` of the samples that its last header declares.
    """
    parts: list[Part] = []
    offset = start
    while offset < file_size:
        header = _read_header(file, offset, file_size)
        if header is None:  # FFmpeg reports the cause
            return [*parts, Part(offset, file_size)]
        end = find_declared_end(file, WAV, header.data_start, header.data_size, header.riff_end or 0, file_size)
        ignore_length = end is None
        if end is None:
            end = next(iter_signature_offsets(file, WAV.signature, header.data_start), file_size)
        if end == file_size:
            _validate_data_size(header, file_size)
        if end > header.data_start:
            parts.append(Part(offset, end, ignore_length))
        offset = end
    return parts or [Part(start, file_size)]


def _read_header(file: BinaryIO, start: int, file_size: int) -> _Header | None:
    """Parse the header at `start`. Return None if it has no `data` chunk."""
    riff_size = _read_integer(file, start + 4)
    rf64_data_size = None
    offset = start + WAV.first_chunk_offset
    while offset + WAV.header_bytes <= file_size and CHUNK_ID.match(chunk_id := read_at(file, offset, 4)):
        chunk_size = _read_integer(file, offset + 4)
        offset += WAV.header_bytes
        if chunk_id == b"ds64":
            riff_size = _read_integer(file, offset, 8)
            rf64_data_size = _read_integer(file, offset + 8, 8)
        if chunk_id == b"data":
            riff_end = None if _is_placeholder(riff_size) else start + WAV.header_bytes + riff_size
            return _Header(riff_end, offset, chunk_size if rf64_data_size is None else rf64_data_size)
        offset += chunk_size + chunk_size % 2
    return None


def _validate_data_size(header: _Header, file_size: int) -> None:
    if header.riff_end == file_size or _is_placeholder(header.data_size):
        return
    actual_size = file_size - header.data_start
    if actual_size < MIN_INTACT_FRACTION * header.data_size:
        raise AudioError(f"truncated: the header declares {header.data_size:,} bytes and the file has {actual_size:,}")


def _is_placeholder(size: int) -> bool:
    return any(
        size >= unit - tolerance and min(size % unit, -size % unit) <= tolerance
        for unit, tolerance in PLACEHOLDER_UNITS
    )


def _read_integer(file: BinaryIO, offset: int, num_bytes: int = 4) -> int:
    return int.from_bytes(read_at(file, offset, num_bytes), "little")
