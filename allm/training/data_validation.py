"""Decode all training audio once before training, to find unreadable files and compute fingerprints."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from datasets import Dataset, DatasetDict

from allm.audio.constants import SAMPLING_RATE
from allm.audio.fingerprint import EMPTY_FINGERPRINT, compute_fingerprint, read_head, stack_fingerprints
from allm.data.rows import get_column, get_row_audio, select_rows
from allm.errors import AllmError, AudioError
from allm.storage.fingerprints import FINGERPRINTS_NAME, save_fingerprints
from allm.utils.distributed import distributed_map
from allm.utils.logging import logger

MAX_LOGGED_ERRORS = 20
MIN_UNREADABLE_LIMIT = 2  # rows of one class in one split, so that one bad file does not stop a run on a small dataset


class InspectedRows(NamedTuple):
    """Readable rows, with the values that identify their audio.

    Attributes:
        rows: Rows with the schema of `allm.data.rows`.
        fingerprints: The audio fingerprints, of shape `(row_count, FINGERPRINT_BYTES)`.
        file_digests: The uint64 hash of the encoded file of each row. Segments of one file have the same hash.
    """

    rows: Dataset
    fingerprints: np.ndarray
    file_digests: np.ndarray

    def select(self, indices: np.ndarray) -> InspectedRows:
        """Return the rows at `indices`."""
        return InspectedRows(select_rows(self.rows, indices), self.fingerprints[indices], self.file_digests[indices])

    def select_non_null(self, column: str) -> InspectedRows:
        """Return the rows that have a value in `column`."""
        return self.select(np.flatnonzero([value is not None for value in get_column(self.rows, column)]))


class _RowInspection(NamedTuple):
    fingerprint: bytes = EMPTY_FINGERPRINT
    file_digest: int = 0
    error: str | None = None


def inspect_audio(
    data: DatasetDict, max_unreadable_fraction: float = 1.0
) -> tuple[dict[str, InspectedRows], dict[str, str]]:
    """Decode every row to its end, and drop the rows that fail. In a distributed run, every process must call this.

    Args:
        data: The splits to decode.
        max_unreadable_fraction: The fraction of each class in each split that may fail.

    Returns:
        The readable rows of each split, and the error message of each unreadable row by its id.

    Raises:
        AllmError: More than `max_unreadable_fraction` of a class, and more than `MIN_UNREADABLE_LIMIT` rows, fail.
    """
    splits = {}
    errors: dict[str, str] = {}
    inspect_row = partial(_inspect_row, cache(_hash_file))
    for split, rows in data.items():
        inspections = distributed_map(inspect_row, rows, f"Checking {split} audio")
        is_readable = np.array([not inspection.error for inspection in inspections], bool)
        row_ids = get_column(rows, "id")
        errors |= {row_ids[index]: inspection.error for index, inspection in enumerate(inspections) if inspection.error}
        _check_unreadable_fraction(split, rows, is_readable, max_unreadable_fraction, errors)
        fingerprints = stack_fingerprints(inspection.fingerprint for inspection in inspections)
        file_digests = np.array([inspection.file_digest for inspection in inspections], np.uint64)
        splits[split] = InspectedRows(rows, fingerprints, file_digests).select(np.flatnonzero(is_readable))
    if errors:
        logger.warning("%d rows cannot be read, and are excluded:\n%s", len(errors), _format_errors(errors))
    return splits, errors


def validate_audio(data: DatasetDict, model_directory: Path) -> None:
    """Log the unreadable rows of `data`, and save the fingerprints of the others in `model_directory`."""
    splits, _ = inspect_audio(data)
    save_fingerprints(model_directory / FINGERPRINTS_NAME, {name: split.fingerprints for name, split in splits.items()})


def _inspect_row(hash_file: Callable[[Path], int], row: Mapping[str, Any]) -> _RowInspection:
    try:
        chunks = get_row_audio(row).iter_chunks(SAMPLING_RATE)
        head = read_head(chunks)
        for _ in chunks:  # a file may be corrupt after its head
            pass
    except AudioError as error:
        return _RowInspection(error=str(error))
    content = row["audio"]["bytes"]
    file_digest = hash_file(Path(row["audio"]["path"])) if content is None else xxhash.xxh3_64_intdigest(content)
    return _RowInspection(compute_fingerprint(head), file_digest)


def _hash_file(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(hashlib.file_digest(file, xxhash.xxh3_64).digest())  # type: ignore[arg-type,unused-ignore]


def _check_unreadable_fraction(
    split: str, rows: Dataset, is_readable: np.ndarray, max_fraction: float, errors: dict[str, str]
) -> None:
    labels = np.array([label or "unlabeled" for label in get_column(rows, "label")])
    row_counts = Counter(labels)
    for label, unreadable_count in Counter(labels[~is_readable]).items():
        if unreadable_count > max(MIN_UNREADABLE_LIMIT, max_fraction * row_counts[label]):
            logger.warning("These rows cannot be read:\n%s", _format_errors(errors))
            raise AllmError(
                f"{unreadable_count} of the {row_counts[label]} {label} rows of the {split} split cannot be read. "
                f"Repair or remove the files, or raise --max_unreadable_fraction from {max_fraction:g}."
            )


def _format_errors(errors: dict[str, str]) -> str:
    lines = [f"  {row_id}: {error}" for row_id, error in list(errors.items())[:MAX_LOGGED_ERRORS]]
    if len(errors) > MAX_LOGGED_ERRORS:
        lines.append(f"  and {len(errors) - MAX_LOGGED_ERRORS} more")
    return "\n".join(lines)
