import numpy as np
import pytest
from support.spans import build_partially_fake_spans, build_spans

from allm.results import Span
from allm.scoring.aggregation import aggregate_scores, compute_time_weighted_mean


@pytest.mark.parametrize("score", [-30, -1.5, 0, 0.2, 3])
@pytest.mark.parametrize("span_count", [1, 2, 900])
def test_aggregate_scores_preserves_constant_score(score, span_count):
    assert aggregate_scores(build_spans([score] * span_count)) == pytest.approx(score)


def test_aggregate_scores_counts_overlap_once():
    assert aggregate_scores([Span(0, 4, 2), Span(4, 8, 2), Span(6, 10, 4)]) == pytest.approx(2.6)


@pytest.mark.parametrize("span_count", [15, 150])
def test_aggregate_scores_adds_search_penalty_to_single_fake_span(span_count):
    spans = build_partially_fake_spans(span_count, 6, [-4])
    assert aggregate_scores(spans) == pytest.approx(-4 + np.log(2 * span_count))


def test_aggregate_scores_gives_more_weight_to_adjacent_fake_spans():
    adjacent_spans = build_partially_fake_spans(15, 6, [-2.5, -2.5])
    separate_spans = build_partially_fake_spans(15, 6, [-2.5, 4, 4, -2.5])
    assert aggregate_scores(adjacent_spans) < 0 < aggregate_scores(separate_spans)


def test_aggregate_scores_detects_fake_run_but_ignores_single_outlier():
    spans_with_run = build_partially_fake_spans(150, 70, [-3.5] * 6)
    spans_with_outlier = build_partially_fake_spans(150, 70, [-50])
    assert aggregate_scores(spans_with_run) < 0 < aggregate_scores(spans_with_outlier)


def test_aggregate_scores_downweights_short_span():
    assert aggregate_scores([Span(0, 4, 1), Span(6, 6.6, -4), Span(8, 12, 1)]) > 0


def test_aggregate_scores_is_bounded_and_monotonic():
    rng = np.random.default_rng(0)
    for _ in range(200):
        span_count = rng.integers(2, 40)
        durations = np.minimum(rng.uniform(0.5, 8, span_count), 4)
        ends = np.cumsum(durations * rng.choice([0.6, 1, 3], span_count))
        scores = rng.uniform(-4, 4) + 2 * rng.standard_t(3, span_count)
        spans = np.c_[ends - durations, ends, scores]
        score = aggregate_scores(spans)
        assert scores.min() - 1e-9 <= score <= compute_time_weighted_mean(spans)
        spans[rng.integers(span_count), 2] -= rng.exponential(2)
        assert aggregate_scores(spans) <= score + 1e-9


@pytest.mark.parametrize("correlation", [0, 0.4])
@pytest.mark.parametrize("span_count", [15, 150])
@pytest.mark.parametrize("sign", [1, -1])
def test_recording_error_rate_does_not_exceed_span_error_rate(sign, span_count, correlation):
    """The scores are true LLRs with an EER of 9%. `correlation` is the fraction of variance shared within a file."""
    rng = np.random.default_rng(0)
    recording_noise = correlation**0.5 * rng.standard_normal((500, 1))
    span_noise = (1 - correlation) ** 0.5 * rng.standard_normal((500, span_count))
    span_scores = sign * 3.6 + 7.2**0.5 * (recording_noise + span_noise)
    recording_scores = np.array([aggregate_scores(build_spans(scores)) for scores in span_scores])
    assert np.mean(sign * recording_scores < 0) <= np.mean(sign * span_scores < 0)


@pytest.mark.parametrize("span_count", [5, 15, 150, 900, 9000])
@pytest.mark.parametrize(
    "pattern", [[4, 4, 4, -4, -4], [2.5, 2.5, 2.5, -2.5, -2.5], [3, -3], [4, 4, 4, -4], [-4, -4] + [4] * 8], ids=str
)
def test_aggregate_scores_detects_separate_fake_runs_at_every_length(pattern, span_count):
    assert aggregate_scores(build_spans(np.resize(pattern, span_count))) < 0


def test_aggregate_scores_detects_mixture_with_noisy_scores():
    scores = np.resize([3.6, 3.6, 3.6, -3.6, -3.6], (20, 900)) + np.random.default_rng(0).normal(0, 2.7, (20, 900))
    assert max(aggregate_scores(build_spans(recording_scores)) for recording_scores in scores) < 0


@pytest.mark.parametrize("span_count", [150, 900])
@pytest.mark.parametrize(("degrees_of_freedom", "outlier_fraction"), [(100, 0), (3, 0), (100, 0.03)])
def test_mixture_adds_no_false_alarms_on_long_real_recordings(
    monkeypatch, span_count, degrees_of_freedom, outlier_fraction
):
    """Each recording has its own offset, and its scores have normal tails, heavy tails or extreme outliers."""
    rng = np.random.default_rng(0)
    scores = rng.normal(3.6, 1.7, (60, 1)) + 2 * rng.standard_t(degrees_of_freedom, (60, span_count))
    scores[rng.random(scores.shape) < outlier_fraction] = -10

    def count_false_alarms():
        return sum(aggregate_scores(np.array(build_spans(recording_scores))) < 0 for recording_scores in scores)

    false_alarm_count = count_false_alarms()
    monkeypatch.setattr("allm.scoring.aggregation._compute_mixture_score", lambda spans, run_length: np.inf)
    assert false_alarm_count == count_false_alarms()
