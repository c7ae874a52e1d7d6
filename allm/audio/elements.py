"""The top-level structure of MP4 and Matroska files, which shows where a file ends and whether it is complete."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from allm.audio.file_range import read_at

MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


class Element(NamedTuple):
    """An MP4 box or a Matroska element."""

    identifier: bytes
    start: int
    end: int  # as declared, so it exceeds the size of a truncated file


def iter_mp4_boxes(file: BinaryIO, file_size: int) -> Iterator[Element]:
    """Yield the top-level boxes, up to the first that has no valid size."""
    offset = 0
    while offset + 8 <= file_size:
        header = read_at(file, offset, 16)
        size = int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:])
        if size < 8:
            return
        yield Element(header[4:8], offset, offset + size)
        offset += size


def iter_matroska_elements(file: BinaryIO, file_size: int) -> Iterator[Element]:
    """Yield the top-level elements and the children of the segment, up to the first invalid one.

    An element of unknown size, as live encoders write, ends after its header and is followed by its children.
    """
    offset = 0
    while offset < file_size:
        header = read_at(file, offset, 12).ljust(12, b"\0")
        # The leading zero bits of an EBML integer give its length in bytes.
        id_length = 9 - header[0].bit_length()
        size_length = 9 - header[id_length].bit_length()
        if id_length > 4 or size_length > 8:
            return
        identifier = header[:id_length]
        unknown_size = 2 ** (7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        content_start = offset + id_length + size_length
        end = content_start if size == unknown_size else content_start + size
        yield Element(identifier, offset, end)
        offset = content_start if identifier == MATROSKA_SEGMENT_ID else end


def has_complete_elements(file: BinaryIO, file_size: int, format_name: str) -> bool:
    """Return whether `format_name` is `mov` or `matroska`, and the file's elements end exactly at `file_size`."""
    iter_elements = {"mov": iter_mp4_boxes, "matroska": iter_matroska_elements}.get(format_name)
    if iter_elements is None:
        return False
    last_end = 0
    for element in iter_elements(file, file_size):
        if element.end > file_size:
            return False
        last_end = element.end
    return last_end == file_size
