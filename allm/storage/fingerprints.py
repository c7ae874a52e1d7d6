"""The fingerprints of a model's training audio, which evaluation uses to detect train/test overlap."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from allm.audio.fingerprint import FINGERPRINT_BYTES
from allm.utils.error_handling import wrap_errors

FINGERPRINTS_NAME = "heard.safetensors"


def save_fingerprints(path: Path, fingerprints_by_split: Mapping[str, np.ndarray]) -> None:
    """Write one uint8 array of shape `(count, FINGERPRINT_BYTES)` for each split."""
    path.write_bytes(save(dict(fingerprints_by_split)))


def load_fingerprints(model_directory: Path) -> dict[str, np.ndarray]:
    """Load and concatenate by split all fingerprints under `model_directory`, including those of ensemble members.

    Raises:
        AllmError: If a fingerprint file is damaged.
    """
    file_contents = []
    for path in sorted(model_directory.rglob("heard.*")):
        if path.suffix != ".safetensors":
            continue
        with wrap_errors(f"{path} is damaged", "Copy it again, or delete it.", SafetensorError, OSError, ValueError):
            arrays = load_file(path)
            file_contents.append({split: array.reshape(-1, FINGERPRINT_BYTES) for split, array in arrays.items()})
    return merge_fingerprints(*file_contents)


def merge_fingerprints(*collections: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Concatenate the fingerprints of several models or datasets by split."""
    arrays_by_split = defaultdict(list)
    for fingerprints_by_split in collections:
        for split, fingerprints in fingerprints_by_split.items():
            arrays_by_split[split].append(fingerprints)
    return {split: np.concatenate(arrays) for split, arrays in arrays_by_split.items()}
