"""Reading and joining score files and key files. This module imports neither torch nor `datasets`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from allm.data.corpora.asvspoof2021 import filter_by_phase
from allm.data.corpora.protocols import PROTOCOL_DESCRIPTION, PROTOCOL_LAYOUTS, normalize_protocol
from allm.data.parsing import find_columns, normalize_unicode, parse_label, parse_label_map
from allm.data.table import RawTable, read_headerless_table, read_table_with_header
from allm.errors import AllmError
from allm.utils.formatting import format_count, format_truncated_list

SEPARATORS = ",\t;| "
# The columns of a file without a header, by field count.
SCORE_LAYOUTS = {2: "utterance score", 4: "utterance generator label score"}
KEY_LAYOUTS = {2: "utterance label", **PROTOCOL_LAYOUTS}
SCORE_FORMAT_DESCRIPTION = "`utterance score`, `utterance attack label score`, or a header such as `filename cm-score`"
KEY_FORMAT_DESCRIPTION = f"`utterance label`, {PROTOCOL_DESCRIPTION}, or a header such as `filename cm-label`"
UNSCORED_VERDICTS = ("undetermined", "error")  # `allm eval` writes these with an empty score


@dataclass(frozen=True)
class TrialKey:
    """The ground truth of a set of trials.

    Attributes:
        table: The rows of the selected phase.
        ids: The id of each row of `table`.
        is_real: Whether each row's label is real.
        all_phase_ids: The ids of the rows of every phase.
    """

    table: RawTable
    ids: list[str]
    is_real: np.ndarray
    all_phase_ids: list[str]

    def get_column(self, name: str) -> Sequence[str]:
        """Return the values of the column `name` or of its alias, or an empty list if there is no such column."""
        source_name = find_columns(list(self.table.columns)).get(name, name)
        if source_name not in self.table.columns:
            return []
        return self.table.parse_column(source_name, normalize_unicode)


def read_score_file(path: Path) -> RawTable:
    """Read a score file that has a header, or one of the layouts in `SCORE_LAYOUTS`."""
    table = read_table_with_header(path, {"path", "score"}, {"utterance", "score"}, separators=SEPARATORS)
    if table is not None:
        return table
    return read_headerless_table(path, SCORE_LAYOUTS, SCORE_FORMAT_DESCRIPTION)


def read_key_file(path: Path) -> RawTable:
    """Read a key file that has a header, or one of the layouts in `KEY_LAYOUTS`."""
    table = read_table_with_header(path, {"path", "label"}, {"utterance", "label"}, separators=SEPARATORS)
    if table is not None:
        return table
    table = read_headerless_table(path, KEY_LAYOUTS, KEY_FORMAT_DESCRIPTION)
    return normalize_protocol(table) if "speaker" in table.columns else table


def build_trial_key(table: RawTable, label_map: str | None, phase: str) -> TrialKey:
    """Parse the ids and labels of a key file, or of a score file that has labels.

    Args:
        table: The rows of the file.
        label_map: The value of `--label_map`.
        phase: The ASVspoof 2021 phase to select, if `table` has phases.

    Raises:
        AllmError: If `table` has no label column, or has an invalid label or a duplicate id.
    """
    source_names = find_columns(list(table.columns))
    if "label" not in source_names:
        raise AllmError(f"{table.origin} has no label column. Pass the key file too: allm metrics SCORES KEY.")
    all_phase_ids = _parse_ids(table)
    phase_table = filter_by_phase(table, phase)
    label_parser = partial(parse_label, label_map=parse_label_map(label_map))
    labels = phase_table.parse_column(source_names["label"], label_parser)
    ids = all_phase_ids if phase_table is table else _parse_ids(phase_table)
    return TrialKey(phase_table, ids, np.array(labels) == "real", all_phase_ids)


def join_scores(score_table: RawTable, key: TrialKey) -> tuple[np.ndarray, list[str] | None]:
    """Align the rows of `score_table` with `key.ids`.

    Returns:
        The score of each trial, with NaN for a verdict in `UNSCORED_VERDICTS`; and the verdict of each trial, or
        None if `score_table` has no verdict column in the format of `allm eval`.

    Raises:
        AllmError: If a trial is missing, duplicated or not in the key, or if a score is not a finite number.
    """
    score_ids, expected_ids, allowed_ids = _parse_ids(score_table), key.ids, key.all_phase_ids
    if set(score_ids).isdisjoint(allowed_ids):  # one file has paths, and the other has utterance names
        stem_lists = [list(map(_get_file_stem, ids)) for ids in (score_ids, expected_ids, allowed_ids)]
        if all(len(set(stems)) == len(stems) for stems in stem_lists):
            score_ids, expected_ids, allowed_ids = stem_lists

    row_by_id = {trial_id: index for index, trial_id in enumerate(score_ids)}
    allowed_id_set = set(allowed_ids)
    missing_ids = [trial_id for trial_id in expected_ids if trial_id not in row_by_id]
    unexpected_ids = [trial_id for trial_id in score_ids if trial_id not in allowed_id_set]
    mismatches = []
    if missing_ids:
        mismatches.append(
            f"has no score for {len(missing_ids):,} of the {format_count(len(expected_ids), 'trial')} "
            f"({format_truncated_list(missing_ids)})"
        )
    if unexpected_ids:
        mismatches.append(
            f"has scores for {format_count(len(unexpected_ids), 'trial')} that the key does not list "
            f"({format_truncated_list(unexpected_ids)})"
        )
    if mismatches:
        raise AllmError(f"{score_table.origin} {', and '.join(mismatches)}. Pass the key of exactly these trials.")

    row_indices = [row_by_id[trial_id] for trial_id in expected_ids]
    verdicts = _parse_verdicts(score_table)
    scores = parse_scores(score_table, score_ids, verdicts)[row_indices]
    return scores, verdicts and [verdicts[index] for index in row_indices]


def parse_scores(table: RawTable, ids: Sequence[str], verdicts: list[str] | None = None) -> np.ndarray:
    """Parse the score column of `table`. A comma is a decimal separator if no score contains a period.

    Args:
        table: The rows of a score file.
        ids: The id of each row, for error messages.
        verdicts: The verdict of each row. An empty score with a verdict in `UNSCORED_VERDICTS` becomes NaN.

    Raises:
        AllmError: If any other score is not a finite number, or the commas could be thousands separators.
    """
    texts = table.columns[find_columns(list(table.columns))["score"]]
    texts_with_comma = [text.strip() for text in texts if "," in text]
    if texts_with_comma and not any("." in text for text in texts):
        if all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text) for text in texts_with_comma):
            raise AllmError(
                f"{table.origin}: the comma in the score {texts_with_comma[0]} could separate thousands or decimals. "
                "Use a period as the decimal separator."
            )
        texts = [text.replace(",", ".") for text in texts]

    scores = np.fromiter(map(parse_float, texts), float, len(texts))
    invalid_indices = []
    for index in np.flatnonzero(~np.isfinite(scores)).tolist():
        is_unscored = verdicts and verdicts[index] in UNSCORED_VERDICTS and not texts[index].strip()
        if not is_unscored:
            invalid_indices.append(index)
    if invalid_indices:
        examples = format_truncated_list([f"{ids[index]} has {texts[index]!r}" for index in invalid_indices])
        raise AllmError(
            f"{table.format_location(invalid_indices[0])}: every score must be a finite number, but {examples}. "
            "Score these trials again."
        )
    return scores


def parse_float(text: str) -> float:
    """Parse `text`, which may have a Unicode minus sign. Return NaN if it is not a number."""
    try:
        return float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def _parse_verdicts(table: RawTable) -> list[str] | None:
    if "verdict" not in table.columns:
        return None
    verdicts = table.parse_column("verdict", str.casefold)
    # Another tool's `verdict` column can have other values, and is then ignored.
    return verdicts if set(verdicts) <= {"real", "fake", *UNSCORED_VERDICTS} else None


def _parse_ids(table: RawTable) -> list[str]:
    source_names = find_columns(list(table.columns))
    ids = table.parse_column(source_names.get("path") or source_names["utterance"], _normalize_id)
    if len(set(ids)) < len(ids):
        duplicate_ids = [trial_id for trial_id, count in Counter(ids).items() if count > 1]
        raise AllmError(
            f"{table.origin} repeats {len(duplicate_ids):,} of its trials: {format_truncated_list(duplicate_ids)}. "
            "Keep one row per trial."
        )
    return ids


def _normalize_id(text: str) -> str:
    if not text:
        raise ValueError("the trial id is missing")
    return normalize_unicode(text).replace("\\", "/").removeprefix("./")


def _get_file_stem(path: str) -> str:
    file_name = path.rpartition("/")[2]
    return re.sub(r"\.[A-Za-z]\w{1,3}$", "", file_name)
