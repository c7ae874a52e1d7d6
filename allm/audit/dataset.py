"""The full audit of a dataset, as `allm audit` runs it."""

from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
from datasets import DatasetDict

from allm.audio.fingerprint import stack_fingerprints
from allm.audit.features import extract_dataset_features
from allm.audit.leakage import find_leakage
from allm.audit.shortcuts import build_shortcut_warnings, find_shortcuts, list_shortcuts
from allm.data.rows import get_column
from allm.utils.formatting import format_count, format_truncated_list

ALL_SPLITS = "all splits"


def audit_dataset(dataset: DatasetDict, seed: int = 0) -> dict[str, Any]:
    """Test each split and their union for shortcuts, and search for leakage between the splits.

    Args:
        dataset: The labeled splits.
        seed: Random seed of the shortcut tests.

    Returns:
        The JSON-serializable report that `allm audit --json` prints.
    """
    clips_by_split, is_real_by_split = {}, {}
    for split, rows in dataset.items():
        clips_by_split[split] = extract_dataset_features(rows, f"Analyzing {split} audio")
        is_real_by_split[split] = np.array(get_column(rows, "label")) == "real"
    ids = list(chain.from_iterable(get_column(rows, "id") for rows in dataset.values()))
    clips = list(chain.from_iterable(clips_by_split.values()))
    is_real = np.concatenate(list(is_real_by_split.values()))
    if len(dataset) > 1:
        clips_by_split[ALL_SPLITS], is_real_by_split[ALL_SPLITS] = clips, is_real

    shortcut_reports = {
        split: find_shortcuts(split_clips, is_real_by_split[split], seed, num_subsets=len(clips_by_split))
        for split, split_clips in clips_by_split.items()
    }
    fingerprints = stack_fingerprints(clip.fingerprint for clip in clips)
    leakage = find_leakage(dataset, np.array(ids, object), fingerprints, is_real)

    warnings = build_shortcut_warnings(shortcut_reports) + leakage.warnings
    id_counts = Counter(ids)  # an id is unique only within its split
    splits = [split for split, rows in dataset.items() for _ in range(len(rows))]
    errors = {
        clip_id if id_counts[clip_id] == 1 else f"{clip_id} ({split})": clip.error
        for clip_id, split, clip in zip(ids, splits, clips, strict=True)
        if clip.error
    }
    if errors:
        examples = format_truncated_list(list(errors))
        warnings.append(f"{len(errors):,} of {format_count(len(ids), 'clip')} cannot be read: {examples}.")
    return {
        "shortcuts": list_shortcuts(shortcut_reports),
        "duplicates": leakage.duplicates,
        "shared": leakage.shared_groups,
        "under_both_labels": leakage.label_conflicts,
        "failed": errors,
        "splits": shortcut_reports,
        "warnings": warnings,
    }
