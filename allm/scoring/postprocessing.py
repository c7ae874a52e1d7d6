"""Construction of a `Result` from raw scores, and summaries of its segments."""

import math
from collections.abc import Sequence
from dataclasses import replace

from scipy.special import expit

from allm.results import Reading, Result, Segment, Verdict
from allm.scoring.aggregation import aggregate_scores, compute_time_weighted_mean, find_top_fake_run
from allm.scoring.calibration import Calibration
from allm.utils.formatting import format_percent, format_timestamp

DEMO_WARNING = "This is the demo model: it shows the workflow, and is no detector for real cases."
UNCALIBRATED_WARNING = (
    "This model is not calibrated: its scores did not separate real from fake in validation, so do not rely on them."
)
PRIOR_ASSUMPTION_NOTE = (
    "Probabilities assume that real and fake are equally common, and that the audio is like the model's training data."
)
MIN_BANDWIDTH_RATIO = 0.85  # of `Calibration.usual_bandwidth_hz`; audio with less bandwidth gets a warning
FAKE_THROUGHOUT_FRACTION = 0.85  # of the segments


def build_result(
    reading: Reading, calibration: Calibration, path: str | None = None, warnings: Sequence[str] = ()
) -> Result:
    """Calibrate the spans of `reading`, aggregate them into one score, and apply the threshold.

    Args:
        reading: The raw scores of one input.
        calibration: The detector's calibration.
        path: The name of the input.
        warnings: The warnings that precede those about calibration and bandwidth.

    Returns:
        The result. It has an `error` if `reading` has one or the score is not finite, and the verdict `undetermined`
        if `reading` has no spans.
    """
    warnings = list(warnings)
    if not calibration.fitted:
        warnings.append(UNCALIBRATED_WARNING)
    if reading.error:
        return Result(path, warnings=warnings, error=reading.error)
    if not reading.spans:
        return Result(path, "undetermined", reason=reading.reason, warnings=warnings)

    spans = [span._replace(score=calibration.transform(span.score)) for span in reading.spans]
    score = aggregate_scores(spans)
    if not math.isfinite(score):
        return Result(path, warnings=warnings, error="no score: the model gave a value that is not a finite number")
    if reading.bandwidth_hz and reading.bandwidth_hz < MIN_BANDWIDTH_RATIO * calibration.usual_bandwidth_hz:
        warnings.append(
            "This audio is narrower in band than the model's training data, which reaches "
            f"{calibration.usual_bandwidth_hz / 1000:.1f} kHz or more, so the verdict is less reliable."
        )
    verdict: Verdict = "fake" if score < calibration.threshold else "real"
    result = Result(path, verdict, score, float(expit(-score)), warnings=warnings)
    segments = [Segment(round(span.start, 3), round(span.end, 3), float(expit(-span.score))) for span in spans]
    return replace_segments(result, segments)


def replace_segments(result: Result, segments: list[Segment]) -> Result:
    """Return a copy of `result` with `segments`, and with the value of `Result.suspect` computed from them."""
    return replace(result, segments=segments, suspect_segment=find_top_fake_segment(segments))


def find_top_fake_segment(segments: Sequence[Segment]) -> Segment | None:
    """Merge the run of `segments` that is most likely to be fake into one segment.

    Returns:
        None if there are fewer than two segments, or none has `p_fake` above 0.5.
    """
    if len(segments) < 2:
        return None
    spans = [segment.to_span() for segment in segments]
    run_slice = find_top_fake_run(spans)
    if run_slice is None:
        return None
    run_spans = spans[run_slice]
    p_fake = 1 / (1 + math.exp(compute_time_weighted_mean(run_spans)))
    return Segment(run_spans[0].start, run_spans[-1].end, p_fake)


def get_decisive_segment(result: Result) -> Segment:
    """Return the segment that most strongly supports the verdict. For `fake`, it lies within `result.suspect()`."""
    if result.verdict != "fake":
        return min(result.segments, key=lambda segment: segment.p_fake)
    candidates = result.segments
    if run := result.suspect():
        candidates = [segment for segment in candidates if run.start <= segment.start <= segment.end <= run.end]
    return max(candidates, key=lambda segment: segment.p_fake)


def is_fake_throughout(result: Result) -> bool:
    """Return whether so many segments have `p_fake` above 0.5 that naming one would imply that the rest are real."""
    fake_count = sum(segment.p_fake > 0.5 for segment in result.segments)
    return fake_count > FAKE_THROUGHOUT_FRACTION * len(result.segments)


def format_top_fake_segment(result: Result, include_probability: bool = True) -> str | None:
    """Describe `result.suspect()` in a short phrase, or return None if there is no such segment."""
    segment = result.suspect()
    if not segment:
        return None
    if is_fake_throughout(result):
        return "leans to fake throughout"
    time_range = f"{format_timestamp(segment.start)}-{format_timestamp(segment.end)}"
    if not include_probability:
        return f"most suspect at {time_range}"
    detail = f"{format_percent(segment.p_fake)} fake"
    if result.verdict == "real":
        detail += ", too little to change the verdict"
    return f"most suspect at {time_range} ({detail})"
