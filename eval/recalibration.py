"""Refitting a model's calibration and decision threshold on new labeled audio."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allm.audio.fingerprint import EMPTY_FINGERPRINT, HEAD_SAMPLES, stack_fingerprints
from allm.data.options import DataOptions
from allm.data.rows import Trial, get_column
from allm.data.splits import select_evaluation_split
from allm.detector import Detector
from allm.errors import AllmError
from allm.eval.decode_buffer import DecodeBuffer
from allm.eval.overlap import find_training_overlap
from allm.eval.swapped_classes import MODEL_REMEDY, describe_swapped_classes
from allm.registry import load_detector
from allm.results import Reading, Result
from allm.scoring.calibration import Calibration
from allm.scoring.postprocessing import DEMO_WARNING, build_result
from allm.scoring.thresholds import select_threshold, validate_sample_size
from allm.storage.fingerprints import load_fingerprints, save_fingerprints
from allm.storage.metadata import ModelMetadata
from allm.storage.staging import check_no_existing_model, stage_model_directory
from allm.utils.formatting import format_count, format_truncated_list
from allm.utils.logging import track_progress
from allm.utils.paths import expand_path

CALIBRATION_FINGERPRINTS_NAME = "heard.calibration.safetensors"


@dataclass(frozen=True)
class ThresholdTarget:
    """The criterion for the decision threshold. With the defaults, the threshold is 0, as for equal priors.

    Attributes:
        label: The class whose error rate `max_error_rate` limits: `real` or `fake`.
        max_error_rate: The upper confidence bound on the error rate of that class.
        fake_prior: The prior probability of fake for which errors are minimized, if `max_error_rate` is None.
    """

    label: str = "fake"
    max_error_rate: float | None = None
    fake_prior: float | None = None


class ClassCounts(NamedTuple):
    """The clip counts of one class in the calibration data."""

    num_clips: int
    num_scored: int
    num_errors: int


@dataclass(frozen=True)
class RecalibrationReport:
    """The new model directory, its threshold, the counts of each class on the calibration data, and warnings."""

    output_directory: Path
    threshold: float
    counts_by_label: dict[str, ClassCounts]
    warnings: list[str]


class _ScoredTrial(NamedTuple):
    id: str
    label: str
    reading: Reading
    fingerprint: bytes


def recalibrate_detector(
    model: str,
    data_options: DataOptions,
    target: ThresholdTarget,
    *,
    output_directory: str | Path | None = None,
    split: str | None = None,
    seed: int = 0,
    detector_loader: Callable[[str], Detector] = load_detector,
) -> RecalibrationReport:
    """Refit the calibration and threshold of `model`, and save the result as a new model directory.

    Args:
        model: A model directory or Hub id.
        data_options: The labeled calibration data.
        target: The criterion for the threshold.
        output_directory: An empty or new directory. By default `MODEL-calibrated`.
        split: The split to fit on. By default `validation`, or the only split.
        seed: Random seed, for a detector that generates its own trials.
        detector_loader: Loads `model`.

    Raises:
        AllmError: If `output_directory` is not empty, the data has too few clips for `target`, or the scores do not
            separate the classes. Nothing is written in these cases.
    """
    if not data_options.data:
        raise AllmError("--data is required. Pass the labeled audio to calibrate on.")
    output_directory = _resolve_output_directory(model, output_directory)
    detector = detector_loader(model)
    _, rows = select_evaluation_split(detector.load_dataset(data_options), split, "validation")
    if detector.task.requires_labels:  # the class counts are known, so fail before inference
        row_labels = get_column(rows, "label")
        validate_sample_size(row_labels.count("real"), row_labels.count("fake"), target.label, target.max_error_rate)

    num_trials = len(rows) if detector.task.requires_labels else None
    trials = _score_trials(detector, track_progress(detector.iter_trials(rows, seed), "Scoring", num_trials))
    if not trials:
        raise AllmError(f"Detector {model} generated 0 calibration trials from --data. Use other or longer recordings.")
    labels = np.array([trial.label for trial in trials])
    calibration = Calibration.fit([trial.reading for trial in trials], [trial.label == "real" for trial in trials])
    results = [build_result(trial.reading, calibration) for trial in trials]
    scores = np.array([result.score for result in results], float)
    scores_by_label = {label: scores[(labels == label) & ~np.isnan(scores)] for label in ("real", "fake")}
    validate_sample_size(
        len(scores_by_label["real"]), len(scores_by_label["fake"]), target.label, target.max_error_rate
    )
    if not calibration.fitted:
        message = f"The scores of {model} do not separate real from fake in this audio, so no model was written."
        swap_message = describe_swapped_classes(scores, labels == "real", MODEL_REMEDY)
        raise AllmError(f"{message} {swap_message}" if swap_message else message)

    threshold = calibration.threshold
    if target.max_error_rate:
        threshold = select_threshold(scores_by_label[target.label], target.label, target.max_error_rate)
    elif target.fake_prior:
        threshold = math.log(target.fake_prior / (1 - target.fake_prior))
    detector.config = replace(detector.config, calibration=replace(calibration, threshold=threshold))

    fingerprints = stack_fingerprints(trial.fingerprint for trial in trials)
    warnings = _build_warnings(detector, [trial.id for trial in trials], results, fingerprints)
    with stage_model_directory(output_directory, detector.config) as staging_directory:
        detector.save(staging_directory)
        # The old figures describe the old calibration, and figures on the fitted data would be optimistic.
        replace(ModelMetadata.load(staging_directory), validation={}).save(staging_directory)
        save_fingerprints(staging_directory / CALIBRATION_FINGERPRINTS_NAME, {"calibration": fingerprints})

    error_masks = {"real": scores_by_label["real"] < threshold, "fake": scores_by_label["fake"] >= threshold}
    counts_by_label = {
        label: ClassCounts(int((labels == label).sum()), len(is_error), int(is_error.sum()))
        for label, is_error in error_masks.items()
    }
    return RecalibrationReport(output_directory, threshold, counts_by_label, warnings)


def _resolve_output_directory(model: str, output_directory: str | Path | None) -> Path:
    """Return `output_directory` or its default, after checking that it has no visible files."""
    model_path = expand_path(model)
    default_prefix = model_path.resolve() if model_path.exists() else model_path.name
    directory = expand_path(output_directory or f"{default_prefix}-calibrated")
    check_no_existing_model(directory)
    if directory.is_dir() and any(directory.glob("[!.]*")):
        raise AllmError(f"{directory} is not empty. Choose a new --output_dir.")
    return directory


def _score_trials(detector: Detector, trials: Iterable[Trial]) -> list[_ScoredTrial]:
    """Compute the uncalibrated scores and the fingerprint of each trial in one decoding pass."""
    detector_inputs, buffered_trials = tee((trial, DecodeBuffer(trial.audio, HEAD_SAMPLES)) for trial in trials)
    readings = detector.read(buffer.wrap_audio() for _, buffer in detector_inputs)
    scored_trials = []
    for reading, (trial, buffer) in zip(readings, buffered_trials, strict=True):
        fingerprint = EMPTY_FINGERPRINT if reading.error else buffer.compute_fingerprint()
        scored_trials.append(_ScoredTrial(trial.id, trial.label, reading, fingerprint))
    return scored_trials


def _build_warnings(detector: Detector, ids: list[str], results: list[Result], fingerprints: np.ndarray) -> list[str]:
    warnings = [DEMO_WARNING] if detector.config.demo else []

    stored_fingerprints = load_fingerprints(detector.folder)
    if "train" in stored_fingerprints:
        _, overlap_warnings = find_training_overlap(ids, fingerprints, {"train": stored_fingerprints["train"]})
        warnings.extend(overlap_warnings)

    unscored_clips = [
        f"{clip_id} ({result.error or result.reason})"
        for clip_id, result in zip(ids, results, strict=True)
        if result.score is None
    ]
    if unscored_clips:
        examples = format_truncated_list(unscored_clips, 3)
        warnings.append(f"The fit excludes {format_count(len(unscored_clips), 'clip')} without a score: {examples}.")
    return warnings
