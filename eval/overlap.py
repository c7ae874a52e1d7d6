"""Overlap between evaluation audio and the audio on which a model was trained or calibrated."""

import numpy as np

from allm.audio.fingerprint import find_matches
from allm.utils.formatting import format_count, format_truncated_list

SPLIT_DESCRIPTIONS = {"train": "training data", "validation": "validation data", "calibration": "calibration data"}


def find_training_overlap(
    ids: list[str], fingerprints: np.ndarray, training_fingerprints: dict[str, np.ndarray]
) -> tuple[np.ndarray, list[str]]:
    """Find the clips whose fingerprints match those stored with a model.

    Args:
        ids: The id of each clip.
        fingerprints: The fingerprint of each clip.
        training_fingerprints: The model's stored fingerprints, by split.

    Returns:
        A boolean mask of the matching clips, and a warning for each split with matches. A clip counts toward one
        split only, and `train` takes precedence.
    """
    is_overlapping = np.zeros(len(ids), bool)
    warnings = []
    for split in sorted(training_fingerprints, key=lambda split: split != "train"):
        is_new_match = (find_matches(fingerprints, training_fingerprints[split]) >= 0) & ~is_overlapping
        is_overlapping |= is_new_match
        matching_ids = [ids[index] for index in np.flatnonzero(is_new_match)]
        if matching_ids:
            description = SPLIT_DESCRIPTIONS.get(split, "training data")
            verb = "was" if len(matching_ids) == 1 else "were"
            warnings.append(
                f"{len(matching_ids):,} of {format_count(len(ids), 'clip')} {verb} in this model's {description}, "
                f"exactly or nearly, so its metrics are optimistic: {format_truncated_list(matching_ids, 3)}."
            )
    return is_overlapping, warnings
