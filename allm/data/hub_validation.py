"""Validate the columns, labels and layout of a Hub dataset before its audio is downloaded."""

import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet as pq
from datasets import DatasetBuilder, Features
from datasets.table import table_cast
from huggingface_hub import HfFileSystem, constants, hf_hub_download

from allm.data.archives import extract_archive, find_dataset_root, is_archive, merge_archives, resolve_member_path
from allm.data.layouts import load_directory
from allm.data.options import DataOptions
from allm.data.parsing import parse_column_overrides
from allm.data.readers.arrow import find_audio_column, list_metadata_columns, read_arrow_metadata
from allm.data.readers.manifest import MANIFEST_SUFFIXES, find_manifest, has_annotations, read_manifest
from allm.data.rows import build_dataset, wrap_arrow_table
from allm.errors import AllmError
from allm.utils.logging import logger

ARROW_SUFFIXES = (".parquet", ".arrow")
REMOTE_BLOCK_BYTES = 4 * 2**20  # the size of one range request
# The smallest archives are downloaded for validation up to this total size. They often contain the labels.
MAX_VALIDATION_DOWNLOAD_BYTES = 256 * 2**20
# More text files in one zip archive are transcripts, and reading each would download the entire archive.
MAX_REMOTE_TEXT_FILES = 50


def validate_parquet_samples(
    name: str, builder: DatasetBuilder, label_map: dict[str, str], options: DataOptions
) -> None:
    """Validate the first row group of the first and the last file of each split. The audio column is not read.

    Raises:
        AllmError: There is no audio column, or a sampled row is invalid.
    """
    if builder.name != "parquet" or Path(builder.cache_dir, "dataset_info.json").is_file():
        return
    overrides = parse_column_overrides(options.columns)
    for split, urls in builder.config.data_files.items():
        for url in dict.fromkeys([*urls[:1], *urls[-1:]]):
            with _open_remote_file(url) as file, pq.ParquetFile(file) as parquet_file:
                features = builder.info.features or Features.from_arrow_schema(parquet_file.schema_arrow)
                audio_column = find_audio_column(name, features, overrides)
                column_names = list_metadata_columns(features, overrides)
                rows = parquet_file.read_row_groups(range(min(1, parquet_file.num_row_groups)), column_names)
            if not len(rows):
                continue
            schema = Features({column: features[column] for column in column_names}).arrow_schema
            sample = wrap_arrow_table(table_cast(rows, schema))
            origin = f"{name}, {Path(url).name}"
            build_dataset(read_arrow_metadata(origin, str(split), sample, audio_column, overrides), label_map)


def validate_repository_layout(
    repo_id: str, snapshot_directory: Path, file_sizes: dict[str, int], label_map: dict[str, str], options: DataOptions
) -> None:
    """Load a temporary copy of the repository in which each audio file is empty.

    Args:
        repo_id: The Hub dataset.
        snapshot_directory: Its partial snapshot, which contains the manifests and protocols.
        file_sizes: The size in bytes of each of its files.
        label_map: The result of `parse_label_map`.
        options: The data options.

    Raises:
        AllmError: The complete download could not be loaded either.
    """
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "dataset")
        root.mkdir()
        skeleton = _RepositorySkeleton(repo_id, snapshot_directory, file_sizes)
        try:
            skeleton.write(root)
            directory = find_dataset_root(root, label_map) if any(map(is_archive, file_sizes)) else root
            if skeleton.is_complete:
                load_directory(directory, label_map, options)
                return
            overrides = parse_column_overrides(options.columns)
            if (manifest := find_manifest(directory)) and has_annotations(manifest, overrides):
                build_dataset(read_manifest(manifest, overrides), label_map)
            logger.info("The contents of %s can be validated only after the download.", repo_id)
        except AllmError as error:
            raise AllmError(str(error).replace(str(root), repo_id)) from error


@dataclass
class _RepositorySkeleton:
    """Writes a repository's directory tree with its text files, and an empty file in place of each other one.

    Attributes:
        is_complete: False if some files could not be listed. A tar archive has no index.
    """

    repo_id: str
    snapshot_directory: Path
    file_sizes: dict[str, int]
    is_complete: bool = True
    downloaded_bytes: int = 0

    def write(self, root: Path) -> None:
        for name in self.file_sizes:
            if is_archive(name):
                continue
            path = resolve_member_path(root, name, self.repo_id)
            self._write_placeholder(path)
            if _is_text_file(name):
                shutil.copyfile(self.snapshot_directory / name, path)
        archive_names = sorted(filter(is_archive, self.file_sizes), key=self.file_sizes.__getitem__)
        merge_archives(root, archive_names, self._write_archive_members)

    def _write_placeholder(self, path: Path) -> None:
        self.is_complete &= not path.name.endswith(ARROW_SUFFIXES)  # such a file may contain the audio
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def _write_archive_members(self, archive_name: str, directory: Path) -> None:
        commit_hash = self.snapshot_directory.name
        if self.downloaded_bytes + self.file_sizes[archive_name] <= MAX_VALIDATION_DOWNLOAD_BYTES:
            self.downloaded_bytes += self.file_sizes[archive_name]
            archive_path = hf_hub_download(self.repo_id, archive_name, repo_type="dataset", revision=commit_hash)
            extract_archive(Path(archive_path), directory)
        elif archive_name.lower().endswith(".zip"):
            url = f"hf://datasets/{self.repo_id}@{commit_hash}/{archive_name}"
            with _open_remote_file(url) as file, zipfile.ZipFile(file) as archive:
                self._write_zip_members(archive, archive_name, directory)
        else:
            self.is_complete = False

    def _write_zip_members(self, archive: zipfile.ZipFile, archive_name: str, directory: Path) -> None:
        members = [member for member in archive.infolist() if not member.is_dir()]
        text_members = [member for member in members if _is_text_file(member.filename)]
        text_bytes = sum(member.file_size for member in text_members)
        if len(text_members) > MAX_REMOTE_TEXT_FILES or text_bytes > MAX_VALIDATION_DOWNLOAD_BYTES:
            self.is_complete = False
            return
        for member in members:
            self._write_placeholder(resolve_member_path(directory, member.filename, archive_name))
        archive.extractall(directory, text_members)


def _is_text_file(name: str) -> bool:
    return name.lower().endswith(MANIFEST_SUFFIXES)


def _open_remote_file(url: str) -> Any:
    """Open an `hf://` URL as a seekable file that downloads only the blocks that are read."""
    file_system = HfFileSystem(endpoint=constants.ENDPOINT)  # instances are cached by their arguments
    return file_system.open(url, "rb", block_size=REMOTE_BLOCK_BYTES, cache_type="blockcache")
