"""Multipart uploads. Each is spooled to an anonymous temporary file, which cannot outlive its request or a crash."""

import asyncio
import io
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, BinaryIO

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

BYTES_PER_MB = 1_000_000
MAX_FORM_OVERHEAD_BYTES = 65_536  # multipart boundaries, part headers and short option fields
READ_TIMEOUT_SECONDS = 60
USAGE_HINT = "Send one recording as the multipart field `file`, as in `curl -F file=@call.mp3`."


@dataclass(frozen=True)
class FormLimits:
    """The maximum sizes of the uploaded file and of one text field."""

    max_upload_bytes: int
    max_field_bytes: int = 1024

    @property
    def max_body_bytes(self) -> int:
        """The maximum size of the request body."""
        return self.max_upload_bytes + self.max_field_bytes + MAX_FORM_OVERHEAD_BYTES


class Upload:
    """An uploaded file that the worker thread can read repeatedly until the request ends.

    Attributes:
        name: The file name that the client sent.
        size: The file size in bytes.
        position_seconds: The position of the most recently decoded audio, used to report progress.
    """

    def __init__(self, file: BinaryIO, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.position_seconds = 0.0
        self._file = file
        self._lock = threading.Lock()

    @property
    def is_closed(self) -> bool:
        """Whether the request has ended, for example because its client disconnected."""
        return self._file.closed

    def open_reader(self) -> io.BufferedReader:
        """Return a new reader, positioned at offset 0."""
        return io.BufferedReader(_UploadReader(self))

    def read_bytes(self, offset: int, byte_count: int) -> bytes:
        """Read up to `byte_count` bytes at `offset`. After `close`, every read returns end of file."""
        with self._lock:
            if self._file.closed:
                return b""
            self._file.seek(offset)
            return self._file.read(byte_count)

    def close(self) -> None:
        """Close the temporary file, which deletes it."""
        with self._lock:
            self._file.close()


class _UploadReader(io.RawIOBase):
    """A reader with its own offset, because the members of an ensemble interleave their reads of one upload."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base_offsets = {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._upload.size}
        self._offset = max(0, base_offsets[whence] + offset)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._upload.read_bytes(min(self._offset, self._upload.size), len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def validate_upload_headers(request: Request, limits: FormLimits) -> None:
    """Check Content-Length and Content-Type before any of the body is read.

    Raises:
        HTTPException: With status 413 if the body is too large, or 400 if it is not a multipart form.
    """
    content_length = int(request.headers.get("content-length", 0))
    if content_length > limits.max_body_bytes:
        raise _build_size_error(limits)
    content_type = request.headers.get("content-type", "").lower()
    if not content_type.startswith("multipart/form-data"):
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"The request is not a multipart form. {USAGE_HINT}")


@asynccontextmanager
async def receive_upload(request: Request, limits: FormLimits) -> AsyncIterator[tuple[Upload, list[tuple[str, str]]]]:
    """Read the request's form, and yield the upload and the text fields. The upload is closed on exit.

    Raises:
        HTTPException: With status 400 if the form is malformed or has no `file` part, 408 if the upload stalls,
            413 if the file exceeds `limits`, or 507 if the temporary file cannot be written.
    """
    form = await _parse_form(request, limits)
    file_part = form.get("file")
    if not isinstance(file_part, UploadFile):
        await form.close()
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"The form has no file field named `file`. {USAGE_HINT}")
    upload = Upload(file_part.file, file_part.filename or "", file_part.size or 0)
    try:
        if upload.size > limits.max_upload_bytes:
            raise _build_size_error(limits)
        text_fields = [(name, value) for name, value in form.multi_items() if isinstance(value, str)]
        yield upload, text_fields
    finally:
        upload.close()


async def _parse_form(request: Request, limits: FormLimits) -> FormData:
    body_chunks = _iter_body_chunks(request, limits)
    parser = MultiPartParser(
        request.headers, body_chunks, max_files=1, max_fields=64, max_part_size=limits.max_field_bytes
    )
    try:
        return await parser.parse()
    except MultiPartException as error:
        message = f"The form cannot be parsed. {error.message} {USAGE_HINT}"
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from None
    except TimeoutError:
        message = f"The upload timed out after {READ_TIMEOUT_SECONDS} s without data. Send it again."
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
    except OSError as error:
        message = (
            f"The server cannot store the upload ({error.strerror}). "
            "Free space in its temporary directory, or set TMPDIR to another directory."
        )
        raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE, message) from None


async def _iter_body_chunks(request: Request, limits: FormLimits) -> AsyncGenerator[bytes]:
    """Yield the request body, enforcing the size limit and `READ_TIMEOUT_SECONDS` on each chunk."""
    stream = request.stream()
    received_bytes = 0
    while chunk := await asyncio.wait_for(anext(stream), READ_TIMEOUT_SECONDS):
        received_bytes += len(chunk)
        if received_bytes > limits.max_body_bytes:
            raise _build_size_error(limits)
        yield chunk


def _build_size_error(limits: FormLimits) -> HTTPException:
    message = (
        f"The file is too large: the limit is {limits.max_upload_bytes / BYTES_PER_MB:,.10g} MB. "
        "Send a smaller file, or start the server with a higher --max_upload_mb."
    )
    return HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)
