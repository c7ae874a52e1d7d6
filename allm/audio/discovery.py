"""Recursive search for audio and video files."""

import os
from collections.abc import Iterator
from pathlib import Path

import av

from allm.audio.container import get_format_name, open_container
from allm.audio.file_range import skip_id3_tags
from allm.audio.source import open_source
from allm.errors import AudioError

_AUDIO_EXTENSIONS = (
    "3ga aac ac3 aif aifc aiff amr au awb caf flac gsm m4a m4b mka mp2 mp3 oga ogg opus qta sph w64 wav wave weba "
    "wma wv"
)
_VIDEO_EXTENSIONS = "3gp 3gpp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv webm wmv"
MEDIA_SUFFIXES = frozenset(f".{extension}" for extension in f"{_AUDIO_EXTENSIONS} {_VIDEO_EXTENSIONS}".split())
PROBE_BYTES = 2**16
# FFmpeg gives up to 50 of 100 to a file with audio frames somewhere inside, such as an archive, and to a short MPEG-TS.
AMBIGUOUS_PROBE_SCORE = 50


def iter_audio_files(directory: Path) -> Iterator[Path]:
    """Yield each audio file below `directory`, in name order, skipping hidden entries.

    A file is recognized by its content. One with a suffix in `MEDIA_SUFFIXES` is yielded without being opened, so that
    it gets an error if it is empty or damaged.
    """
    return _walk_directory(directory, ancestors=frozenset())


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:  # a symlink cycle
        return
    with os.scandir(directory) as listing:
        entries = sorted((entry.name, entry.is_dir()) for entry in listing if not entry.name.startswith("."))
    for name, is_directory in entries:
        path = directory / name
        if is_directory:
            yield from _walk_directory(path, ancestors | {resolved_directory})
        elif path.suffix.lower() in MEDIA_SUFFIXES or _has_audio_content(path):
            yield path


def _has_audio_content(path: Path) -> bool:
    try:
        with open_source(path) as file:
            if skip_id3_tags(file, 0):  # the tag may be larger than PROBE_BYTES
                return True
            with open_container(file, formatprobesize=str(PROBE_BYTES)) as container:
                is_certain = container.probe_score > AMBIGUOUS_PROBE_SCORE or get_format_name(container) == "mpegts"
                return is_certain and bool(container.streams.audio)
    except AudioError, av.FFmpegError, OSError, ValueError, OverflowError:
        return False
