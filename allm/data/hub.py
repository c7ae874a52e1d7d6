"""Download and load a Hub dataset: Parquet files, audio files, or zip and tar archives of audio files."""

from pathlib import Path

from datasets import Dataset
from huggingface_hub import HfApi, RepoFile, cached_assets_path, constants, snapshot_download
from huggingface_hub.utils import WeakFileLock

from allm.audio.discovery import MEDIA_SUFFIXES
from allm.data.archives import (
    extract_archive,
    find_dataset_root,
    is_archive,
    is_unsupported_archive,
    merge_archives,
    require_free_space,
)
from allm.data.hub_validation import ARROW_SUFFIXES, validate_parquet_samples, validate_repository_layout
from allm.data.layouts import ARROW_BUILDER_NAMES, DATA_FORMATS_HINT, load_builder, load_builder_splits, load_directory
from allm.data.options import DataOptions
from allm.data.readers.manifest import MANIFEST_SUFFIXES
from allm.errors import AllmError
from allm.utils.atomic import remove_on_failure, remove_paths
from allm.utils.formatting import format_truncated_list
from allm.utils.hub import split_revision, wrap_hub_errors
from allm.utils.logging import logger


def load_hub_dataset(name: str, label_map: dict[str, str], options: DataOptions) -> list[Dataset]:
    """Load the dataset `owner/repo[@revision]`. Its columns and labels are validated before its audio is downloaded.

    Raises:
        AllmError: The dataset cannot be downloaded, or is malformed.
    """
    repo_id, revision = split_revision(name)
    with wrap_hub_errors(f"Cannot load the dataset {name}", DATA_FORMATS_HINT, repo_id, repo_type="dataset"):
        is_online = not constants.HF_HUB_OFFLINE
        file_sizes = _list_file_sizes(repo_id, revision) if is_online else {}
        # Offline, `datasets` cannot resolve a repository of audio files. The cached snapshot serves both layouts, but
        # only `datasets` finds a cached configuration other than the first.
        if options.dataset_config or _is_arrow_repository(file_sizes):
            builder = load_builder(repo_id, options, revision)
            if builder.name in ARROW_BUILDER_NAMES:
                validate_parquet_samples(name, builder, label_map, options)
                return load_builder_splits(name, builder, label_map, options)
            if options.dataset_config:
                raise AllmError(f"--dataset_config requires a Parquet dataset, and {name} is none. Use --filter.")
        if is_online:
            _prepare_download(name, file_sizes, label_map, options)
        # `datasets` would require torchcodec to list individual audio files.
        snapshot_directory = Path(snapshot_download(repo_id, repo_type="dataset", revision=revision))
        directory = _extract_snapshot(repo_id, snapshot_directory, label_map)
    return load_directory(directory, label_map, options)


def _list_file_sizes(repo_id: str, revision: str | None) -> dict[str, int]:
    entries = HfApi().list_repo_tree(repo_id, recursive=True, revision=revision, repo_type="dataset")
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def _is_audio_file(path: str) -> bool:
    return Path(path).suffix.lower() in MEDIA_SUFFIXES


def _is_arrow_repository(file_sizes: dict[str, int]) -> bool:
    """Return whether the audio is in Parquet or Arrow files. Smaller ones next to the audio contain metadata."""
    arrow_bytes = sum(size for path, size in file_sizes.items() if path.endswith(ARROW_SUFFIXES))
    return arrow_bytes > sum(size for path, size in file_sizes.items() if is_archive(path) or _is_audio_file(path))


def _prepare_download(name: str, file_sizes: dict[str, int], label_map: dict[str, str], options: DataOptions) -> None:
    """Download only the manifests and protocols, and raise `AllmError` if the rest cannot be stored or loaded."""
    unsupported_paths = list(filter(is_unsupported_archive, file_sizes))
    if unsupported_paths and not any(map(_is_audio_file, file_sizes)):
        raise AllmError(
            f"{name} has archives that are not single zip or tar files: {format_truncated_list(unsupported_paths)}. "
            "Download and extract them, and pass the directory as --data."
        )
    repo_id, revision = split_revision(name)
    patterns = sorted({f"*{Path(path).suffix}" for path in file_sizes if path.lower().endswith(MANIFEST_SUFFIXES)})
    snapshot_directory = Path(
        snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=[*patterns, "README.md"])
    )
    missing_sizes = {path: size for path, size in file_sizes.items() if not (snapshot_directory / path).exists()}
    if not missing_sizes:
        return
    download_bytes = sum(missing_sizes.values())
    # Audio hardly compresses, so an extracted archive is about as large as the archive.
    extracted_bytes = sum(size for path, size in missing_sizes.items() if is_archive(path))
    snapshot_directory.mkdir(parents=True, exist_ok=True)
    require_free_space(snapshot_directory, download_bytes + extracted_bytes, f"Loading {name}")
    validate_repository_layout(repo_id, snapshot_directory, file_sizes, label_map, options)
    logger.info("Downloading %.2f GB of %s.", download_bytes / 1e9, name)


def _extract_snapshot(repo_id: str, snapshot_directory: Path, label_map: dict[str, str]) -> Path:
    """Return `snapshot_directory`, or, if it has archives, a cached copy in which they are extracted."""
    names = [
        (parent / file_name).relative_to(snapshot_directory).as_posix()
        for parent, _, file_names in snapshot_directory.walk()
        for file_name in file_names
    ]
    archive_names = sorted(filter(is_archive, names))
    if not archive_names:
        return snapshot_directory
    cache_directory = cached_assets_path("allm", repo_id, snapshot_directory.name)  # the name is the commit hash
    directory = cache_directory / "extracted"
    with WeakFileLock(cache_directory / "lock"):  # each process of a distributed run loads the data
        if not directory.is_dir():
            logger.info("Extracting %s into %s.", format_truncated_list(archive_names), directory)
            staging_directory = cache_directory / "staging"
            remove_paths(staging_directory)  # left by a process that was killed
            with remove_on_failure(staging_directory):
                root = staging_directory / "root"
                root.mkdir(parents=True)
                for name in set(names).difference(archive_names):
                    (root / name).parent.mkdir(parents=True, exist_ok=True)
                    (root / name).symlink_to(snapshot_directory / name)
                merge_archives(root, archive_names, lambda name, path: extract_archive(snapshot_directory / name, path))
                root.rename(directory)
            remove_paths(staging_directory)
    return find_dataset_root(directory, label_map)
