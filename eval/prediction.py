"""Inference on evaluation trials, with fingerprints and audit features taken from the same decoding pass."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from allm.audio import Audio
from allm.audio.constants import SAMPLING_RATE
from allm.audio.fingerprint import EMPTY_FINGERPRINT, HEAD_SAMPLES, stack_fingerprints
from allm.audio.windowing import truncate_audio
from allm.audit.features import extract_clip_features
from allm.audit.sampling import AuditSample
from allm.data.rows import Trial
from allm.detector import Detector
from allm.eval.conditions import CLEAN, apply_condition
from allm.eval.decode_buffer import DecodeBuffer
lazy from allm.eval.clip_explanation import ClipExplainer

MAX_AUDIT_BUFFER_SAMPLES = 30 * SAMPLING_RATE  # the audit decodes a longer clip separately


class Prediction(NamedTuple):
    """The fields of a `Result` that an evaluation stores.

    Attributes:
        score: The log likelihood ratio, or None if the clip has no score.
        verdict: `real`, `fake`, `undetermined` or `error`.
        note: The reason why `score` is None.
        subtype: The predicted element of `DetectionTask.subtypes`, if the task has subtypes.
        warnings: The result's warnings.
        fingerprint: The audio fingerprint in hexadecimal, or an empty string if it was not computed.
        explanation: The explanation and its checks, from `ClipExplainer`.
        replies: The graded replies, from `ClipExplainer`.
    """

    score: float | None
    verdict: str
    note: str | None
    subtype: str | None
    warnings: list[str]
    fingerprint: str
    explanation: dict[str, Any] | None = None
    replies: Sequence[dict[str, Any]] = ()


def predict_trials(
    detector: Detector,
    trials: Iterable[Trial],
    *,
    condition: str,
    max_seconds: float | None,
    seed: int,
    compute_fingerprints: bool,
    audit_sample: AuditSample | None,
    explainer: ClipExplainer | None,
) -> Iterator[Prediction]:
    """Yield one prediction per trial, in order.

    Args:
        detector: The detector to run.
        trials: The trials, which are consumed lazily.
        condition: The robustness condition to apply to each trial.
        max_seconds: The duration to which each trial is truncated, or None for no limit.
        seed: Random seed of the condition.
        compute_fingerprints: Whether to fill in `Prediction.fingerprint`.
        audit_sample: Receives the features of each pending clip that the detector decodes completely.
        explainer: Generates and grades the text about each trial, if that is requested.
    """
    in_flight: deque[tuple[Trial, Audio, DecodeBuffer, bool]] = deque()

    def iter_detector_inputs() -> Iterator[Audio]:
        for trial in trials:
            is_audited = audit_sample is not None and audit_sample.is_pending(trial.id)
            buffer = DecodeBuffer(trial.audio, MAX_AUDIT_BUFFER_SAMPLES if is_audited else HEAD_SAMPLES)
            is_buffered = (compute_fingerprints or is_audited) and condition == CLEAN
            audio = apply_condition(condition, buffer.wrap_audio() if is_buffered else trial.audio, seed)
            audio = truncate_audio(audio, max_seconds)
            in_flight.append((trial, audio, buffer, is_audited))
            yield audio

    subtype_key = detector.task.subtype_key
    for result in detector.iter_results(iter_detector_inputs()):
        trial, audio, buffer, is_audited = in_flight.popleft()
        if audit_sample and is_audited and buffer.is_complete:
            audit_sample.features_by_id[trial.id] = extract_clip_features(trial.audio, buffer.chunks)
        explanation, replies = explainer(trial, audio, result) if explainer else (None, [])
        yield Prediction(
            score=None if result.score is None else float(result.score),
            verdict=result.verdict or "error",
            note=result.error or result.reason,
            subtype=result.details.get(subtype_key) if subtype_key else None,
            warnings=result.warnings,
            fingerprint=buffer.compute_fingerprint().hex() if compute_fingerprints and not result.error else "",
            explanation=explanation,
            replies=replies,
        )


def collect_scores(predictions: list[Prediction]) -> np.ndarray:
    """Return the score of each prediction, with NaN for a missing score."""
    return np.array([prediction.score for prediction in predictions], float)


def collect_fingerprints(predictions: list[Prediction]) -> np.ndarray:
    """Return the fingerprint of each prediction, with `EMPTY_FINGERPRINT` for a missing one."""
    return stack_fingerprints(bytes.fromhex(prediction.fingerprint) or EMPTY_FINGERPRINT for prediction in predictions)
