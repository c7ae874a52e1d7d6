"""The per-trial output files of an evaluation task. Each file is written atomically."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from allm.eval.prediction import Prediction, collect_scores
from allm.eval.task import EvaluationTask, TrialTable
from allm.metrics.bootstrap import ResamplingGroups
from allm.metrics.detection import impute_missing_scores
from allm.utils.atomic import write_atomically

SCORE_FILE_HEADER = ("filename", "cm-score", "cm-label", "verdict", "note", "group")
FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates a cell that starts with one of these


def write_score_file(path: Path, trials: TrialTable, predictions: list[Prediction], groups: ResamplingGroups) -> None:
    """Write the ASVspoof 5 columns, plus those from which `allm metrics` reproduces the metrics and intervals."""
    file_names = map(_escape_path, trials.ids)
    labels = map(_get_protocol_label, trials.is_real)
    columns = zip(file_names, predictions, labels, groups.group_ids.tolist(), strict=True)
    rows = (
        (file_name, prediction.score, label, prediction.verdict, _escape_formula(prediction.note or ""), group_id)
        for file_name, prediction, label, group_id in columns
    )
    _write_rows(path, rows, "\t", SCORE_FILE_HEADER)


def write_rationale_file(path: Path, trials: TrialTable, predictions: list[Prediction]) -> None:
    """Write one JSON line per trial, with its id, verdict, score and checked explanation."""
    with _open_output_file(path) as file:
        for trial_id, prediction in zip(trials.ids, predictions, strict=True):
            row = {"id": trial_id, "verdict": prediction.verdict, "score": prediction.score}
            file.write(json.dumps(row | (prediction.explanation or {})) + "\n")


def write_reply_file(path: Path, trials: TrialTable, predictions: list[Prediction]) -> None:
    """Write one JSON line per reply, with its trial's id, the question and the grades."""
    with _open_output_file(path) as file:
        for trial_id, prediction in zip(trials.ids, predictions, strict=True):
            for reply in prediction.replies:
                file.write(json.dumps({"id": trial_id, **reply}) + "\n")


def write_official_file(output_directory: Path, task: EvaluationTask, predictions: list[Prediction]) -> str:
    """Write the scores in the format of the dataset's challenge, or in ASVspoof 5's format with a key file.

    The challenges' scripts require a number in every row, so missing scores are imputed as errors.

    Returns:
        The name of the score file.
    """
    trials = task.trials
    scores = impute_missing_scores(collect_scores(predictions), np.array(trials.is_real)).tolist()
    labels = [_get_protocol_label(is_real) for is_real in trials.is_real]
    challenge = trials.columns.get("challenge", [""])[0]
    trial_ids = trials.columns["utterance"] if challenge and "utterance" in trials.columns else trials.ids
    names = [_escape_path(trial_id) for trial_id in trial_ids]

    path = output_directory / f"{task.file_stem}.official.txt"
    if challenge == "asvspoof2021":
        _write_rows(path, zip(names, scores, strict=True), " ")
    elif challenge in ("asvspoof2019", "partialspoof"):
        attacks = [attack or "-" for attack in trials.columns["generator"]]
        _write_rows(path, zip(names, attacks, labels, scores, strict=True), " ")
    else:
        path = path.with_suffix(".tsv")
        key_path = output_directory / f"{task.file_stem}.official-key.tsv"
        _write_rows(path, zip(names, scores, strict=True), "\t", ("filename", "cm-score"))
        _write_rows(key_path, zip(names, labels, strict=True), "\t", ("filename", "cm-label"))
    return path.name


def _get_protocol_label(is_real: bool) -> str:
    return "bonafide" if is_real else "spoof"


def _escape_formula(text: str, prefix: str = "'") -> str:
    return prefix + text if text.lstrip().startswith(FORMULA_PREFIXES) else text


def _escape_path(path: str) -> str:
    return _escape_formula(path, "./")  # this prefix keeps the path valid


def _write_rows(path: Path, rows: Iterable[Sequence[Any]], delimiter: str, header: Sequence[str] = ()) -> None:
    with _open_output_file(path) as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        if header:
            writer.writerow(header)
        writer.writerows(rows)


@contextmanager
def _open_output_file(path: Path) -> Iterator[TextIO]:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file
