"""The chunk structure of WAV, Wave64, AIFF and CAF, which shows whether samples follow the declared end of the data."""

import re
from typing import BinaryIO, Literal, NamedTuple

from allm.audio.file_range import MAX_SIGNATURE_BYTES, Part, read_at, skip_id3_tags

CHUNK_ID = re.compile(rb"[\w ]{4}|.{10}\x00\xc0\x4f\x8e\xdb\x8a", re.DOTALL)  # a FourCC or a Wave64 GUID
MAX_TRAILING_BYTES = 1024  # fewer unidentified bytes after the last chunk are padding or an ID3v1 tag
MAX_CAF_METADATA_BYTES = 2**32


class ChunkLayout(NamedTuple):
    """How one format encodes its chunks."""

    signature: re.Pattern[bytes]
    first_chunk_offset: int
    data_id: bytes
    id_bytes: int
    size_bytes: int
    byte_order: Literal["little", "big"]
    alignment: int
    size_includes_header: bool = False

    @property
    def header_bytes(self) -> int:
        return self.id_bytes + self.size_bytes

    def read_content_size(self, file: BinaryIO, chunk_start: int) -> int:
        """Return the number of bytes that the chunk at `chunk_start` declares after its header."""
        size = int.from_bytes(read_at(file, chunk_start + self.id_bytes, self.size_bytes), self.byte_order)
        return max(0, size - self.header_bytes) if self.size_includes_header else size

    def build_size_patch(self, chunk_start: int, chunk_end: int) -> tuple[int, bytes]:
        """Return the offset and the bytes of the size field of a chunk that ends at `chunk_end`."""
        size = chunk_end - chunk_start - (0 if self.size_includes_header else self.header_bytes)
        size = min(size, 256**self.size_bytes - 1)
        return chunk_start + self.id_bytes, size.to_bytes(self.size_bytes, self.byte_order)


WAV = ChunkLayout(re.compile(rb"R(?:IFF|F64)....WAVE", re.DOTALL), 12, b"data", 4, 4, "little", 2)
WAVE64 = ChunkLayout(re.compile(rb"riff\x2e\x91\xcf\x11.{16}wave", re.DOTALL), 40, b"data", 16, 8, "little", 8, True)
AIFF = ChunkLayout(re.compile(rb"FORM....AIF[FC]", re.DOTALL), 12, b"SSND", 4, 4, "big", 2)
CAF = ChunkLayout(re.compile(rb"caff\x00\x01\x00\x00desc"), 8, b"data", 4, 8, "big", 1)


def find_declared_end(
    file: BinaryIO, layout: ChunkLayout, data_start: int, data_size: int, form_end: int, file_size: int
) -> int | None:
    """Return the end of the part if only metadata lies between the declared samples and the next header or the end.

    A chunk that exceeds `file_size` counts as truncated metadata if it ends by `form_end`, the file's declared end.
    """
    offset = data_start + data_size
    if offset > file_size:
        return None
    chunk_size = data_size
    while offset < file_size:
        padding = bytes(-chunk_size % layout.alignment)
        if read_at(file, offset, len(padding)) == padding:  # some encoders omit it
            offset += len(padding)
        offset = skip_id3_tags(file, offset)
        prefix = read_at(file, offset, MAX_SIGNATURE_BYTES)
        if layout.signature.match(prefix):
            return offset
        if prefix.startswith(b"APETAGEX"):
            break
        chunk_size = layout.read_content_size(file, offset)
        chunk_end = offset + layout.header_bytes + chunk_size
        if not CHUNK_ID.match(prefix) or chunk_end > max(file_size, form_end):
            return file_size if file_size - offset < MAX_TRAILING_BYTES else None
        offset = chunk_end
    return file_size


def patch_stale_sizes(file: BinaryIO, layout: ChunkLayout, part: Part) -> Part:
    """Return `part` with patches that extend its data chunk to `part.end`, if samples follow the declared size."""
    start = skip_id3_tags(file, part.start)
    offset = start + layout.first_chunk_offset
    while offset < part.end and CHUNK_ID.match(chunk_id := read_at(file, offset, layout.id_bytes)):
        size = layout.read_content_size(file, offset)
        content_start = offset + layout.header_bytes
        if content_start + size > part.end:  # a placeholder or a truncated file
            break
        if chunk_id.startswith(layout.data_id):
            patches = [layout.build_size_patch(offset, part.end)]
            if layout is CAF:  # it has no outer chunk
                form_end = part.end + MAX_CAF_METADATA_BYTES
            else:
                form_end = start + layout.header_bytes + layout.read_content_size(file, start)
                patches.append(layout.build_size_patch(start, part.end))
            is_stale = find_declared_end(file, layout, content_start, size, form_end, part.end) is None
            return part._replace(patches=tuple(patches)) if is_stale else part
        offset = content_start + size + -size % layout.alignment
    return part
