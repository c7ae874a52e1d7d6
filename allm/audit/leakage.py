"""Leakage between splits, and audio that has conflicting labels."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from datasets import DatasetDict

from allm.audio.fingerprint import find_matches
from allm.data.rows import get_column
from allm.utils.formatting import format_count, format_truncated_list

GROUP_COLUMNS = ("speaker", "recording")


@dataclass
class LeakageReport:
    """The result of `find_leakage`.

    Attributes:
        duplicates: The `splits` and `ids` of each pair of matching clips in different splits.
        shared_groups: The `column`, `splits` and `values` of speakers or recordings that occur in two splits.
        label_conflicts: The `[real_id, fake_id]` of each pair of matching clips with different labels.
        warnings: A message for each kind of finding.
    """

    duplicates: list[dict[str, Any]] = field(default_factory=list)
    shared_groups: list[dict[str, Any]] = field(default_factory=list)
    label_conflicts: list[list[str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_leakage(dataset: DatasetDict, ids: np.ndarray, fingerprints: np.ndarray, is_real: np.ndarray) -> LeakageReport:
    """Find audio, speakers and recordings that occur in two splits, and audio that has both labels.

    Args:
        dataset: The labeled splits.
        ids: The id of each row, with all splits concatenated in the order of `dataset`.
        fingerprints: The fingerprint of each row, in the same order.
        is_real: Whether each row's label is real, in the same order.
    """
    split_slices, offset = {}, 0
    for split, rows in dataset.items():
        split_slices[split] = slice(offset, offset + len(rows))
        offset += len(rows)

    report = LeakageReport()
    for first, second in combinations(dataset, 2):
        id_pairs = _match_clips(ids, fingerprints, split_slices[first], split_slices[second])
        if id_pairs:
            report.duplicates.extend({"splits": [first, second], "ids": id_pair} for id_pair in id_pairs)
            report.warnings.append(
                f"Identical or near-duplicate audio is in {first} and {second}, {_format_pairs(id_pairs)}."
            )
        for column in GROUP_COLUMNS:
            shared_values = set(get_column(dataset[first], column)) & set(get_column(dataset[second], column))
            values = sorted(shared_values - {None})
            if values:
                report.shared_groups.append({"column": column, "splits": [first, second], "values": values})
                report.warnings.append(
                    f"{first} and {second} share {format_count(len(values), column)}: {format_truncated_list(values)}."
                )

    report.label_conflicts = _match_clips(ids, fingerprints, is_real, ~is_real)
    if report.label_conflicts:
        report.warnings.append(
            f"Identical or near-duplicate audio is labeled both real and fake, {_format_pairs(report.label_conflicts)}."
        )
    return report


def _match_clips(
    ids: np.ndarray, fingerprints: np.ndarray, references: slice | np.ndarray, queries: slice | np.ndarray
) -> list[list[str]]:
    """Return `[reference_id, query_id]` for each row in `queries` that matches a row in `references`."""
    reference_ids, query_ids = ids[references], ids[queries]
    matches = find_matches(fingerprints[queries], fingerprints[references])
    return [[reference_ids[matches[index]], query_ids[index]] for index in np.flatnonzero(matches >= 0)]


def _format_pairs(id_pairs: list[list[str]]) -> str:
    examples = format_truncated_list([" = ".join(id_pair) for id_pair in id_pairs], 3)
    return f"{format_count(len(id_pairs), 'time')}: {examples}"
