"""An upload as `Audio`, with the two guards that bound a request's work: its duration, and its client's connection.

The size limit bounds neither. A FLAC file of 193 kB can hold 1,000 hours of silence, and the decoder buffers all of it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus

import av
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from allm.app.uploads import Upload
from allm.audio import Audio
from allm.audio.container import open_container
from allm.errors import AudioError

SECONDS_PER_HOUR = 3600


def open_upload_audio(upload: Upload, max_hours: float, name: str | None = None) -> Audio:
    """Return `upload` as an `Audio` whose decoding raises as soon as a guard fails. This reads the whole upload once.

    Raises:
        HTTPException: With status 413 if the recording is longer than `max_hours`.
        ClientDisconnect: If the request has ended.
    """

    def check_position(seconds: float) -> None:
        if upload.is_closed:
            raise ClientDisconnect
        if seconds > max_hours * SECONDS_PER_HOUR:
            message = (
                f"The recording is too long: the limit is {max_hours:,.10g} h. "
                "Send it in parts, or start the server with a higher --max_hours."
            )
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)

    def handle_progress(seconds: float) -> None:
        check_position(seconds)
        upload.position_seconds = seconds

    # Demuxing rejects a long recording before any of it is scored. Packets can misstate their durations, and timestamps
    # can have gaps, so the decoded position is checked too.
    for demuxed_seconds in _iter_demuxed_seconds(upload):
        check_position(demuxed_seconds)
    return Audio(upload.open_reader, name, on_progress=handle_progress)


def _iter_demuxed_seconds(upload: Upload) -> Iterator[float]:
    """Yield the cumulative duration of each audio packet's stream. Decoding reports any error in the file."""
    seconds_by_stream: defaultdict[int, float] = defaultdict(float)
    with (
        suppress(AudioError, av.FFmpegError, OSError, ValueError, OverflowError),
        upload.open_reader() as reader,
        open_container(reader) as container,
    ):
        for packet in container.demux():
            if packet.stream and packet.stream.type == "audio" and packet.duration and packet.time_base:
                seconds_by_stream[packet.stream_index] += packet.duration * float(packet.time_base)
                yield seconds_by_stream[packet.stream_index]
