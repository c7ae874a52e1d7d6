"""Parsing of Hub ids, timeouts of Hub requests, and diagnosis of failed ones."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

lazy from huggingface_hub import HfApi, constants, errors
lazy from huggingface_hub.file_download import repo_folder_name
lazy from huggingface_hub.utils import httpx

from allm.errors import AllmError
from allm.utils.error_handling import NO_SPACE_PATTERN, get_exception_chain, search_exception_chain, wrap_errors
from allm.utils.logging import logger

# httpcore2 2.19 cannot connect with a timeout above 24 days, which users set to mean no timeout.
MAX_TIMEOUT_SECONDS = 86_400
PROBE_TIMEOUT_SECONDS = 5
PROBE_RETRY_SECONDS = 300  # a probe that timed out is not repeated for this long
_NO_DIRECTORY = "there is no such directory"
_LOGIN_HINT = "run `hf auth login` or set HF_TOKEN"

_probe_timeout_times: dict[str, float] = {}  # the `time.monotonic` value of the last timeout, by Hub endpoint


def is_hub_id(name: str) -> bool:
    """Return whether a `name` that is not on disk has the form `owner/repo[@revision]`, and is no mistyped path."""
    owner, _, repo = name.partition("@")[0].partition("/")
    if not owner or not repo or "/" in repo:
        return False
    return owner[0].isalnum() and not Path(owner).exists()


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `owner/repo[@revision]` into the repository id and the branch, tag or commit, if there is one.

    Raises:
        AllmError: If the revision is empty.
    """
    repo_id, separator, revision = name.partition("@")
    if separator and not revision:
        raise AllmError(f"{name} has an empty revision. Add a branch, tag or commit after the @, or remove the @.")
    return repo_id, revision or None


def get_cache_directory(repo_id: str, repo_type: str = "model") -> Path:
    """Return the directory of a repository in the Hugging Face cache, which may not exist."""
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type=repo_type))


@contextmanager
def wrap_hub_errors(message: str, hint: str, repo_id: str = "", repo_type: str = "model") -> Iterator[None]:
    """Re-raise any exception as an `AllmError` that names the root cause of a failed download.

    huggingface_hub and transformers wrap the root cause in exceptions whose messages describe something else.

    Args:
        message: The operation that failed, without a final period.
        hint: The remedy if the name may be mistyped, or the cause is unknown.
        repo_id: The Hub id or the path that the block loads. If it is a cached repository and the Hub is unavailable,
            the block runs in offline mode.
        repo_type: `model` or `dataset`.
    """
    with wrap_errors(message, hint, Exception), limit_hub_timeouts():
        try:
            with _use_cache_if_hub_is_unavailable(repo_id, repo_type):
                yield
        except AllmError:
            raise
        except Exception as error:
            cause = _diagnose_error(error)
            if not cause:
                raise
            suffix = f" {hint}" if cause.startswith(_NO_DIRECTORY) else ""
            raise AllmError(f"{message}: {cause}.{suffix}") from error


@contextmanager
def limit_hub_timeouts() -> Iterator[None]:
    """In the block, replace a negative or excessive timeout of huggingface_hub with `MAX_TIMEOUT_SECONDS`."""
    timeouts = {name: getattr(constants, name) for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")}
    invalid_names = [name for name, seconds in timeouts.items() if not 0 < seconds <= MAX_TIMEOUT_SECONDS]
    with _override_hub_constants(**dict.fromkeys(invalid_names, MAX_TIMEOUT_SECONDS)):
        yield


@contextmanager
def _override_hub_constants(**values: object) -> Iterator[None]:
    original_values = {name: getattr(constants, name) for name in values}
    vars(constants).update(values)
    try:
        yield
    finally:
        vars(constants).update(original_values)


@contextmanager
def _use_cache_if_hub_is_unavailable(repo_id: str, repo_type: str) -> Iterator[None]:
    """Run the block in offline mode if `repo_id` is cached and one request to the Hub fails.

    Online, the libraries retry for 23 s for each optional file that a repository lacks, and some requests have no
    timeout. A repository that is not cached keeps those retries.
    """
    is_online_request = not constants.HF_HUB_OFFLINE and is_hub_id(repo_id)
    is_cached = is_online_request and (get_cache_directory(repo_id, repo_type) / "snapshots").is_dir()
    probe_error = _probe_hub(repo_id, repo_type) if is_cached else None
    if not probe_error:
        yield
        return
    logger.info("The Hub is unavailable, so %s is loaded from the cache.", repo_id)
    try:
        with _override_hub_constants(HF_HUB_OFFLINE=True):
            yield
    except OSError as cache_error:  # the cache lacks a file
        raise probe_error from cache_error


def _probe_hub(repo_id: str, repo_type: str) -> Exception | None:
    """Return the error of one request if it shows that the Hub is unreachable, failing or rate limiting."""
    if time.monotonic() - _probe_timeout_times.get(constants.ENDPOINT, -math.inf) < PROBE_RETRY_SECONDS:
        return httpx.TimeoutException(f"{constants.ENDPOINT} did not respond in {PROBE_TIMEOUT_SECONDS} s")
    try:
        HfApi().repo_info(repo_id, repo_type=repo_type, expand=["sha"], timeout=PROBE_TIMEOUT_SECONDS)  # type: ignore[arg-type]
    except httpx.TransportError as error:
        if isinstance(error, httpx.TimeoutException):
            _probe_timeout_times[constants.ENDPOINT] = time.monotonic()
        return error
    except errors.HfHubHTTPError as error:
        status_code = error.response.status_code
        if status_code == HTTPStatus.TOO_MANY_REQUESTS or status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return error
    return None


def _diagnose_error(error: Exception) -> str | None:
    exceptions = get_exception_chain(error)

    def has_cause(*exception_types: type[Exception]) -> bool:
        return any(isinstance(exception, exception_types) for exception in exceptions)

    status_codes = {cause.response.status_code for cause in exceptions if isinstance(cause, errors.HfHubHTTPError)}
    error_numbers = {cause.errno for cause in exceptions if isinstance(cause, OSError)}
    cache = f"the Hugging Face cache ({constants.HF_HOME})"
    if search_exception_chain(error, NO_SPACE_PATTERN):
        return f"there is no space left in {cache}. Free some space, or set HF_HOME"
    if errno.EROFS in error_numbers:
        return f"{cache} is read-only. Set HF_HOME, or HF_HUB_OFFLINE=1 to use the cached files"
    if has_cause(errors.HFValidationError):
        return f"{_NO_DIRECTORY}, and that is no Hub id"
    if has_cause(errors.GatedRepoError):
        return f"it is gated. Request access on its Hub page, and {_LOGIN_HINT}"
    if has_cause(errors.RepositoryNotFoundError):
        return f"{_NO_DIRECTORY}, and the Hub has no repository with that id. If it is private, {_LOGIN_HINT}"
    if has_cause(errors.RevisionNotFoundError):
        return "the repository has no such branch, tag or commit"
    if HTTPStatus.UNAUTHORIZED in status_codes:
        return f"the Hub rejects the token. For a new one, {_LOGIN_HINT}"
    if HTTPStatus.TOO_MANY_REQUESTS in status_codes:
        return f"the Hub's rate limit is reached. Wait five minutes; for a higher limit, {_LOGIN_HINT}"
    if constants.HF_HUB_OFFLINE and has_cause(errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
        return f"{_NO_DIRECTORY}, the cache lacks all or part of it, and HF_HUB_OFFLINE forbids a download"
    if has_cause(httpx.TransportError) or any(code >= HTTPStatus.INTERNAL_SERVER_ERROR for code in status_codes):
        return f"{_NO_DIRECTORY}, and the Hub cannot be reached. Check the connection, and try again"
    return None
