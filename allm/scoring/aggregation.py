"""Aggregation of the log likelihood ratios (LLRs) of a recording's spans into one LLR.

A recording is real, entirely fake, fake in one contiguous run of spans, or a mixture of real and fake runs. The
likelihood of the last three is a sum over hypotheses, which is approximated by its largest term. With the full sum, a
small calibration offset would accumulate over the many small terms until every long real recording is classified fake.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import grey_closing
from scipy.special import logit

Spans = Sequence[tuple[float, float, float]]  # (start, end, score) in time order; a higher score means real

ERROR_CORRELATION = 0.5  # between the spans of a run, which limits its effective sample size to 2
PARTIAL_FAKE_PRIOR_ODDS = 0.5  # of a fake run of one length at any position, against an entirely fake recording
MAX_WINDOW_LLR = math.log(99)  # scores are heavy-tailed, so a span's evidence for fake within a run is capped at 99:1
RUN_LENGTH_GROWTH = 1.05  # the ratio between consecutive run lengths in the search
MIXTURE_RUN_LENGTHS = (1, 2, 3)  # the minimum number of consecutive spans in each fake run of a mixture
# With logistic noise of this scale (a standard deviation of 3.1), a fraction f of a real recording's scores lies
# SCORE_NOISE_SCALE * logit(1 - f) or more below their mean.
SCORE_NOISE_SCALE = 1.7


class _Runs(NamedTuple):
    """All runs of `span_count` consecutive spans. The arrays are indexed by the first span of the run."""

    span_count: int
    mean_scores: np.ndarray
    recording_scores: np.ndarray  # the recording's LLR under the hypothesis that only this run is fake


def aggregate_scores(spans: Spans) -> float:
    """Compute a recording's score from the calibrated scores of its spans.

    The result lies between the lowest span score and the time-weighted mean, and is monotonic in each span score.
    """
    if len(spans) == 1:
        _, _, score = spans[0]
        return score
    score = compute_time_weighted_mean(spans)
    if not math.isfinite(score):
        return score
    for runs in _iter_runs(spans):
        # Agreement between spans can offset the search penalty, but cannot give more evidence than their mean does.
        bounded_scores = np.maximum(runs.recording_scores, runs.mean_scores)
        score = min(score, float(bounded_scores.min()))
    return min(score, *(_compute_mixture_score(spans, run_length) for run_length in MIXTURE_RUN_LENGTHS))


def compute_time_weighted_mean(spans: Spans) -> float:
    """Compute the score of a recording under the hypothesis that it is entirely real or entirely fake.

    Its spans share a speaker and a microphone, and therefore their errors, so their effective sample size is 1.
    """
    starts, ends, scores = np.array(spans).T
    left_overlaps, right_overlaps = _compute_half_overlaps(starts, ends)
    durations = ends - starts - left_overlaps - right_overlaps
    return float(np.average(scores, weights=durations))


def find_top_fake_run(spans: Spans) -> slice | None:
    """Find the most likely fake run among those with a negative mean score, or return None if there is none."""
    candidates = []
    for runs in _iter_runs(spans):
        fake_indices = np.flatnonzero(runs.mean_scores < 0)
        if fake_indices.size:
            start = int(fake_indices[runs.recording_scores[fake_indices].argmin()])
            candidates.append((runs.recording_scores[start], start, start + runs.span_count))
    if not candidates:
        return None
    _, start, stop = min(candidates)
    return slice(start, stop)


def _iter_runs(spans: Spans) -> Iterator[_Runs]:
    """Yield the scores of all runs, for geometrically growing run lengths below `len(spans)`."""
    starts, ends, scores = np.array(spans).T
    left_overlaps, right_overlaps = _compute_half_overlaps(starts, ends)
    durations = ends - starts - left_overlaps - right_overlaps
    cumulative_durations = np.r_[0, durations.cumsum()]
    weighted_scores = durations * np.maximum(scores, -MAX_WINDOW_LLR)
    cumulative_scores = np.r_[0, weighted_scores.cumsum()]
    window_seconds = (ends - starts).max()

    span_count = 1
    while span_count < len(spans):
        run_durations = cumulative_durations[span_count:] - cumulative_durations[:-span_count]
        mean_scores = (cumulative_scores[span_count:] - cumulative_scores[:-span_count]) / run_durations
        run_count = len(run_durations)
        covered_seconds = run_durations + left_overlaps[:run_count] + right_overlaps[-run_count:]
        # A fractional count gives little weight to a short span between two pauses.
        window_counts = covered_seconds / window_seconds
        effective_sample_sizes = _compute_effective_sample_size(window_counts)
        # The multiple-comparisons penalty grows with the number of positions that the run could have.
        search_penalties = np.log(cumulative_durations[-1] / covered_seconds / PARTIAL_FAKE_PRIOR_ODDS)
        yield _Runs(span_count, mean_scores, effective_sample_sizes * mean_scores + search_penalties)
        span_count = math.ceil(span_count * RUN_LENGTH_GROWTH)


def _compute_mixture_score(spans: Spans, run_length: int) -> float:
    """Compute the recording's LLR under the hypothesis that it has several fake runs of at least `run_length` spans.

    Each negative score is tried as a cutoff. The evidence depends on the fraction of the recording in runs at or below
    the cutoff, and not on their number, so neither outliers nor a calibration offset accumulate with the length.

    Returns:
        The lowest LLR of any cutoff, or infinity if the runs with negative scores total at most `run_length` windows.
    """
    starts, ends, scores = np.array(spans).T
    left_overlaps, right_overlaps = _compute_half_overlaps(starts, ends)
    durations = ends - starts - left_overlaps - right_overlaps
    # Morphological closing gives each span the lowest cutoff at which it lies in a run of `run_length` spans.
    padded_scores = np.pad(np.maximum(scores, -MAX_WINDOW_LLR), run_length)
    span_cutoffs = grey_closing(padded_scores, run_length)[run_length:-run_length]
    order = span_cutoffs.argsort()
    cutoffs = span_cutoffs[order]

    # One run is not counted: it is a hypothesis of its own, and a short recording can have one by chance.
    fake_fractions = (durations[order].cumsum() - run_length * (ends - starts).max()) / durations.sum()
    is_candidate = (cutoffs < 0) & (fake_fractions > 0)
    cutoffs = cutoffs[is_candidate]
    noise_penalties = -SCORE_NOISE_SCALE * logit(np.minimum(fake_fractions[is_candidate], 0.5))
    evidence = _compute_effective_sample_size(float(run_length)) * cutoffs
    recording_scores = evidence + noise_penalties - math.log(PARTIAL_FAKE_PRIOR_ODDS)
    return float(np.maximum(recording_scores, cutoffs).min(initial=math.inf))


def _compute_effective_sample_size[Counts: (float, np.ndarray)](window_counts: Counts) -> Counts:
    return window_counts / (1 + (window_counts - 1) * ERROR_CORRELATION)


def _compute_half_overlaps(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return half of each span's overlap with the previous span and with the next span, in seconds."""
    half_overlaps = np.maximum(ends[:-1] - starts[1:], 0) / 2
    return np.r_[0, half_overlaps], np.r_[half_overlaps, 0]
