"""Locate a corpus inside the wrapper directories that archives and mirrors add."""

import os
import re
from pathlib import Path

from allm.errors import AllmError
from allm.utils.paths import expand_path


def list_subdirectories(directory: Path, pattern: str = r"[^.].*") -> list[Path]:
    """List the subdirectories whose name fully matches the regular expression `pattern`, ignoring case."""
    if not (directory.is_dir() and os.access(directory, os.R_OK)):
        return []
    with os.scandir(directory) as entries:
        return sorted(
            Path(entry.path) for entry in entries if entry.is_dir() and re.fullmatch(pattern, entry.name, re.I)
        )


def find_nested_directories(directory: Path, pattern: str, max_depth: int = 3) -> list[Path]:
    """List `directory` and then, depth first, the descendants whose every path component matches `pattern`."""
    directories = [directory]
    if max_depth:
        for subdirectory in list_subdirectories(directory, pattern):
            directories += find_nested_directories(subdirectory, pattern, max_depth - 1)
    return directories


def find_related_directories(root: Path, user_directories: list[str], pattern: str) -> list[Path]:
    """List the candidate locations of a separate download, in order of precedence.

    The search starts at each of `user_directories`, then at the corpus `root`, then at its parent. It descends into
    directories whose names match `pattern`.

    Raises:
        AllmError: One of `user_directories` does not exist.
    """
    search_roots = [expand_path(name).absolute() for name in user_directories]
    for directory in search_roots:
        if not directory.is_dir():
            raise AllmError(
                f"There is no directory {directory}. Pass the directory that the download was extracted to."
            )
    candidates = []
    for directory in (*search_roots, root.absolute(), root.resolve().parent):
        candidates += find_nested_directories(directory, pattern)
    return candidates


def list_audio_file_names(directory: Path, suffixes: tuple[str, ...] = (".wav",)) -> list[str]:
    """List the audio file names directly in `directory`, excluding hidden files such as macOS `._` metadata."""
    paths = directory.iterdir()
    return sorted(path.name for path in paths if path.suffix.lower() in suffixes and not path.name.startswith("."))
