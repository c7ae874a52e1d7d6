"""Conversion of library exceptions to one-line `AllmError` messages."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from allm.errors import AllmError

FREE_SPACE_HINT = "Free some space"
# Each library raises its own exception for a full disk, without an errno, so the message has to be matched.
DISK_FULL_PATTERN = r"No space left on device|Dis[ck] quota exceeded|File too large|No usable temporary directory"
# The messages of torch, xgboost and numpy do not name the cause.
NO_SPACE_PATTERN = (
    rf"{DISK_FULL_PATTERN}|Not enough disk space|file write failed|unexpected pos \d+ vs|FileStream\.Write incomplete"
    r"|basic_ios::clear: iostream error|\d+ requested and \d+ written"
)
OUT_OF_MEMORY_PATTERN = r"(?:CUDA|MPS backend|CUDA error:) out of memory|can't allocate memory"
MAX_CAUSE_LENGTH = 200  # characters


@contextmanager
def wrap_errors(message: str, hint: str, *exception_types: type[Exception]) -> Iterator[None]:
    """Re-raise exceptions as `AllmError("{message} ({cause}). {hint}")`, where `cause` is the original message.

    Args:
        message: The operation that failed, without a final period.
        hint: The remedy, as complete sentences.
        *exception_types: The exceptions to wrap. A full disk is always wrapped, whatever the exception's type, with a
            hint to free space. An `AllmError` or an out-of-memory error is never wrapped.
    """
    try:
        yield
    except AllmError:
        raise
    except Exception as error:
        if search_exception_chain(error, NO_SPACE_PATTERN):
            cause = search_exception_chain(error, DISK_FULL_PATTERN) or "the disk seems to be full"
            if not hint.startswith(FREE_SPACE_HINT):
                hint = f"{FREE_SPACE_HINT}."
        elif isinstance(error, exception_types) and not is_out_of_memory(error):
            cause = _summarize_exception(error)
        else:
            raise
        raise AllmError(f"{message} ({cause}). {hint}") from error


def wrap_model_read_errors(model_directory: Path) -> AbstractContextManager[None]:
    """Report any exception as a damaged model in `model_directory`."""
    return wrap_errors(f"The model in {model_directory} is damaged", "Copy it again.", Exception)


def get_exception_chain(error: BaseException) -> list[BaseException]:
    """Return `error` followed by its causes, from the latest to the earliest."""
    exceptions = [error]
    while True:
        cause = exceptions[-1].__cause__ or exceptions[-1].__context__
        if not cause or cause in exceptions:
            return exceptions
        exceptions.append(cause)


def search_exception_chain(error: BaseException, pattern: str) -> str | None:
    """Return the first match of the regular expression `pattern` in the messages of `error` and its causes."""
    for exception in get_exception_chain(error):
        if match := re.search(pattern, str(exception)):
            return match[0]
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation of host or device memory."""
    return isinstance(error, MemoryError) or bool(search_exception_chain(error, OUT_OF_MEMORY_PATTERN))


def _summarize_exception(error: Exception) -> str:
    text = " ".join(str(error).split())
    if len(text) > MAX_CAUSE_LENGTH:
        return text[:MAX_CAUSE_LENGTH] + "..."
    return text or type(error).__name__
