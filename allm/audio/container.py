"""Opening a container with PyAV, restricted to the given file object, and reading what its header declares."""

from typing import BinaryIO

import av

from allm.audio.file_range import read_at, skip_id3_tags
from allm.errors import AudioError

# Playlist demuxers (hls, concat, dash) open other files even when they read from a file object, so none is allowed.
ALLOWED_FORMATS = (
    "wav,w64,aiff,au,caf,nistsphere,voc,flac,wv,ape,tta,mp3,aac,loas,ac3,eac3,dts,amr,gsm,qcp,dss,"
    "ogg,mov,matroska,asf,avi,flv,mpeg,mpegts,mxf,rm"
)
CONTAINER_OPTIONS = {"protocol_whitelist": "none", "format_whitelist": ALLOWED_FORMATS}
MAX_PROBED_TAG_BYTES = 2**19  # FFmpeg probes twice this size, so after a smaller ID3 tag it still detects the format
FORMAT_BY_MAGIC_BYTES = {b"fL": "flac", b"RI": "wav", b"\xff\xf1": "aac", b"\xff\xf9": "aac"}
FORMATS_WITH_DURATION = frozenset({"flac", "mov", "aiff", "wv", "mp3", "ape", "tta"})


def open_container(file: BinaryIO, **options: str) -> av.container.InputContainer:
    """Open `file` with PyAV, allowing only `ALLOWED_FORMATS` and no access to other files or URLs.

    After a large ID3 tag (cover art), FFmpeg detects every format as MP3, so the format is then set explicitly.

    Args:
        file: A seekable binary file.
        **options: Further FFmpeg demuxer options.
    """
    format_name = None
    tag_end = skip_id3_tags(file, 0)
    if tag_end > MAX_PROBED_TAG_BYTES:
        format_name = FORMAT_BY_MAGIC_BYTES.get(read_at(file, tag_end, 2), "mp3")
    file.seek(0)
    return av.open(file, "r", format_name, container_options=CONTAINER_OPTIONS | options)


def get_format_name(container: av.container.InputContainer) -> str:
    """Return the demuxer's first name, such as `mov` for all of the MP4 family."""
    return container.format.name.split(",")[0]


def get_decodable_tracks(container: av.container.InputContainer) -> dict[int, av.AudioStream]:
    """Return the audio streams that have a decoder, by their index among all audio streams."""
    return {track: stream for track, stream in enumerate(container.streams.audio) if stream.codec_context is not None}


def select_stream(container: av.container.InputContainer, track: int | None) -> av.AudioStream | None:
    """Return the audio stream with index `track`, or the main one for None, and discard the packets of all others.

    Returns:
        None if the container has no such stream.

    Raises:
        AudioError: If there is no decoder for the stream.
    """
    if (track or 0) >= len(container.streams.audio):
        return None
    streams = get_decodable_tracks(container)
    if track is None:
        best_stream = container.streams.best("audio") or container.streams.audio[0]
        best_tracks = [candidate for candidate, stream in streams.items() if stream.index == best_stream.index]
        track = min(best_tracks or streams, default=0)
    if track not in streams:
        raise AudioError("unsupported: there is no decoder for the file's audio stream")
    for stream in container.streams:
        if stream.index != streams[track].index:
            stream.discard = av.stream.Discard.all  # avoids reading video frames
    return streams[track]


def get_start_seconds(stream: av.AudioStream) -> float:
    """Return the first timestamp of `stream`, in seconds."""
    return max(0.0, float((stream.start_time or 0) * (stream.time_base or 0)))


def get_declared_seconds(container: av.container.InputContainer, stream: av.AudioStream) -> float:
    """Return the duration of `stream` that the header declares, or 0 if it declares none."""
    format_name = get_format_name(container)
    if container.duration_estimation_method == "bitrate":
        return 0.0
    if format_name == "matroska":
        return _get_matroska_end_seconds(container, stream) - get_start_seconds(stream)
    if format_name in FORMATS_WITH_DURATION:
        return float((stream.duration or 0) * (stream.time_base or 0))
    return 0.0


def _get_matroska_end_seconds(container: av.container.InputContainer, stream: av.AudioStream) -> float:
    match stream.metadata.get("DURATION", "").split(":"):
        case [hours, minutes, seconds, *_]:
            if hours.isdigit() and minutes.isdigit() and seconds.replace(".", "", 1).isdigit():
                return 3600 * int(hours) + 60 * int(minutes) + float(seconds)
    if len(container.streams) == 1:
        return (container.duration or 0) / av.time_base
    return 0.0
