"""Conversion of errors to HTTP responses and log entries."""

import traceback
from collections.abc import Mapping

from starlette.responses import JSONResponse

from allm.errors import AllmError
from allm.utils.logging import logger


def build_error_response(status_code: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """Return a response whose body is `{"error": message}`."""
    return JSONResponse({"error": message}, status_code, headers)


def report_failure(error: BaseException) -> str:
    """Log the type and traceback of `error`, and return the message for the client.

    The exception's own message is not logged, because it may quote the upload.
    """
    error_type = type(error).__name__
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", error_type, stack_trace)
    if isinstance(error, AllmError):
        return str(error)
    return f"The server failed on this request ({error_type}). See the server's log for the traceback."
