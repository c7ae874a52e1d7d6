"""Atomic file output: a reader sees the complete file or none of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from allm.utils.error_handling import FREE_SPACE_HINT, wrap_errors

STAGING_NAME = ".draft"  # a training run's staging directory, and the prefix of all temporary paths


def wrap_write_errors(path: Path) -> AbstractContextManager[None]:
    """Report an `OSError` as a failure to write to `path`. The message omits any staging directory in `path`."""
    display_path, _, _ = str(path).partition(os.sep + STAGING_NAME)
    hint = f"{FREE_SPACE_HINT}, or choose another --output_dir."
    return wrap_errors(f"Cannot write to {display_path}", hint, OSError)


def create_output_directory(directory: Path) -> None:
    """Create `directory` and its parents if they are missing.

    Raises:
        AllmError: If `directory` cannot be created or is not writable.
    """
    with wrap_errors(f"Cannot write to {directory}", "Choose another --output_dir.", OSError):
        directory.mkdir(parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK):
            raise PermissionError("permission denied")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. Concurrent writers of the same `path` are safe."""
    temporary_path = make_temporary_path(path.parent)
    with remove_on_failure(temporary_path):
        yield temporary_path
        temporary_path.replace(path)


def write_text_atomically(path: Path, text: str) -> None:
    """Replace `path` with `text` in UTF-8, without translating newlines."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", "backslashreplace", newline="")


def make_temporary_path(directory: Path) -> Path:
    """Return a unique hidden path in `directory`, without creating it."""
    return directory / f"{STAGING_NAME}-{os.urandom(8).hex()}"


@contextmanager
def remove_on_failure(*paths: Path) -> Iterator[None]:
    """Remove `paths` if the block raises any exception, including `KeyboardInterrupt`."""
    try:
        yield
    except BaseException:
        remove_paths(*paths)
        raise


def remove_paths(*paths: Path) -> None:
    """Remove files, symbolic links and directory trees. Missing paths are ignored."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif os.path.lexists(path):
            path.unlink()


def fsync_directory(directory: Path) -> None:
    """Flush all files under `directory` to disk, so that a later completion marker cannot outlive them in a crash."""
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
