"""Extract a dataset's zip and tar archives into one directory tree, and never outside it."""

import filecmp
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import TemporaryDirectory

from allm.data.parsing import lookup_label, lookup_split, split_words
from allm.data.readers.manifest import find_manifest
from allm.errors import AllmError
from allm.utils.error_handling import FREE_SPACE_HINT, wrap_errors

ARCHIVE_SUFFIX_PATTERN = r"\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst))$"
# Other formats, and archives in several parts such as `a.tar.gz.partaa`, `a.zip.001` and `a.z01`.
UNSUPPORTED_ARCHIVE_PATTERN = r"\.(7z|rar|z\d\d|(zip|tar|tgz|7z|rar)[._-][\w.-]+)$"
# These entries describe a dataset, so several archives may each have their own.
DOCUMENTATION_PATTERN = r"\..*|__MACOSX|(readme|licen[cs]e|citation|attribution).*|.*\.(md|pdf|png|jpg)"
GENERIC_WORD_PATTERN = r"\d+|[a-z]{2}|audios?|clips|wavs?|flac|files|data|set|split|part|shard|speech|voices"


def is_archive(name: str) -> bool:
    """Return whether the file `name` is an archive that `extract_archive` supports."""
    return bool(re.search(ARCHIVE_SUFFIX_PATTERN, name, re.I))


def is_unsupported_archive(name: str) -> bool:
    """Return whether the file `name` is an archive in another format, or one part of an archive."""
    return not is_archive(name) and bool(re.search(UNSUPPORTED_ARCHIVE_PATTERN, name, re.I))


def resolve_member_path(directory: Path, member_name: str, origin: str) -> Path:
    """Return the path of `member_name` under `directory`.

    Raises:
        AllmError: `member_name` is absolute or contains `..`. `origin` names its archive in the message.
    """
    path = PureWindowsPath(member_name)  # accepts both separators
    if path.anchor or ".." in path.parts:
        raise AllmError(f"{origin} contains the path {member_name!r}, which is outside the dataset. It is not loaded.")
    return directory / member_name


def require_free_space(directory: Path, byte_count: int, purpose: str) -> None:
    """Raise `AllmError` unless the file system of `directory` has `byte_count` free bytes for `purpose`."""
    free_bytes = shutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise AllmError(
            f"{purpose} requires {byte_count / 1e9:.1f} GB, but {directory} has {free_bytes / 1e9:.1f} GB free. "
            f"{FREE_SPACE_HINT}, or set HF_HOME."
        )


def extract_archive(archive_path: Path, directory: Path) -> None:
    """Extract an archive into the empty `directory`.

    Raises:
        AllmError: The archive is damaged, does not fit on the disk, or has a symbolic link or a path that leaves
            `directory`.
    """
    origin = archive_path.name

    def filter_tar_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        resolve_member_path(directory, member.name, origin)
        if member.issym():  # a relative link that is safe here may not be after the archives are merged
            raise AllmError(f"{origin} contains the symbolic link {member.name!r}. It is not loaded.")
        require_free_space(directory, member.size, f"Extracting {origin}")
        return tarfile.data_filter(member, destination)

    with wrap_errors(f"Cannot extract {origin}", "It is damaged, encrypted or in several parts.", Exception):
        if archive_path.suffix.lower() != ".zip":
            with tarfile.open(archive_path) as tar_archive:
                tar_archive.extractall(directory, filter=filter_tar_member)
            return
        with zipfile.ZipFile(archive_path) as zip_archive:
            for name in zip_archive.namelist():
                resolve_member_path(directory, name, origin)
            byte_count = sum(member.file_size for member in zip_archive.infolist())
            require_free_space(directory, byte_count, f"Extracting {origin}")
            zip_archive.extractall(directory)


def merge_archives(root: Path, archive_names: Iterable[str], extract: Callable[[str, Path], None]) -> None:
    """Add the contents of each archive to `root`, in the directory that contains the archive.

    Args:
        root: The directory of the dataset's other files.
        archive_names: The path of each archive relative to `root`.
        extract: A function that extracts the named archive into an empty directory.

    Raises:
        AllmError: Two files have the same path and different contents.
    """
    for archive_name in archive_names:
        with TemporaryDirectory(dir=root.parent) as temporary_directory:
            extracted_directory = Path(temporary_directory)
            extract(archive_name, extracted_directory)
            paths = [path for path in extracted_directory.rglob("*") if path.is_file()]
            relative_paths = [path.relative_to(extracted_directory) for path in paths]
            destination = _get_destination(root, PurePosixPath(archive_name), relative_paths)
            for path, relative_path in zip(paths, relative_paths, strict=True):
                _move_file(path, destination / relative_path, archive_name)


def find_dataset_root(directory: Path, label_map: dict[str, str]) -> Path:
    """Descend from `directory` through the wrapper directories that archives add."""
    entries = [path for path in directory.iterdir() if not _is_documentation(path)]
    if (
        len(entries) == 1
        and entries[0].is_dir()
        and not (lookup_label(entries[0].name, label_map) or lookup_split(entries[0].name))
    ):
        return find_dataset_root(entries[0], label_map)
    return directory


def _get_destination(root: Path, archive: PurePosixPath, member_paths: list[Path]) -> Path:
    """Return the directory for an archive's members. A label or a split in its name becomes a subdirectory.

    `test_fake.zip` gives `fake/test/`, without the parts that the members' own directories name.
    """
    directory = root / archive.parent
    if find_manifest(directory):  # its paths refer to the members' own names
        return directory
    directory_names = {name for path in member_paths for name in (*archive.parent.parts, *path.parts[:-1])}
    words = split_words(re.sub(ARCHIVE_SUFFIX_PATTERN, "", archive.name, flags=re.I))
    # A name such as `deepfake_detection_corpus` describes the dataset, not the members.
    if not all(
        lookup_label(word, {}) or lookup_split(word) or re.fullmatch(GENERIC_WORD_PATTERN, word) for word in words
    ):
        return directory
    for lookup in (partial(lookup_label, label_map={}), lookup_split):
        values = set(filter(None, map(lookup, words)))
        if len(values) == 1 and not any(lookup(word) for name in directory_names for word in split_words(name)):
            directory /= values.pop()
    return directory


def _is_documentation(path: Path) -> bool:
    return bool(re.fullmatch(DOCUMENTATION_PATTERN, path.name, re.I))


def _move_file(source: Path, destination: Path, archive_name: str) -> None:
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)
    elif not _is_documentation(source) and not filecmp.cmp(source, destination, shallow=False):
        raise AllmError(
            f"{archive_name} contains {source.name}, but the dataset has a different file with the same path. "
            "Extract each archive into its own directory, and pass the directories as --data."
        )
