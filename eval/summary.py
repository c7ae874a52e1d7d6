"""The results of one evaluation task, and of a whole evaluation."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from allm.eval.breakdowns import compute_breakdowns, compute_confusion_matrix, find_worst_errors
from allm.eval.config import EvaluationConfig
from allm.eval.overlap import find_training_overlap
from allm.eval.prediction import Prediction, collect_fingerprints, collect_scores
from allm.eval.rationale_metrics import summarize_checks
from allm.eval.reply_metrics import summarize_replies
from allm.eval.swapped_classes import MODEL_REMEDY, describe_swapped_classes
from allm.eval.task import EvaluationTask
from allm.eval.verifiers import get_official_verifier
from allm.metrics.bootstrap import (
    MetricResults,
    ResamplingGroups,
    compare_metrics,
    compute_metrics,
    select_resampling_groups,
)
from allm.utils.formatting import format_count, format_truncated_list

RESAMPLING_COLUMNS = ("speaker", "source", "recording")  # in order of preference
SCORED_ONLY_METRICS = ("eer", "cllr", "accuracy", "macro_f1")
MAX_MODEL_WARNINGS = 5


@dataclass(frozen=True)
class TaskResult:
    """The result of one model on one dataset under one condition.

    Attributes:
        entry: This task's element of `results` in `metrics.json`.
        metrics: The metrics and their bootstrap resamples.
        groups: The groups that the bootstrap resampled.
        ids: The id of each trial.
        is_real: Whether each trial's label is real.
        scores: The score of each trial, with NaN for a missing score.
    """

    entry: dict[str, Any]
    metrics: MetricResults
    groups: ResamplingGroups
    ids: list[str]
    is_real: np.ndarray
    scores: np.ndarray

    def has_same_trials(self, other: TaskResult) -> bool:
        """Return whether `other` has the same dataset, condition, trial ids and labels."""
        return (
            self.entry["data"] == other.entry["data"]
            and self.entry["condition"] == other.entry["condition"]
            and self.ids == other.ids
            and np.array_equal(self.is_real, other.is_real)
        )


@dataclass(frozen=True)
class Evaluation:
    """The results of all tasks.

    Attributes:
        results: One result per model, dataset and condition, in that order.
        audits: The shortcut audit of each dataset, by `--data` value.
        settings: The `seed`, `max_seconds` and `filter` settings.
        conversations: The output of `summarize_conversations` for each model and dataset that has replies.
    """

    results: list[TaskResult]
    audits: dict[str, dict[str, Any]]
    settings: dict[str, Any]
    conversations: list[dict[str, Any]] = field(default_factory=list)

    @property
    def entries(self) -> list[dict[str, Any]]:
        """The `metrics.json` entry of each result."""
        return [result.entry for result in self.results]

    def compare_models(self) -> list[dict[str, Any]]:
        """Run the paired bootstrap test on each pair of models that was evaluated on the same trials."""
        comparisons = []
        for first, second in combinations(self.results, 2):
            if not first.has_same_trials(second):
                continue
            differences = compare_metrics(first.metrics, second.metrics)
            if differences:
                comparisons.append(
                    {
                        "models": [first.entry["model"], second.entry["model"]],
                        "names": [first.entry["model_name"], second.entry["model_name"]],
                        "data": first.entry["data"],
                        "data_name": first.entry["data_name"],
                        "condition": first.entry["condition"],
                        **differences,
                    }
                )
        return comparisons

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `metrics.json`."""
        return {
            "results": self.entries,
            "comparisons": self.compare_models(),
            "conversations": self.conversations,
            "audits": self.audits,
            "settings": self.settings,
        }


def summarize_task(
    config: EvaluationConfig, task: EvaluationTask, predictions: list[Prediction], official_file_name: str | None
) -> TaskResult:
    """Compute the metrics, breakdowns and warnings of `task`.

    A clip without a score counts as an error in every metric, so a model cannot improve its metrics by abstaining.

    Args:
        config: Provides the verifier and the bootstrap settings.
        task: The task, after inference.
        predictions: The prediction of each trial in `task.trials`.
        official_file_name: Name of the official score file, if one was written.
    """
    trials, columns = task.trials, task.trials.columns
    is_real = np.array(trials.is_real)
    labels = np.where(is_real, "real", "fake")
    verdicts = np.array([prediction.verdict for prediction in predictions])
    is_correct = verdicts == labels
    scores = collect_scores(predictions)
    is_scored = ~np.isnan(scores)
    num_failed = int((verdicts == "error").sum())

    groups = select_resampling_groups(is_real, {unit: columns.get(unit, ()) for unit in RESAMPLING_COLUMNS})
    verifier = config.verifier
    if verifier is None and {"challenge", "utterance"} <= columns.keys():
        verifier = get_official_verifier(columns["challenge"][0], columns["utterance"][0])
    metrics = compute_metrics(scores, is_real, is_correct, groups, verifier, config.num_resamples, config.seed)

    num_overlapping = None
    overlap_warnings: list[str] = []
    if task.training_fingerprints:
        fingerprints = collect_fingerprints(predictions)
        is_overlapping, overlap_warnings = find_training_overlap(trials.ids, fingerprints, task.training_fingerprints)
        num_overlapping = int(is_overlapping.sum())

    swap_warning = describe_swapped_classes(scores, is_real, MODEL_REMEDY)
    rationale_checks = None
    if task.explain:
        explanations = [prediction.explanation for prediction in predictions]
        rationale_checks = summarize_checks(explanations, task.rationale_file_name)

    entry = {
        "model": task.model,
        "model_name": task.model_name,
        "data": task.dataset.source,
        "data_name": task.dataset.name,
        "split": task.dataset.split,
        "condition": task.condition,
        "max_seconds": task.max_seconds,
        "score_file": task.score_file_name,
        "official_file": official_file_name,
        "clips": len(predictions),
        "scored": int(is_scored.sum()),
        "undetermined": int((~is_scored).sum()) - num_failed,
        "failed": num_failed,
        "coverage": float(is_scored.mean()),
        **metrics.to_dict(),
        "scored_only": _compute_scored_only_metrics(scores, is_real, is_correct),
        "heard": num_overlapping,
        "confusion": compute_confusion_matrix(labels.tolist(), verdicts.tolist(), ("real", "fake")),
        "kinds": _compute_subtype_confusion(task, predictions),
        "breakdowns": compute_breakdowns(columns, scores, is_real, is_correct),
        "explanations": rationale_checks,
        "worst_errors": find_worst_errors(trials, scores, is_real, is_correct),
        "warnings": [
            *([swap_warning] if swap_warning else []),
            *_aggregate_model_warnings(task, predictions),
            *overlap_warnings,
            *_build_missing_score_warnings(task, predictions),
            *metrics.warnings,
        ],
    }
    return TaskResult(entry, metrics, groups, trials.ids, is_real, scores)


def summarize_conversations(task: EvaluationTask, predictions: list[Prediction]) -> dict[str, Any]:
    """Return the element of `conversations` in `metrics.json` for the replies in `predictions`."""
    replies = [reply for prediction in predictions for reply in prediction.replies]
    unanswered_count = sum(reply["reply"] is None for reply in replies)
    warnings = list(task.warnings)
    if unanswered_count:
        warnings.append(
            f"The model has no reply for {format_count(unanswered_count, 'turn')} of `messages`, each of which scores "
            "0. The clip is unscored or unreadable, or the model has no chat adapter."
        )
    return {
        "model": task.model,
        "model_name": task.model_name,
        "data": task.dataset.source,
        "data_name": task.dataset.name,
        "split": task.dataset.split,
        "file": task.reply_file_name,
        **summarize_replies(replies),
        "warnings": warnings,
    }


def _compute_scored_only_metrics(
    scores: np.ndarray, is_real: np.ndarray, is_correct: np.ndarray
) -> dict[str, float | None] | None:
    """Compute `SCORED_ONLY_METRICS` on the clips that have a score. Return None if all or no clips have one."""
    is_scored = ~np.isnan(scores)
    if is_scored.all() or not is_scored.any():
        return None
    groups = select_resampling_groups(is_real[is_scored], {})
    metrics = compute_metrics(scores[is_scored], is_real[is_scored], is_correct[is_scored], groups)
    return {name: metrics.values[name] for name in SCORED_ONLY_METRICS}


def _compute_subtype_confusion(task: EvaluationTask, predictions: list[Prediction]) -> dict[str, Any] | None:
    if task.detection_task.subtype_key is None:
        return None
    predicted_subtypes = [prediction.subtype for prediction in predictions]
    matrix = compute_confusion_matrix(task.trials.subtypes, predicted_subtypes, task.detection_task.subtypes)
    return {"key": task.detection_task.subtype_key, **matrix}


def _aggregate_model_warnings(task: EvaluationTask, predictions: list[Prediction]) -> list[str]:
    """Return the `MAX_MODEL_WARNINGS` most frequent warnings, with a clip count unless they apply to every clip."""
    num_clips = len(predictions)
    clip_counts = Counter(warning for prediction in predictions for warning in prediction.warnings)
    for warning in task.warnings:
        clip_counts[warning] = num_clips
    messages = [
        warning if count == num_clips else f"{count:,} of {num_clips:,} clips: {warning}"
        for warning, count in clip_counts.most_common(MAX_MODEL_WARNINGS)
    ]
    if len(clip_counts) > MAX_MODEL_WARNINGS:
        messages.append(
            f"Individual clips have {format_count(len(clip_counts) - MAX_MODEL_WARNINGS, 'other warning')}."
        )
    return messages


def _build_missing_score_warnings(task: EvaluationTask, predictions: list[Prediction]) -> list[str]:
    warnings = []
    for verdict, description in (("undetermined", "The verdict is undetermined"), ("error", "Scoring failed")):
        pairs = zip(task.trials.ids, predictions, strict=True)
        clip_ids = [clip_id for clip_id, prediction in pairs if prediction.verdict == verdict]
        if clip_ids:
            warnings.append(
                f"{description} for {len(clip_ids):,} of {format_count(len(predictions), 'clip')}, and each counts "
                f"as an error: {format_truncated_list(clip_ids, 3)}. See the note column of {task.score_file_name}."
            )
    return warnings
