"""Checksums of a model's files, and the check that a file belongs to the model before it is copied or uploaded."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import xxhash
lazy from huggingface_hub import constants

from allm.errors import AllmError
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.storage.metadata import METADATA_NAME, MODEL_CARD_NAME, ModelMetadata, is_private_file, list_model_files
from allm.utils.error_handling import wrap_errors
from allm.utils.formatting import format_truncated_list

# The hashing thread reacquires the GIL twice per chunk, which takes 5 ms each time while another thread imports torch.
CHUNK_BYTES = 16 << 20
_RESTORE_HINT = "Copy it again. For a model from the Hub, run `hf download ID --force-download`."


def compute_checksums(model_directory: Path) -> dict[str, str]:
    """Return the XXH3-128 hex digest of each public file of a staged model, by relative POSIX path."""
    names = _select_checksummed_files(list_model_files(model_directory))
    return {name: _compute_checksum(model_directory / name) for name in names}


@contextmanager
def verify_model_files(model_directory: Path, config: DetectorConfig, skip_weights: bool = False) -> Iterator[None]:
    """Verify the checksums of a model's files in a background thread, while the block loads the model.

    If `config` has no checksums, as in format 1, the public files that `about.json` lists only have to exist.

    Args:
        model_directory: A local directory.
        config: The contents of its `detector.json`.
        skip_weights: Whether to ignore safetensors files, for a block that reads none.

    Raises:
        AllmError: If a file is missing or differs from its checksum. This replaces any exception of the block.
    """
    checksums = config.checksums or {}
    names = list(checksums)
    if not checksums and (model_directory / METADATA_NAME).exists():
        names = _select_checksummed_files(ModelMetadata.load(model_directory).files)
    if skip_weights:
        names = [name for name in names if not name.endswith(".safetensors")]
    missing_names = [name for name in names if not (model_directory / name).is_file()]
    _check_no_damaged_files(model_directory, missing_names, "missing")

    def find_modified_files() -> list[str]:
        checksummed_names = [name for name in names if name in checksums]
        return [name for name in checksummed_names if _compute_checksum(model_directory / name) != checksums[name]]

    with ThreadPoolExecutor(max_workers=1) as executor:
        modified_names = executor.submit(find_modified_files)
        try:
            yield
        finally:
            _check_no_damaged_files(model_directory, modified_names.result(), "wrong checksum")


def load_verified_metadata(model_directory: Path, config: DetectorConfig) -> ModelMetadata:
    """Load `about.json`, and check that the files that it lists are safe to copy or upload.

    Raises:
        AllmError: If `about.json` is missing, disagrees with the checksums in `config`, or lists a symbolic link.
    """
    metadata_path = model_directory / METADATA_NAME
    if not metadata_path.exists():
        raise AllmError(
            f"{metadata_path} is missing, so the model's files cannot be distinguished from other files in its "
            "directory. Copy the model again."
        )
    metadata = ModelMetadata.load(model_directory)
    if config.checksums is not None:
        disputed_names = sorted(config.checksums.keys() ^ set(_select_checksummed_files(metadata.files)))
        if disputed_names:
            raise AllmError(
                f"{metadata_path} and {DETECTOR_CONFIG_NAME} list different files: "
                f"{format_truncated_list(disputed_names, max_count=3)}. Copy the model again."
            )
    for name in (*metadata.files, DETECTOR_CONFIG_NAME):
        _check_regular_file(model_directory, name)
    return metadata


def _select_checksummed_files(names: Collection[str]) -> list[str]:
    """Exclude the private files, which a user may delete, and the model card, which a push replaces."""
    return [name for name in names if not is_private_file(name) and name != MODEL_CARD_NAME]


def _compute_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with wrap_errors(f"Cannot read {path}", "Check its permissions.", OSError), path.open("rb", buffering=0) as file:
        buffer = memoryview(bytearray(min(CHUNK_BYTES, path.stat().st_size)))
        while byte_count := file.readinto(buffer):
            digest.update(buffer[:byte_count])
    return digest.hexdigest()


def _check_no_damaged_files(model_directory: Path, damaged_names: list[str], defect: str) -> None:
    if damaged_names:
        name_list = format_truncated_list(damaged_names, max_count=3)
        raise AllmError(f"The model in {model_directory} is damaged ({defect}: {name_list}). {_RESTORE_HINT}")


def _check_regular_file(model_directory: Path, name: str) -> None:
    """Reject a special file or a symbolic link, except the links of which the Hugging Face cache consists."""
    path = model_directory / name
    if not path.exists():
        return
    unresolved_path = model_directory.resolve() / name
    target = path.resolve()
    is_link = target != unresolved_path
    if not target.is_file() or (is_link and not (_is_in_hub_cache(unresolved_path) and _is_in_hub_cache(target))):
        raise AllmError(
            f"{path} is not a regular file in the model directory, so it is not copied or uploaded. "
            "If it is a symbolic link to a file of this model, replace it with that file."
        )


def _is_in_hub_cache(path: Path) -> bool:
    return path.is_relative_to(Path(constants.HF_HUB_CACHE).resolve())
