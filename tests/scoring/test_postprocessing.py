import pickle

import pytest
from support.spans import build_partially_fake_spans, build_spans

from allm.results import Reading, Segment
from allm.scoring.calibration import Calibration
from allm.scoring.postprocessing import build_result, format_top_fake_segment, replace_segments


def build_uncalibrated_result(spans):
    return build_result(Reading(spans), Calibration())


@pytest.mark.parametrize("scores", [[float("nan")], [-3, float("inf")]], ids=str)
def test_build_result_reports_non_finite_score_as_error(scores):
    assert build_uncalibrated_result(build_spans(scores)).error


def test_top_fake_segment_is_decisive_run_and_not_lowest_span():
    spans = build_partially_fake_spans(1000, 910, [-4] * 10)
    spans[3] = spans[3]._replace(score=-9)
    result = build_uncalibrated_result(spans)
    assert result.verdict == "fake"
    assert format_top_fake_segment(result) == "most suspect at 1:00:40-1:01:20 (98% fake)"


def test_format_top_fake_segment_qualifies_real_verdict():
    result = build_uncalibrated_result(build_partially_fake_spans(9, 2, [-1]))
    assert "0:08-0:12 (73% fake, too little" in format_top_fake_segment(result)


def test_format_top_fake_segment_returns_none_without_fake_span():
    result = build_uncalibrated_result(build_partially_fake_spans(9, 2, [0.1]))
    assert format_top_fake_segment(result) is None


def test_format_top_fake_segment_omits_time_range_if_fake_throughout():
    result = build_uncalibrated_result(build_spans([-3] * 20 + [1] + [-2] * 9))
    assert format_top_fake_segment(result) == "leans to fake throughout"


def test_replace_segments_updates_suspect():
    result = build_uncalibrated_result(build_spans([-3, 4]))
    updated_result = replace_segments(result, [Segment(0, 4, 0.1), Segment(4, 8, 0.9)])
    assert (result.suspect().start, updated_result.suspect().start) == (0, 4)


def test_suspect_survives_copying_and_is_serialized():
    result = build_uncalibrated_result(build_spans([-3, 4]))
    assert pickle.loads(pickle.dumps(result.add_details(channel=0))).suspect() == result.suspect()
    assert result.to_dict()["suspect_segment"] == {"start": 0, "end": 4, "p_fake": pytest.approx(0.953, abs=1e-3)}
