"""An ensemble detector, whose `p_fake` is the weighted mean of its members' `p_fake`."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, logit, logsumexp, softmax
lazy from datasets import Dataset, DatasetDict
lazy from scipy.optimize import minimize
lazy from transformers import TrainingArguments

from allm.audio import Audio
from allm.detector import Detector, build_template_explanation
from allm.errors import AllmError
from allm.options import option, validate_option
from allm.registry import load_detector, restore_detector
from allm.results import Reading, Result, Segment, Span
from allm.scoring.calibration import Calibration
from allm.scoring.postprocessing import UNCALIBRATED_WARNING, replace_segments
from allm.storage.config import DetectorConfig
from allm.storage.resolve import resolve_model_directory
from allm.storage.staging import check_no_existing_model, stage_model_directory
from allm.utils.error_handling import wrap_model_read_errors
from allm.utils.formatting import format_percent
from allm.utils.logging import track_progress
lazy from allm.data.rows import Trial
lazy from allm.training.data_validation import validate_audio

WEIGHTS_FILE_NAME = "weights.json"
CALIBRATION_WARNING_PREFIX = UNCALIBRATED_WARNING.partition(":")[0]  # common to all detectors' calibration warnings
# Precision of a Gaussian prior on the log weights. It keeps every weight above 0, and regularizes small datasets.
PRIOR_PRECISION = 0.5


@dataclass
class EnsembleOptions:
    """Training options of `EnsembleDetector`."""

    members: list[str] = option(
        [], "The member models: directories, Hub ids, or paths relative to the parent of --output_dir.", path=True
    )
    weights: list[float] = option([], "One weight for each member. Default: fitted on the validation split.")

    def __post_init__(self) -> None:
        member_count = len(self.members)
        validate_option(member_count >= 2, "members must name at least two models")
        validate_option(
            len(self.weights) in (0, member_count), f"weights needs one number for each of the {member_count} models"
        )
        validate_option(all(0 < weight < math.inf for weight in self.weights), "weights must all be finite and above 0")


class EnsembleDetector(Detector):
    """Combines detectors of one task. Its model directory contains a copy of each member."""

    Options = EnsembleOptions

    @classmethod
    def fit(cls, data: DatasetDict, options: EnsembleOptions, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Copy the members into `folder`, and fit their weights on the validation split unless `options` has them."""
        if not args.should_save:
            return {}
        base_directory = Path(args.output_dir).parent
        options.members = [_resolve_member_name(name, base_directory) for name in options.members]
        members = [load_detector(name, str(args.device)) for name in options.members]
        _validate_same_task(members)
        weights = options.weights
        if not weights:
            member_results, is_real = _score_rows(members, data["validation"], args.seed)
            weights = fit_weights(member_results, is_real)
        return {"weights": _save_members(folder, members, weights)}

    def restore(self, device: str, dtype: str) -> None:
        """Load the members and their weights, and adopt the members' task and dataset loader."""
        with wrap_model_read_errors(self.folder):
            self.weights = np.array(json.loads((self.folder / WEIGHTS_FILE_NAME).read_text(encoding="utf-8")), float)
            member_count = len(self.options.members)
            if self.weights.shape != (member_count,) or not (np.isfinite(self.weights) & (self.weights > 0)).all():
                raise ValueError(f"{WEIGHTS_FILE_NAME} needs one positive weight for each of {member_count} members")
        self.members = []
        for member_index in range(member_count):
            directory = resolve_model_directory(_get_member_directory(self.folder, member_index).absolute())
            # The ensemble's checksums cover its members' files.
            self.members.append(restore_detector(directory, DetectorConfig.load(directory), device, dtype))
        # An ensemble combines scores only, so it predicts no subtype.
        self.task = replace(self.members[0].task, subtype_key=None, subtypes=())
        self.load_dataset = self.members[0].load_dataset  # type: ignore[method-assign]
        has_demo_member = any(member.config.demo for member in self.members)
        self.config = replace(self.config, demo=self.config.demo or has_demo_member)

    def iter_trials(self, rows: Dataset, seed: int) -> Iterable[Trial]:
        """Generate trials as the first member does."""
        return self.members[0].iter_trials(rows, seed)

    def read(self, audios: Iterable[Audio]) -> Iterator[Reading]:
        """Score each input with every member, and combine the scores into one span."""
        return (_combine_results(results, self.weights) for results in _iter_member_results(self.members, audios))

    def build_result(self, audio: Audio, reading: Reading) -> Result:
        """Build the result, with the members' combined segments, warnings and a `members` detail."""
        result = super().build_result(audio, reading)
        member_results: Sequence[Result] = reading.details["results"]
        calibration = self.config.calibration
        segments = _combine_segments(member_results, self.weights, calibration) if result.segments else []
        return replace(
            replace_segments(result, segments),
            warnings=_merge_warnings(result, member_results, calibration.fitted),
            details={"members": self._summarize_members(member_results)},
        )

    def _summarize_members(self, member_results: Sequence[Result]) -> list[dict[str, Any]]:
        """Return one entry per member, with the weights renormalized over the members that produced a score."""
        has_score = np.array([result.score is not None for result in member_results])
        weights = np.where(has_score, self.weights, 0.0)
        weights = weights / (weights.sum() or 1)
        return [
            {"kind": member.config.detector_type, "weight": weight, "p_fake": result.p_fake, "reason": result.reason}
            for member, result, weight in zip(self.members, member_results, weights.tolist(), strict=True)
        ]

    def format_note(self, result: Result) -> str | None:
        """Prefix the default note with the number of members that produced no score, if any."""
        unscored_count = sum(summary["p_fake"] is None for summary in result.members)
        default_note = super().format_note(result)
        if not unscored_count:
            return default_note
        note = f"{unscored_count} of {len(self.members)} members could not score it"
        return f"{note}; {default_note}" if default_note else note

    def explain(self, audio: Audio, result: Result, plots: Path | None) -> dict[str, Any]:
        """Report each member's `p_fake`, and concatenate the members' evidence."""
        sentences = []
        evidence = []
        for member_number, (member, summary) in enumerate(zip(self.members, result.members, strict=True), 1):
            if summary["p_fake"] is None:
                sentences.append(f"Member {member_number} ({summary['kind']}) is undetermined ({summary['reason']})")
                continue
            sentences.append(
                f"Member {member_number} ({summary['kind']}, weight {summary['weight']:.2f}) "
                f"says {format_percent(summary['p_fake'])} fake"
            )
            member_result = member.detect(audio, explain=True, plots=plots)
            evidence += [{**entry, "member": member_number} for entry in member_result.evidence]
        return build_template_explanation(". ".join(sentences), result, evidence)


def fuse_detectors(
    members: Sequence[Detector],
    output_directory: str | os.PathLike[str],
    weights: Sequence[float] = (),
    rows: Dataset | None = None,
    threshold: float | None = None,
    seed: int = 0,
) -> list[float]:
    """Write an ensemble that contains a copy of each member.

    Args:
        members: Two or more detectors of the same task.
        output_directory: Where to write the ensemble. It must not contain a model.
        weights: One positive weight per member. Default: fitted to `rows`, or equal if there are no rows.
        rows: Labelled rows on which to fit the calibration.
        threshold: The `p_fake` above which the verdict is `fake`. Default: 0.5.
        seed: The seed for detectors that generate their own trials from `rows`.

    Returns:
        The members' weights, normalized to sum to 1.

    Raises:
        AllmError: If an argument is invalid, or `output_directory` already contains a model.
    """
    options = EnsembleOptions([member.config.detector_type for member in members], list(weights))
    validate_option(threshold is None or 0 < threshold < 1, "threshold is a probability of fake, between 0 and 1")
    _validate_same_task(members)
    output_directory = Path(output_directory)
    check_no_existing_model(output_directory)
    if rows is None:
        weights = weights or [1.0] * len(members)
        calibration = Calibration(fitted=all(member.config.calibration.fitted for member in members))
    else:
        member_results, is_real = _score_rows(members, rows, seed)
        weights = weights or fit_weights(member_results, is_real)
        readings = [_combine_results(results, np.array(weights)) for results in member_results]
        calibration = Calibration.fit(readings, is_real)
    if threshold is not None:
        calibration = replace(calibration, threshold=float(-logit(threshold)))
    has_demo_member = any(member.config.demo for member in members)
    config = DetectorConfig("ensemble", asdict(options), calibration, has_demo_member)
    with stage_model_directory(output_directory, config) as staging_directory:
        if rows is not None:
            # Saves the fingerprints with which an evaluation detects overlap with the calibration data.
            validate_audio(DatasetDict({"calibration": rows}), staging_directory)
        return _save_members(staging_directory, members, weights)


def fit_weights(member_results: Sequence[Sequence[Result]], is_real: Sequence[bool]) -> list[float]:
    """Fit the member weights that minimize the class-balanced log loss of the calibrated ensemble score.

    Args:
        member_results: For each recording, one result per member.
        is_real: The label of each recording.

    Returns:
        One weight per member. The weights sum to 1.

    Raises:
        AllmError: If either class has no recording with a score.
    """
    scores = np.array([_stack_scores(results) for results in member_results])  # (recordings, members)
    has_score = ~np.isnan(scores).all(1)
    scores = scores[has_score]
    labels = np.array(is_real, int)[has_score]
    class_counts = np.bincount(labels, minlength=2)
    if not class_counts.all():
        raise AllmError(
            f"Fitting weights needs scored audio of both classes, but the members scored {class_counts[1]} real and "
            f"{class_counts[0]} fake recordings. Pass --weights instead."
        )
    sample_weights = len(labels) / 2 / class_counts[labels]

    def compute_loss(parameters: np.ndarray) -> float:
        log_scale, offset, *log_weights = parameters
        calibrated_scores = np.exp(log_scale) * combine_scores(scores, softmax(log_weights)) + offset
        sample_losses = np.logaddexp(0, np.where(labels, -calibrated_scores, calibrated_scores))
        penalty = PRIOR_PRECISION / 2 * (np.square(log_weights).sum() + log_scale**2)
        return sample_losses @ sample_weights + penalty

    solution = minimize(compute_loss, np.zeros(2 + scores.shape[1]))
    return softmax(solution.x[2:]).tolist()


def combine_scores(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the log odds of the weighted mean probability along the last axis of `scores`.

    A NaN score is excluded, and the remaining weights are renormalized.
    """
    weights = np.where(np.isnan(scores), 0, weights)
    scores = np.nan_to_num(scores)
    return logsumexp(log_expit(scores), -1, weights) - logsumexp(log_expit(-scores), -1, weights)


def _stack_scores(results: Sequence[Result]) -> np.ndarray:
    return np.array([np.nan if result.score is None else result.score for result in results])


def _iter_member_results(members: Sequence[Detector], audios: Iterable[Audio]) -> Iterator[tuple[Result, ...]]:
    """Yield one result per member for each of `audios`."""
    audio_streams = tee(audios, len(members))
    result_streams = [member.iter_results(stream) for member, stream in zip(members, audio_streams, strict=True)]
    return zip(*result_streams, strict=True)


def _score_rows(members: Sequence[Detector], rows: Dataset, seed: int) -> tuple[list[tuple[Result, ...]], list[bool]]:
    """Return the members' results for each trial of `rows`, and whether each trial is real."""
    audio_trials, label_trials = tee(members[0].iter_trials(rows, seed))
    result_stream = _iter_member_results(members, (trial.audio for trial in audio_trials))
    member_results = []
    is_real = []
    for results, trial in track_progress(zip(result_stream, label_trials, strict=True), "Scoring", len(rows)):
        member_results.append(results)
        is_real.append(trial.label == "real")
    return member_results, is_real


def _combine_results(member_results: Sequence[Result], weights: np.ndarray) -> Reading:
    """Combine the members' results for one recording into a reading with a single span."""
    reading = Reading(details={"results": member_results})
    reading.error = next((result.error for result in member_results if result.error), None)
    segments = [segment for result in member_results for segment in result.segments]
    if not segments:
        unique_reasons = dict.fromkeys(result.reason for result in member_results if result.reason)
        reading.reason = "; ".join(unique_reasons)
    elif not reading.error:
        start = min(segment.start for segment in segments)
        end = max(segment.end for segment in segments)
        score = combine_scores(_stack_scores(member_results), weights)
        reading.spans = [Span(start, end, float(score))]
    return reading


def _combine_segments(member_results: Sequence[Result], weights: np.ndarray, calibration: Calibration) -> list[Segment]:
    """Rescore the segments of the member that has the most, using every member's score at each segment's midpoint."""
    reference_segments = max((result.segments for result in member_results), key=len)
    midpoints = np.array([(segment.start + segment.end) / 2 for segment in reference_segments])
    scores = np.full((len(reference_segments), len(member_results)), np.nan)
    for member_index, result in enumerate(member_results):
        if not result.segments:
            continue
        starts, ends, member_scores = np.array([segment.to_span() for segment in result.segments]).T
        segment_indices = (np.searchsorted(starts, midpoints, "right") - 1).clip(0)
        is_covered = (starts[segment_indices] <= midpoints) & (midpoints <= ends[segment_indices])
        scores[is_covered, member_index] = member_scores[segment_indices[is_covered]]
    probabilities = expit(-calibration.transform(combine_scores(scores, weights))).tolist()
    return [replace(segment, p_fake=p_fake) for segment, p_fake in zip(reference_segments, probabilities, strict=True)]


def _merge_warnings(ensemble_result: Result, member_results: Sequence[Result], is_calibrated: bool) -> list[str]:
    """Merge the ensemble's warnings with the members', without duplicates.

    A member's calibration warning replaces the ensemble's generic one, and is dropped once the ensemble is calibrated.
    """
    ensemble_warnings = ensemble_result.warnings
    member_warnings = [warning for result in member_results for warning in result.warnings]
    if is_calibrated:
        member_warnings = [warning for warning in member_warnings if not _is_calibration_warning(warning)]
    if any(map(_is_calibration_warning, member_warnings)):
        ensemble_warnings = [warning for warning in ensemble_warnings if not _is_calibration_warning(warning)]
    return list(dict.fromkeys(ensemble_warnings + member_warnings))


def _is_calibration_warning(warning: str) -> bool:
    return warning.startswith(CALIBRATION_WARNING_PREFIX)


def _validate_same_task(members: Sequence[Detector]) -> None:
    if len({member.task.name for member in members}) > 1:
        task_list = ", ".join(f"{member.config.detector_type} detects {member.task.name}" for member in members)
        raise AllmError(f"These models have different tasks, so they cannot be fused: {task_list}.")


def _resolve_member_name(name: str, base_directory: Path) -> str:
    """Resolve `name` against `base_directory` if it exists there and not in the working directory."""
    candidate_path = base_directory / name
    return str(candidate_path) if candidate_path.exists() and not Path(name).exists() else name


def _get_member_directory(model_directory: Path, member_index: int) -> Path:
    return model_directory / "members" / str(member_index + 1)


def _save_members(model_directory: Path, members: Sequence[Detector], weights: Sequence[float]) -> list[float]:
    """Save the members and their normalized weights, and return those weights."""
    for member_index, member in enumerate(members):
        member.save(_get_member_directory(model_directory, member_index))
    normalized_weights = [weight / sum(weights) for weight in weights]
    (model_directory / WEIGHTS_FILE_NAME).write_text(json.dumps(normalized_weights) + "\n", "utf-8")
    return normalized_weights
