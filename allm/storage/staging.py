"""Atomic creation of a model directory.

Files are written to a hidden staging directory, and then moved to the model directory with `detector.json` last.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from allm.errors import AllmError
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.storage.integrity import compute_checksums, load_verified_metadata, verify_model_files
from allm.storage.metadata import ModelMetadata, list_model_files
from allm.utils.atomic import (
    create_output_directory,
    fsync_directory,
    make_temporary_path,
    remove_on_failure,
    remove_paths,
    wrap_write_errors,
)

COMMIT_MARKER_NAME = ".moving"  # exists in a staging directory once its commit has started
LOCK_NAME = ".lock"  # exists in the staging directory of a training run
MODEL_FILE_PATTERNS = (
    DETECTOR_CONFIG_NAME,
    "config.json",
    "adapter_config.json",
    "*.safetensors",
    "pytorch_model*.bin",
)


@contextmanager
def stage_model_directory(model_directory: Path, config: DetectorConfig) -> Iterator[Path]:
    """Yield a staging directory, which is committed on success and removed on failure.

    This is for models that are created without a training run. The block may write an `about.json`, whose list of files
    is then updated.

    Raises:
        AllmError: If `model_directory` already holds a model, or cannot be written.
    """
    check_no_existing_model(model_directory)
    create_output_directory(model_directory)
    staging_directory = make_temporary_path(model_directory)
    with wrap_write_errors(model_directory), remove_on_failure(staging_directory):
        staging_directory.mkdir()
        yield staging_directory
        metadata = replace(ModelMetadata.load(staging_directory), files=list_model_files(staging_directory))
        metadata.save(staging_directory)
        commit_model_directory(staging_directory, model_directory, config, "Choose another --output_dir.")
        remove_paths(staging_directory)


def copy_model_directory(source_directory: Path, model_directory: Path, config: DetectorConfig) -> None:
    """Copy the files that the `about.json` of `source_directory` lists to a new model, whose config is `config`.

    Raises:
        AllmError: If the source has no valid list of regular files, or `model_directory` already holds a model or
            cannot be written.
    """
    metadata = load_verified_metadata(source_directory, config)
    with (
        stage_model_directory(model_directory, config) as staging_directory,
        verify_model_files(source_directory, config),  # the copy's new checksums would otherwise conceal damage
    ):
        for name in metadata.files:
            source, destination = source_directory / name, staging_directory / name
            if source.exists():  # the user may have deleted the private files
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)
        metadata.save(staging_directory)


def commit_model_directory(staging_directory: Path, model_directory: Path, config: DetectorConfig, hint: str) -> None:
    """Save `config` with new checksums, and move either all staged files or none to `model_directory`.

    Existing files are replaced only if an earlier commit of the same `staging_directory` was killed.

    Raises:
        AllmError: If `model_directory` holds a complete model, or a file would be overwritten. `hint` is the remedy
            for the latter.
    """
    if (model_directory / DETECTOR_CONFIG_NAME).exists():
        raise AllmError(f"Another run has meanwhile finished in {model_directory}. Choose another --output_dir.")
    replace(config, checksums=compute_checksums(staging_directory)).save(staging_directory)
    # safetensors creates files with mode 0600 regardless of the umask.
    for weights_path in staging_directory.rglob("*.safetensors"):
        with suppress(OSError):  # some file systems do not support modes
            shutil.copymode(staging_directory / DETECTOR_CONFIG_NAME, weights_path)
    fsync_directory(staging_directory)

    names = [path.name for path in list_staged_paths(staging_directory)]
    names.sort(key=lambda name: name == DETECTOR_CONFIG_NAME)
    commit_marker = staging_directory / COMMIT_MARKER_NAME
    if not commit_marker.exists():
        check_no_overwrite(model_directory, names, hint)
        commit_marker.touch()
    destinations = [model_directory / name for name in names]
    with remove_on_failure(*reversed(destinations)):
        for destination in destinations:
            remove_paths(destination)
            (staging_directory / destination.name).replace(destination)


def list_staged_paths(staging_directory: Path) -> list[Path]:
    """List the entries of `staging_directory`, without the lock file and the commit marker."""
    return [path for path in staging_directory.iterdir() if path.name not in (COMMIT_MARKER_NAME, LOCK_NAME)]


def check_no_overwrite(directory: Path, names: list[str], hint: str) -> None:
    """Raise `AllmError` with `hint` if any of `names` exists in `directory`."""
    for name in names:
        if (directory / name).exists():
            raise AllmError(f"{directory / name} already exists and would be overwritten. {hint}")


def check_no_existing_model(directory: Path) -> None:
    """Raise `AllmError` if `directory` holds the files of an allm, transformers or PEFT model."""
    for pattern in MODEL_FILE_PATTERNS:
        if any(directory.glob(pattern)):
            raise AllmError(f"{directory} already holds a model. Choose another --output_dir, or move that one away.")
