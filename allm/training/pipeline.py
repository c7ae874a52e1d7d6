"""The training steps that all detectors share. `train_detector` runs them in order, as a custom recipe does."""

import gc
import json
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict
from transformers import set_seed

from allm.audit.sampling import AuditSample
from allm.data.loading import load_dataset
from allm.data.rows import get_column
from allm.data.splits import require_both_classes, select_training_splits
from allm.errors import AllmError
from allm.options import redact_local_paths, redact_path
from allm.scoring.postprocessing import DEMO_WARNING, UNCALIBRATED_WARNING
from allm.storage.config import DetectorConfig
from allm.storage.fingerprints import FINGERPRINTS_NAME, load_fingerprints, merge_fingerprints, save_fingerprints
from allm.storage.metadata import ModelMetadata, get_base_model_revisions, list_model_files
from allm.storage.resolve import resolve_model_directory
from allm.training.arguments import TrainingConfig
from allm.training.data_validation import InspectedRows, inspect_audio
from allm.training.divergence import check_finite_scores, check_finite_weight_files
from allm.training.duplicates import check_label_conflicts
from allm.training.error_handling import WRITE_ERROR_HINT
from allm.training.run_directory import TRAINING_CONFIG_NAME, RunDirectory
from allm.training.validation_split import exclude_parent_audio, separate_splits
from allm.utils.error_handling import wrap_errors
from allm.utils.logging import logger

TRAINING_REPORT_NAME = "training.json"
LABELED_SPLITS = ("train", "validation")


def train_detector(config: TrainingConfig) -> Path:
    """Train, calibrate and save `config.detector_class`, push it if requested, and return the model directory."""
    with RunDirectory(config) as run:
        if not run.is_finished:
            data = prepare_data(config, run)
            report = config.detector_class.fit(data, config.options, config.training_args, run.staging_directory)
            calibrate_and_save(config, run, data, report)
    push_model(config)
    return run.output_directory


def prepare_data(config: TrainingConfig, run: RunDirectory) -> DatasetDict:
    """Load, validate and audit the data, create `run.staging_directory`, and seed the random number generators.

    Args:
        config: The result of `parse_training_arguments`.
        run: The entered run directory.

    Returns:
        The readable, labeled rows of `train` and `validation`, which share no audio. If the data has no validation
        split, one is held out. For a detector with `supports_conversations`, `conversations` has the training rows with
        `messages`, if there are any; `train` and `validation` are then empty if the data has no labels.

    Raises:
        AllmError: The data cannot be loaded, has too many unreadable files, has no readable audio of one class, has
            the same audio under both labels, or differs from the data of `run.resume_checkpoint`.
    """
    data = _load_training_splits(config)
    run.start_staging()  # after loading, so that an invalid --data creates no output directory
    readable_splits, errors = inspect_audio(data, config.run_options.max_unreadable_fraction)
    run.report["unreadable"] = errors

    parent_directory = _resolve_parent_directory(config)
    parent_fingerprints = load_fingerprints(parent_directory) if parent_directory else {}
    splits = _build_splits(config, run, readable_splits, parent_fingerprints)
    run.register_data(splits)
    data = DatasetDict({name: split.rows for name, split in splits.items()})
    if config.is_main_process:
        _save_fingerprints(run.staging_directory, splits, parent_fingerprints)
        if config.detector_class.task.requires_labels and _is_scoring_trained(config, data["train"]):
            run.report["audit"] = _audit_shortcuts(data["train"], config.training_args.seed)
    run.report["checking_seconds"] = time.perf_counter() - run.start_time
    set_seed(config.training_args.seed)
    return data


def calibrate_and_save(config: TrainingConfig, run: RunDirectory, data: DatasetDict, report: Mapping[str, Any]) -> None:
    """Reload the staged model, calibrate it on the validation split, and commit it to the output directory.

    Calibration uses the saved files, so it matches what users will load. Delete all references to the trained model
    first, or both copies are in memory. Only the main process does this work; the others return immediately. A run that
    trains only a chat adapter keeps the calibration, the metrics and the demo flag of `--init_from`.

    Args:
        config: The result of `parse_training_arguments`.
        run: The entered run directory. Its `staging_directory` contains the files that `Detector.restore` loads.
        data: The result of `prepare_data`.
        report: JSON-serializable entries for `training.json`, such as `DetectorTrainer.get_training_report()`.

    Raises:
        AllmError: The staged weights or their scores are not finite, or the output directory cannot be written.
    """
    if not config.is_main_process:
        return
    check_finite_weight_files(run.staging_directory)
    is_demo = config.detector_class.is_demo(config.run_options)
    detector_config = DetectorConfig(config.run_options.detector, asdict(config.options), demo=is_demo)
    parent_directory = _resolve_parent_directory(config)
    parent_metadata = ModelMetadata.load(parent_directory) if parent_directory else ModelMetadata([])
    validation_metrics = parent_metadata.validation
    is_scoring_trained = _is_scoring_trained(config, data["train"])
    if is_scoring_trained:
        detector_config, validation_metrics = _calibrate(config, run, detector_config, data["validation"])
    elif parent_directory:
        parent_config = DetectorConfig.load(parent_directory)
        detector_config = replace(detector_config, calibration=parent_config.calibration, demo=parent_config.demo)

    elapsed_seconds = time.perf_counter() - run.start_time
    report_json = json.dumps({**run.report, "seconds": elapsed_seconds, **report}, indent=2)
    shortcuts = [*run.report.get("audit", {}).get("warnings", ()), *parent_metadata.shortcuts]
    with wrap_errors(f"Cannot write to {run.output_directory}", WRITE_ERROR_HINT, OSError):
        (run.staging_directory / TRAINING_REPORT_NAME).write_text(report_json + "\n", "utf-8")
        metadata = ModelMetadata(
            files=[*list_model_files(run.staging_directory), TRAINING_CONFIG_NAME],
            base_models=get_base_model_revisions(config.options),
            data=[redact_path(name) for name in config.run_options.data],
            row_counts={split: dict(Counter(get_column(data[split], "label"))) for split in LABELED_SPLITS},
            validation=validation_metrics,
            shortcuts=list(dict.fromkeys(shortcuts)),
        )
        if parent_directory and not is_scoring_trained:  # the row counts describe the data behind `validation`
            data_names = list(dict.fromkeys([*parent_metadata.data, *metadata.data]))
            metadata = replace(metadata, data=data_names, row_counts=parent_metadata.row_counts)
        metadata.save(run.staging_directory)
        run.commit_model(replace(detector_config, options=redact_local_paths(config.options)))
    if detector_config.demo:
        logger.warning(DEMO_WARNING)
    if is_scoring_trained and not detector_config.calibration.fitted:
        logger.warning(UNCALIBRATED_WARNING)
    command = "detect" if is_scoring_trained else "ask"
    directory = run.output_directory
    logger.info("Saved %s in %.0f s. Next: allm %s %s FILE", directory, elapsed_seconds, command, directory)


def push_model(config: TrainingConfig) -> None:
    """Upload the model in `--output_dir` from the main process, if `--push_to_hub` is set."""
    if config.hub_repository and config.is_main_process:
        config.hub_repository.push_model(Path(config.training_args.output_dir))


def _supports_conversations(config: TrainingConfig) -> bool:
    return getattr(config.detector_class, "supports_conversations", False)


def _is_scoring_trained(config: TrainingConfig, train_rows: Dataset) -> bool:
    return len(train_rows) > 0 and not getattr(config.options, "chat_only", False)


def _resolve_parent_directory(config: TrainingConfig) -> Path | None:
    parent_name = getattr(config.options, "init_from", None)
    return resolve_model_directory(parent_name) if parent_name else None


def _load_training_splits(config: TrainingConfig) -> DatasetDict:
    if _supports_conversations(config):
        data = load_dataset(config.run_options, keep_conversations=True)
    else:
        data = config.detector_class.load_dataset(config.run_options)
    data = select_training_splits(data)
    if config.detector_class.is_demo(config.run_options):
        logger.info("Training on the embedded demo set. Pass your own recordings with --data.")
    return data


def _build_splits(
    config: TrainingConfig,
    run: RunDirectory,
    readable_splits: dict[str, InspectedRows],
    parent_fingerprints: dict[str, np.ndarray],
) -> dict[str, InspectedRows]:
    """Build the splits that `prepare_data` returns, and add the excluded duplicates to `run.report`."""
    conversation_splits = {}
    if _supports_conversations(config) and "messages" in readable_splits["train"].rows.column_names:
        conversations = readable_splits["train"].select_non_null("messages")
        if len(conversations.rows):
            conversation_splits["conversations"] = conversations
    splits = {name: split.select_non_null("label") for name, split in readable_splits.items()}
    train = splits["train"]
    if conversation_splits and not len(train.rows):
        return {"train": train, "validation": train, **conversation_splits}
    if conversation_splits and "validation" in splits and not len(splits["validation"].rows):
        del splits["validation"]  # it has only conversations

    if config.detector_class.task.requires_labels:
        for name, split in splits.items():
            require_both_classes(split.rows, name)
        check_label_conflicts(list(splits.values()))
    if not len(train.rows):
        raise AllmError("The train split has no readable audio. Check the files of --data.")
    disjoint_splits = separate_splits(train, splits.get("validation"), config.training_args.seed)
    # A parent without validation fingerprints does not record which of its rows it held out.
    if _is_scoring_trained(config, train.rows) and len(parent_fingerprints.get("validation", ())):
        disjoint_splits = exclude_parent_audio(disjoint_splits, parent_fingerprints["train"])
    run.report["duplicates"] = disjoint_splits.excluded_ids
    return {"train": disjoint_splits.train, "validation": disjoint_splits.validation, **conversation_splits}


def _save_fingerprints(
    directory: Path, splits: dict[str, InspectedRows], parent_fingerprints: dict[str, np.ndarray]
) -> None:
    fingerprints = {name: split.fingerprints for name, split in splits.items()}
    save_fingerprints(directory / FINGERPRINTS_NAME, merge_fingerprints(fingerprints, parent_fingerprints))


def _audit_shortcuts(rows: Dataset, seed: int) -> dict[str, Any]:
    report = AuditSample(rows, seed).run_audit()
    for warning in report["warnings"]:
        logger.warning("In the training data: %s", warning)
    return report


def _calibrate(
    config: TrainingConfig, run: RunDirectory, detector_config: DetectorConfig, rows: Dataset
) -> tuple[DetectorConfig, dict[str, float]]:
    """Return the calibrated config of the staged model, and its metrics on `rows`."""
    gc.collect()  # frees the trained model, which is in reference cycles, before the saved one is loaded
    logger.info("Calibrating on the validation split.")
    detector = config.detector_class(run.staging_directory, detector_config, str(config.training_args.device))
    metrics = detector.calibrate(rows, config.training_args.seed)
    if not metrics:
        check_finite_scores(detector, rows)
    calibration = detector.config.calibration
    if config.run_options.decision == "raw":
        calibration = replace(calibration, threshold=calibration.offset)  # the calibrated value of a raw score of 0
    return replace(detector.config, calibration=calibration), metrics or {}
