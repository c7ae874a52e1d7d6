"""Handling of user-supplied paths and text files."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO
from unicodedata import normalize

from allm.utils.error_handling import wrap_errors


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a file name such as `~take1.wav`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_unicode_path(path: str) -> str:
    """Return the first of `path`, its NFC form and its NFD form that exists, or `path` if none does.

    The name of a file that was copied from macOS may be in another normalization form than its manifest entry.
    """
    if path.isascii():
        return path
    candidates = (path, normalize("NFC", path), normalize("NFD", path))
    return next(filter(os.path.exists, candidates), path)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file in UTF-8, or in the UTF-16 that PowerShell and Excel's "Unicode Text" write.

    Raises:
        AllmError: If the file cannot be read or decoded. Legacy code pages cannot be detected, so they are rejected.
    """
    with (
        wrap_errors(f"Cannot read {path}", "Check the path.", OSError),
        wrap_errors(f"Cannot read {path}", "Save it as UTF-8 text; in Excel, as CSV UTF-8.", UnicodeError),
        path.open("rb") as binary_file,
    ):
        encoding = json.detect_encoding(binary_file.peek(4))
        with io.TextIOWrapper(binary_file, encoding) as text_file:
            yield text_file
