"""Evaluation of detectors on labeled datasets, in one or several processes.

Processes never synchronize, so no timeout can occur. Each process writes the predictions of its shard to the
prediction caches, and a process that then finds every cache complete writes the results.
"""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TypeIs

import numpy as np
from datasets import Dataset

from allm.audit.sampling import AuditSample
from allm.data.loading import load_dataset
from allm.data.parsing import build_short_names
from allm.data.rows import Trial, get_column, iter_trials, select_rows
from allm.data.splits import select_evaluation_split
from allm.detector import Detector
from allm.errors import AllmError
from allm.eval.conditions import CLEAN
from allm.eval.config import EvaluationConfig
from allm.eval.output_files import write_official_file, write_rationale_file, write_reply_file, write_score_file
from allm.eval.prediction import Prediction, predict_trials
from allm.eval.prediction_cache import PredictionCache, compute_model_key
from allm.eval.report.rendering import write_reports
from allm.eval.summary import Evaluation, TaskResult, summarize_conversations, summarize_task
from allm.eval.task import EvaluationDataset, EvaluationTask, TrialTable
from allm.scoring.postprocessing import DEMO_WARNING
from allm.storage.fingerprints import load_fingerprints
from allm.storage.resolve import resolve_model_directory
from allm.utils.atomic import create_output_directory, wrap_write_errors
from allm.utils.distributed import get_rank_and_world_size
from allm.utils.formatting import format_count
from allm.utils.hub import is_hub_id
from allm.utils.logging import logger, track_progress
lazy from allm.audio_llm.detector import AudioLLMDetector
lazy from allm.eval.clip_explanation import ClipExplainer

DEMO_DATASET_NAME = "the embedded demo set"
DETECTOR_DATASET_NAME = "the detector's own data"
UNSUPPORTED_DETECTOR_WARNING = "--explain is ignored for this model: only an audio LLM's rationales can be checked."


def evaluate_detectors(
    config: EvaluationConfig, detector_loader: Callable[[str], Detector] | None = None
) -> Evaluation | None:
    """Evaluate every model on every dataset under every condition, and write the score files and reports.

    Args:
        config: The evaluation settings.
        detector_loader: Loads an element of `config.models`. By default `config.load_detector`.

    Returns:
        The results, or None in a distributed launch if another process writes them.

    Raises:
        AllmError: If a model or dataset cannot be loaded, or `config.output_directory` is not writable.
    """
    detector_loader = detector_loader or config.load_detector
    runtime = config.describe_runtime()
    for model in config.models:  # report a mistyped path before any inference
        if not is_hub_id(model):
            resolve_model_directory(model)
    rank, world_size = get_rank_and_world_size()

    tasks: list[EvaluationTask] = []
    dataset_cache: dict[Hashable, list[EvaluationDataset]] = {}
    with wrap_write_errors(config.output_directory):
        for model, model_name in zip(config.models, build_short_names(config.models), strict=True):
            # The detector is not bound to a variable, so it is freed before the next one is loaded.
            tasks += _run_model_tasks(config, detector_loader(model), model, model_name, runtime, dataset_cache)
        if rank and not any(task.num_new_predictions for task in tasks):
            return None
        if world_size > 1 and not all(task.cache.load_predictions(task.trials.cache_keys) for task in tasks):
            logger.info("Process %d has scored its shard. The last process to finish writes the results.", rank)
            return None

        results, conversations = [], []
        for task in tasks:
            predictions = _load_predictions(task)
            if any(prediction.replies for prediction in predictions):
                write_reply_file(config.output_directory / task.reply_file_name, task.trials, predictions)
                conversations.append(summarize_conversations(task, predictions))
            if task.has_detector and any(task.trials.labels):
                results.append(_finalize_task(config, task, predictions))
        tasks = [task for task in tasks if task.has_detector]
        audit_samples = {task.dataset.source: task.dataset.audit_sample for task in tasks if task.dataset.audit_sample}
        audits = {source: sample.run_audit() for source, sample in audit_samples.items()}
        settings = {"seed": config.seed, "max_seconds": config.max_seconds, "filter": config.data.filter}
        evaluation = Evaluation(results, audits, settings, conversations)
        write_reports(config.output_directory, evaluation)
    return evaluation


def _run_model_tasks(
    config: EvaluationConfig,
    detector: Detector,
    model: str,
    model_name: str,
    runtime: str,
    dataset_cache: dict[Hashable, list[EvaluationDataset]],
) -> list[EvaluationTask]:
    """Create the tasks of one model, and run inference on this process's shard of each."""
    explains = config.explain and _is_audio_llm(detector)
    has_detector = not _is_audio_llm(detector) or detector.model.config.has_detector
    if not has_detector and not explains:
        raise AllmError(f"{model} was trained without real and fake labels. Pass --explain to score its replies.")

    # Detectors that load data identically share the datasets. All of them are loaded first, so that a missing
    # download is reported before any inference.
    loader_key = detector.load_dataset.__func__, detector.task.requires_labels, explains  # type: ignore[attr-defined]
    if loader_key not in dataset_cache:
        dataset_cache[loader_key] = _load_datasets(config, detector, keep_conversations=explains)
    create_output_directory(config.output_directory)

    model_key = compute_model_key(detector)
    training_fingerprints = load_fingerprints(detector.folder)
    warnings = [DEMO_WARNING] if detector.config.demo else []
    if config.explain and not explains:
        warnings.append(UNSUPPORTED_DETECTOR_WARNING)

    tasks = []
    for dataset, condition in product(dataset_cache[loader_key], config.conditions):
        if condition != CLEAN and not (has_detector and any(get_column(dataset.rows, "label"))):
            continue
        if not has_detector and not (
            "messages" in dataset.rows.column_names and any(get_column(dataset.rows, "messages"))
        ):
            raise AllmError(
                f"{model} was trained without real and fake labels, and the {dataset.split} split of {dataset.source} "
                "has no conversations. Pass --data with `messages`, or with `question` and `answer` columns."
            )
        stem_parts = [model_name]
        if len(config.data.data) > 1:
            stem_parts.append(dataset.name)
        if condition != CLEAN:
            stem_parts.append(condition)
        explain = explains and condition == CLEAN
        key_parts: list[object] = [model_key, dataset.source, condition, config.max_seconds, config.seed, runtime]
        key_parts.append(config.data.label_map)
        if explain:  # a clip's held-out questions depend on the other clips
            key_parts.append(get_column(dataset.rows, "id"))
        task = EvaluationTask(
            model=model,
            model_name=model_name,
            dataset=dataset,
            condition=condition,
            max_seconds=config.max_seconds or detector.max_seconds,
            file_stem=".".join(stem_parts),
            detection_task=detector.task,
            warnings=warnings,
            training_fingerprints=training_fingerprints if condition == CLEAN else {},
            cache=PredictionCache(config.output_directory, key_parts),
            explain=explain,
            has_detector=has_detector,
            trials=TrialTable.from_column_names(dataset.rows.column_names),
        )
        _run_inference(config, detector, task)
        tasks.append(task)
    return tasks


def _is_audio_llm(detector: Detector) -> TypeIs[AudioLLMDetector]:
    """Return whether `detector` is an audio LLM, without importing the audio LLM's modules."""
    return detector.config.detector_type == "allm"


def _load_datasets(config: EvaluationConfig, detector: Detector, keep_conversations: bool) -> list[EvaluationDataset]:
    """Load each dataset of `config.data` separately, or the detector's default data if none is named."""

    def load_split(sources: list[str]) -> tuple[str, Dataset, AuditSample | None]:
        # The official score file of ASVspoof 2021 covers every phase.
        options = replace(config.data, data=sources, phase="all" if config.official else config.data.phase)
        splits = (
            load_dataset(options, keep_conversations=True) if keep_conversations else detector.load_dataset(options)
        )
        split, rows = select_evaluation_split(splits, config.split)
        if sources and not _has_existing_audio(rows):
            raise AllmError(
                f"{sources[0]} lists {format_count(len(rows), 'clip')} in its {split} split, and none of the "
                f"files exists. The first expected file is {rows[0]['audio']['path']}."
            )
        labeled_rows = select_rows(rows, np.flatnonzero(get_column(rows, "label"))) if keep_conversations else rows
        is_audited = detector.task.requires_labels and len(labeled_rows)
        return split, rows, AuditSample(labeled_rows, config.seed) if is_audited else None

    sources = config.data.data
    if not sources:
        name = DEMO_DATASET_NAME if detector.is_demo(config.data) else DETECTOR_DATASET_NAME
        return [EvaluationDataset(name, name, *load_split([]))]
    names = build_short_names(sources)
    return [EvaluationDataset(source, name, *load_split([source])) for source, name in zip(sources, names, strict=True)]


def _has_existing_audio(rows: Dataset) -> bool:
    audio_sources = (trial.audio.source for trial in iter_trials(rows))
    return any(not isinstance(source, Path) or os.path.exists(source) for source in audio_sources)  # noqa: PTH110


def _run_inference(config: EvaluationConfig, detector: Detector, task: EvaluationTask) -> None:
    """Append every trial to `task.trials`, and predict the uncached trials of this process's shard."""
    rank, world_size = get_rank_and_world_size()
    dataset = task.dataset
    completed_keys = task.cache.load_completed_keys()
    pending_keys: deque[str] = deque()
    num_cached = 0

    def iter_pending_trials() -> Iterator[Trial]:
        nonlocal num_cached
        trials = detector.iter_trials(dataset.rows, config.seed)
        if rank == 0:
            description = f"{task.model_name} on {dataset.name}"
            if task.condition != CLEAN:
                description += f", {task.condition}"
            trials = track_progress(trials, description, len(dataset.rows) if detector.task.requires_labels else None)
        for index, trial in enumerate(trials):
            if trial.label is None and not task.explain:
                continue
            cache_key = task.trials.append_trial(trial)
            if cache_key in completed_keys:
                num_cached += 1
            elif index % world_size == rank:
                pending_keys.append(cache_key)
                yield trial

    explainer = None
    if task.explain and _is_audio_llm(detector):
        explainer = ClipExplainer(detector, get_column(dataset.rows, "id"), config.seed)
    with task.cache.open_writer() as append_prediction:
        predictions = predict_trials(
            detector,
            iter_pending_trials(),
            condition=task.condition,
            max_seconds=task.max_seconds,
            seed=config.seed,
            compute_fingerprints=bool(task.training_fingerprints),
            audit_sample=dataset.audit_sample,
            explainer=explainer,
        )
        for prediction in predictions:
            append_prediction(pending_keys.popleft(), prediction)
            task.num_new_predictions += 1

    num_trials = len(task.trials.ids)
    if not num_trials:
        raise AllmError(
            f"Detector {task.model} generated 0 evaluation trials from {dataset.source}. "
            "Use other or longer recordings."
        )
    if num_cached and world_size == 1:
        logger.info(
            "%s: %s of %s scored by an earlier run.",
            task.file_stem,
            f"{num_cached:,}",
            format_count(num_trials, "clip"),
        )


def _load_predictions(task: EvaluationTask) -> list[Prediction]:
    predictions = task.cache.load_predictions(task.trials.cache_keys)
    if predictions is None:
        raise AllmError(f"Predictions were deleted from {task.cache.directory} during the evaluation. Run it again.")
    return predictions


def _select_trials(
    task: EvaluationTask, predictions: list[Prediction], indices: list[int]
) -> tuple[EvaluationTask, list[Prediction]]:
    return replace(task, trials=task.trials.select_trials(indices)), [predictions[index] for index in indices]


def _finalize_task(config: EvaluationConfig, task: EvaluationTask, predictions: list[Prediction]) -> TaskResult:
    """Compute the detection metrics of the labeled trials of `task`, and write their output files."""
    if not all(task.trials.labels):
        labeled_indices = [index for index, label in enumerate(task.trials.labels) if label]
        task, predictions = _select_trials(task, predictions, labeled_indices)

    official_file_name = None
    if config.official:
        official_file_name = write_official_file(config.output_directory, task, predictions)
        # The official file covers every phase, while the metrics cover only `--phase`.
        phase = config.data.phase
        if {"challenge", "phase"} <= task.trials.columns.keys() and phase != "all":
            indices = [index for index, value in enumerate(task.trials.columns["phase"]) if value == phase]
            if not indices:
                raise AllmError(f"{task.dataset.source} has no rows in the {phase} phase. Choose another --phase.")
            task, predictions = _select_trials(task, predictions, indices)

    result = summarize_task(config, task, predictions, official_file_name)
    write_score_file(config.output_directory / task.score_file_name, task.trials, predictions, result.groups)
    if task.explain:
        write_rationale_file(config.output_directory / task.rationale_file_name, task.trials, predictions)
    return result
