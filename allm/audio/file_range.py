"""Reading and searching byte ranges of a seekable binary file."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

SEARCH_BLOCK_BYTES = 2**20
MAX_SIGNATURE_BYTES = 128
ID3_HEADER_BYTES = 10


class Part(NamedTuple):
    """A byte range that is a media file of its own. Most files have one part, and concatenated files have several."""

    start: int
    end: int
    ignore_length: bool = False  # whether the samples extend to `end`, whatever size the WAV header declares
    patches: tuple[tuple[int, bytes], ...] = ()  # (offset in the file, replacement bytes) for stale header fields


class PartReader(io.RawIOBase):
    """A read-only view of one `Part` of `file`, with its patches applied."""

    def __init__(self, file: BinaryIO, part: Part) -> None:
        self._file = file
        self._start = part.start
        self._size = part.end - part.start
        self._patches = part.patches
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        num_remaining = self._size - self._position
        if num_remaining <= 0:
            return b""
        num_bytes = num_remaining if size < 0 else min(size, num_remaining)
        offset = self._start + self._position
        content = read_at(self._file, offset, num_bytes)
        for patch_offset, replacement in self._patches:
            for index, byte in enumerate(replacement, patch_offset - offset):
                if 0 <= index < len(content):
                    content = content[:index] + bytes([byte]) + content[index + 1 :]
        self._position += len(content)
        return content


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read up to `size` bytes at `offset`."""
    file.seek(offset)
    return file.read(size)


def iter_signature_offsets(file: BinaryIO, signature: re.Pattern[bytes], start: int) -> Iterator[int]:
    """Yield the offset of each match of `signature` at or after `start`, in constant memory."""
    while block := read_at(file, start, SEARCH_BLOCK_BYTES + MAX_SIGNATURE_BYTES):
        for match in signature.finditer(block):
            if match.start() < SEARCH_BLOCK_BYTES:
                yield start + match.start()
        start += SEARCH_BLOCK_BYTES


def skip_id3_tags(file: BinaryIO, offset: int) -> int:
    """Return the offset that follows any ID3v2 tags at `offset`. Tagging tools add them to files of every format."""
    while (header := read_at(file, offset, ID3_HEADER_BYTES)).startswith(b"ID3"):
        tag_size = 0
        for byte in header[6:]:  # a synchsafe integer: 7 bits per byte, big-endian
            tag_size = (tag_size << 7) + byte
        offset += ID3_HEADER_BYTES + tag_size
    return offset
