"""Find rows that contain the same audio: copies in any format, and overlapping segments of one file."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
lazy from scipy import signal, sparse
lazy from scipy.sparse.csgraph import connected_components

from allm.audio.constants import SAMPLING_RATE
from allm.audio.fingerprint import HEAD_SAMPLES, find_matches
from allm.data.rows import get_column, get_row_audio
from allm.errors import AllmError
from allm.training.data_validation import InspectedRows
from allm.utils.formatting import format_truncated_list

MIN_OVERLAP_SECONDS = 0.25  # adjacent segments of one file may overlap by their padding
MAX_COMPARED_PAIRS = 200
BLOCK_SAMPLES = SAMPLING_RATE // 4
# A copy differs from its original by less than this in every block (-20 dB). The output of a vocoder or a neural codec,
# and a partial fake, differ by more.
MAX_COPY_RESIDUAL_RATIO = 0.01

_SEGMENT_DTYPE = np.dtype([("file_digest", np.uint64), ("start", float), ("end", float), ("channel", float)])


def find_duplicates(queries: InspectedRows, references: InspectedRows) -> np.ndarray:
    """Return, for each row of `queries`, the index of a row of `references` that shares audio with it, or -1."""
    return _match_rows(
        queries.fingerprints, _list_segments(queries), references.fingerprints, _list_segments(references)
    )


def group_duplicates(split: InspectedRows) -> np.ndarray:
    """Return a group id for each row. Rows that share audio or a `recording` have the same id."""
    row_count = len(split.rows)
    indices = np.arange(row_count)
    segments = _list_segments(split)
    _, first_indices, recording_ids = np.unique(
        get_column(split.rows, "recording"), return_index=True, return_inverse=True
    )
    edges = [np.stack([indices, first_indices[recording_ids]])]
    # A row would match itself, so two halves are compared. Any two rows are in different halves for some bit.
    for bit in range((row_count - 1).bit_length()):
        is_query = (indices >> bit & 1).astype(bool)
        matches = _match_rows(
            split.fingerprints[is_query], segments[is_query], split.fingerprints[~is_query], segments[~is_query]
        )
        edges.append(np.stack([indices[is_query], indices[~is_query][matches]])[:, matches >= 0])
    coordinates = np.concatenate(edges, axis=1)
    graph = sparse.coo_array((np.ones(coordinates.shape[1]), coordinates), (row_count, row_count))
    _, group_ids = connected_components(graph, directed=False)
    return group_ids


def check_label_conflicts(splits: Sequence[InspectedRows]) -> None:
    """Raise `AllmError` if a fake row is a copy of a real row, in the same split or another.

    A fingerprint also matches a resynthesis that preserves the phase, and a fake that shares only its start with a real
    recording. Those are valid fakes, so the waveforms of the `MAX_COMPARED_PAIRS` closest matches decide.
    """
    locations = [(split.rows, index) for split in splits for index in range(len(split.rows))]
    fingerprints = np.concatenate([split.fingerprints for split in splits])
    labels = np.concatenate([get_column(split.rows, "label") for split in splits])
    real_indices, fake_indices = np.flatnonzero(labels == "real"), np.flatnonzero(labels == "fake")
    matches = find_matches(fingerprints[fake_indices], fingerprints[real_indices])
    pairs = np.stack([real_indices[matches], fake_indices], axis=1)[matches >= 0]
    distances = np.bitwise_count(fingerprints[pairs[:, 0]] ^ fingerprints[pairs[:, 1]]).sum(axis=1)

    conflicts = []
    for pair in pairs[np.argsort(distances, kind="stable")[:MAX_COMPARED_PAIRS]]:
        real_row, fake_row = (rows[index] for rows, index in map(locations.__getitem__, pair))
        if is_waveform_copy(get_row_audio(real_row).read(SAMPLING_RATE), get_row_audio(fake_row).read(SAMPLING_RATE)):
            conflicts.append(f"{real_row['id']} = {fake_row['id']}")
    if conflicts:
        raise AllmError(
            f"The same audio is labeled both real and fake: {format_truncated_list(conflicts, 3)}. "
            "Correct or remove those rows; `allm audit --json` lists all similar pairs."
        )


def is_waveform_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two 16 kHz waveforms differ only by a gain, a delay, silence at the ends and slight noise."""
    first_head, second_head = first[:HEAD_SAMPLES], second[:HEAD_SAMPLES]
    delay = int(np.abs(signal.correlate(first_head, second_head)).argmax()) - (len(second_head) - 1)
    first, second = np.pad(first, (max(-delay, 0), 0)), np.pad(second, (max(delay, 0), 0))
    block_count = max(len(first), len(second)) // BLOCK_SAMPLES + 1
    first, second = (np.pad(samples, (0, block_count * BLOCK_SAMPLES - len(samples))) for samples in (first, second))

    residual = first - second * (first @ second) / (second @ second)
    residual_energies = np.square(residual).reshape(block_count, -1).sum(axis=1)
    energies = np.square(first).reshape(block_count, -1).sum(axis=1)
    return bool(np.all(residual_energies <= MAX_COPY_RESIDUAL_RATIO * np.maximum(energies, energies.mean())))


def _list_segments(split: InspectedRows) -> np.ndarray:
    """Return the file and the time range of each row. A `channel` of NaN means all channels."""
    segments = np.empty(len(split.rows), _SEGMENT_DTYPE)
    segments["file_digest"] = split.file_digests
    for name, default in (("start", 0.0), ("end", np.inf), ("channel", np.nan)):
        segments[name] = [default if value is None else value for value in get_column(split.rows, name)]
    return segments


def _match_rows(
    query_fingerprints: np.ndarray,
    query_segments: np.ndarray,
    reference_fingerprints: np.ndarray,
    reference_segments: np.ndarray,
) -> np.ndarray:
    matches = find_matches(query_fingerprints, reference_fingerprints)
    query_digests, reference_digests = query_segments["file_digest"], reference_segments["file_digest"]
    index_lists = defaultdict(list)
    for index in np.flatnonzero(np.isin(reference_digests, query_digests)):
        index_lists[reference_digests[index]].append(index)
    indices_by_digest = {digest: np.array(indices) for digest, indices in index_lists.items()}

    for index in np.flatnonzero((matches < 0) & np.isin(query_digests, reference_digests)):
        query = query_segments[index]
        candidate_indices = indices_by_digest[query["file_digest"]]
        candidates = reference_segments[candidate_indices]
        overlaps = np.minimum(candidates["end"], query["end"]) - np.maximum(candidates["start"], query["start"])
        is_other_channel = np.abs(candidates["channel"] - query["channel"]) > 0
        overlapping_indices = candidate_indices[(overlaps > MIN_OVERLAP_SECONDS) & ~is_other_channel]
        if len(overlapping_indices):
            matches[index] = overlapping_indices[0]
    return matches
