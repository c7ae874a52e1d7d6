"""Splitting concatenated files into parts.

FFmpeg expects one header a file. At a second one, it stops, fails or restarts its timestamps, depending on the format.
"""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import BinaryIO

from allm.audio.elements import MATROSKA_SEGMENT_ID, iter_matroska_elements, iter_mp4_boxes
from allm.audio.file_range import MAX_SIGNATURE_BYTES, Part, iter_signature_offsets, read_at, skip_id3_tags
from allm.audio.iff import AIFF, CAF, WAV, WAVE64, patch_stale_sizes
from allm.audio.wav import find_wav_parts
from allm.errors import AudioError

PLAYLIST_PREFIXES = (b"#extm3u", b"ffconcat", b"[playlist]")
UTF8_BOM = b"\xef\xbb\xbf"
OGG_SIGNATURE = re.compile(rb"OggS\x00\x02\x00{8}")  # the first page of a logical stream
OGG_PAGE_HEADER_BYTES = 27
MATROSKA_SIGNATURE = re.compile(rb"\x1a\x45\xdf\xa3.{1,60}?\x42\x82.{1,8}?(?:webm|matroska)", re.DOTALL)
MP3_FRAME_SIGNATURE = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
# HLS puts a tag with a PRIV frame before each segment of one continuous stream.
ID3_SIGNATURE = re.compile(rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}(?!PRIV)", re.DOTALL)
EMPTY_AU_SIGNATURE = re.compile(rb"\.snd....\x00{4}", re.DOTALL)
AU_SIZE_OFFSET = 8
AU_UNKNOWN_SIZE = b"\xff" * 4
# In these formats, every match starts a new file.
PLAIN_SIGNATURES = (
    re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"),
    AIFF.signature,
    CAF.signature,
    WAVE64.signature,
    re.compile(rb"#!AMR(?:-WB)?\n"),
)


def find_parts(file: BinaryIO) -> list[Part]:
    """Return the parts of `file`, in order.

    Raises:
        AudioError: If the file is empty, a playlist, a big-endian WAV or a truncated WAV.
    """
    file_size = file.seek(0, io.SEEK_END)
    if not file_size:
        raise AudioError("empty: the file has no bytes")
    header_start = skip_id3_tags(file, 0)
    header = read_at(file, header_start, MAX_SIGNATURE_BYTES)
    if header.removeprefix(UTF8_BOM).lower().startswith(PLAYLIST_PREFIXES):
        raise AudioError("playlist: pass the audio files that it lists instead")
    if header.startswith(b"RIFX"):  # FFmpeg byte-swaps the header but not the samples, which decodes as loud noise
        raise AudioError("unsupported: big-endian WAV; convert it to little-endian WAV or FLAC")
    if WAV.signature.match(header):
        return find_wav_parts(file, header_start, file_size)
    if EMPTY_AU_SIGNATURE.match(header):  # FFmpeg rejects a data size of 0 and ignores any other
        return [Part(0, file_size, patches=((header_start + AU_SIZE_OFFSET, AU_UNKNOWN_SIZE),))]
    boundaries = [0, *_find_later_headers(file, header, header_start, file_size), file_size]
    parts = [Part(start, end) for start, end in pairwise(boundaries)]
    for layout in (AIFF, CAF, WAVE64):  # FFmpeg's `ignore_length` option is for WAV only
        if layout.signature.match(header):
            return [patch_stale_sizes(file, layout, part) for part in parts]
    return parts


def _find_later_headers(file: BinaryIO, header: bytes, header_start: int, file_size: int) -> Iterable[int]:
    """Return the offsets of the headers that follow the first one, `header`, and have the same format."""
    if header[4:8] == b"ftyp":
        return [box.start for box in iter_mp4_boxes(file, file_size) if box.start and box.identifier == b"ftyp"]
    if MATROSKA_SIGNATURE.match(header):
        return _iter_matroska_headers(file, file_size)
    if OGG_SIGNATURE.match(header):
        return _iter_ogg_links(file, header_start)
    if MP3_FRAME_SIGNATURE.match(header):
        return _iter_mp3_tags(file, header_start)
    for signature in PLAIN_SIGNATURES:
        if signature.match(header):
            return iter_signature_offsets(file, signature, header_start + 1)
    return []


def _iter_matroska_headers(file: BinaryIO, file_size: int) -> Iterator[int]:
    """Search after the first segment if its size is known, since it may be a large video or have attachments."""
    search_start = 1
    for element in islice(iter_matroska_elements(file, file_size), 2):
        if element.identifier == MATROSKA_SEGMENT_ID and element.end <= file_size:
            search_start = element.end
    return iter_signature_offsets(file, MATROSKA_SIGNATURE, search_start)


def _iter_ogg_links(file: BinaryIO, start: int) -> Iterator[int]:
    """Yield the offset of each later link of a chain. The first pages of the streams of one link are adjacent."""
    previous_page_end = start
    for offset in iter_signature_offsets(file, OGG_SIGNATURE, start):
        if offset != previous_page_end:
            yield offset
        num_segments = int.from_bytes(read_at(file, offset + OGG_PAGE_HEADER_BYTES - 1, 1))
        segment_sizes = file.read(num_segments)
        previous_page_end = offset + OGG_PAGE_HEADER_BYTES + num_segments + sum(segment_sizes)


def _iter_mp3_tags(file: BinaryIO, start: int) -> Iterator[int]:
    """Yield the offset of each ID3 tag that precedes MP3 frames. FFmpeg handles a join without a tag."""
    previous_tag_end = start
    for offset in iter_signature_offsets(file, ID3_SIGNATURE, start):
        tag_end = skip_id3_tags(file, offset)
        if offset >= previous_tag_end and MP3_FRAME_SIGNATURE.match(read_at(file, tag_end, 2)):
            previous_tag_end = tag_end
            yield offset
