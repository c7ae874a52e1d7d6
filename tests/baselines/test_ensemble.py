import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.baselines.coherence.detector import CoherenceDetector
from allm.baselines.ensemble import combine_scores, fit_weights
from allm.detector import DetectionTask
from allm.results import Result
from allm.scoring.postprocessing import DEMO_WARNING
from allm.storage.fingerprints import load_fingerprints


@pytest.fixture
def member_directories(probe_directory, coherence_directory):
    return [probe_directory, coherence_directory]


def get_time_ranges(result):
    return [(segment.start, segment.end) for segment in result.segments]


def get_evidence_values(result):
    return [entry["value"] for entry in result.evidence]


def test_detect_averages_p_fake_over_members_with_scores(member_directories, run_cli, tmp_path):
    member_copies = [shutil.copytree(path, tmp_path / str(index)) for index, path in enumerate(member_directories)]
    exit_code, _, _ = run_cli("fuse", *member_copies, "--weights", 3, 1, "--output_dir", tmp_path / "fused")
    assert exit_code == 0
    for member_copy in member_copies:
        shutil.rmtree(member_copy)
    clips = [
        (synthesize_speech(5, 5), SAMPLING_RATE),
        (synthesize_speech(0.7, 6, fake=True), SAMPLING_RATE),  # too short for the coherence detector
        (synthesize_speech(0.2), SAMPLING_RATE),  # too short for both members
        b"no audio",
    ]
    probe_results, coherence_results = (allm.load(path).detect(clips) for path in member_directories)
    full_result, partial_result, unscored_result, error_result = allm.load(tmp_path / "fused").detect(
        clips, explain=True
    )

    assert full_result.p_fake == pytest.approx(0.75 * probe_results[0].p_fake + 0.25 * coherence_results[0].p_fake)
    assert get_time_ranges(full_result) == get_time_ranges(coherence_results[0])
    expected_p_fake = 0.75 * probe_results[0].segments[0].p_fake + 0.25 * coherence_results[0].segments[0].p_fake
    assert full_result.segments[0].p_fake == pytest.approx(expected_p_fake)
    assert {entry["member"] for entry in full_result.evidence} == {2}

    assert partial_result.p_fake == pytest.approx(probe_results[1].p_fake)
    assert [member["weight"] for member in partial_result.members] == [1, 0]
    assert "at least 1 s is needed" in partial_result.rationale

    assert unscored_result.verdict == "undetermined"
    assert "at least 0.5 s" in unscored_result.reason
    assert error_result.error == probe_results[3].error


def test_detect_per_channel_matches_mono_scores_and_evidence(member_directories, run_cli, tmp_path):
    run_cli("fuse", *member_directories, "--output_dir", tmp_path / "fused")
    detector = allm.load(tmp_path / "fused")
    waveforms = [synthesize_speech(3, 1), synthesize_speech(3, 2, fake=True)]
    stereo_result = detector.detect((np.stack(waveforms), SAMPLING_RATE), explain=True, per_channel=True)
    for channel_result, waveform in zip(stereo_result.channels, waveforms, strict=True):
        mono_result = detector.detect((waveform, SAMPLING_RATE), explain=True)
        assert channel_result.score == pytest.approx(mono_result.score, abs=0.01)
        assert get_evidence_values(channel_result) == pytest.approx(get_evidence_values(mono_result))


def test_fuse_threshold_changes_verdict_but_not_p_fake(member_directories, run_cli, tmp_path):
    clip = (synthesize_speech(1, 3), SAMPLING_RATE)
    expected_p_fake = np.mean([allm.load(path).detect(clip).p_fake for path in member_directories])
    for expected_verdict, threshold in (("fake", 0.99 * expected_p_fake), ("real", 1.01 * expected_p_fake)):
        output_directory = tmp_path / expected_verdict
        run_cli("fuse", *member_directories, "--threshold", threshold, "--output_dir", output_directory)
        result = allm.load(output_directory).detect(clip)
        assert result.verdict == expected_verdict
        assert result.p_fake == pytest.approx(expected_p_fake)


@pytest.fixture
def members_with_warnings(probe_directory, classifier_factory, tmp_path):
    """The directories of a demo model, named `demo`, and of an uncalibrated third-party classifier."""
    demo_detector = allm.load(probe_directory)
    demo_detector.config = replace(demo_detector.config, demo=True)
    demo_detector.save(tmp_path / "demo")
    return [tmp_path / "demo", classifier_factory("real", "fake")]


def test_detect_propagates_member_warnings(members_with_warnings, run_cli, tmp_path):
    run_cli("fuse", *members_with_warnings, "--output_dir", tmp_path / "fused")
    result = allm.load(tmp_path / "fused").detect((synthesize_speech(), SAMPLING_RATE))
    demo_warning, calibration_warning = result.warnings
    assert demo_warning == DEMO_WARNING
    assert "publisher" in calibration_warning


def test_fuse_and_train_fit_same_weights_and_calibration(members_with_warnings, corpus_directory, run_cli, tmp_path):
    run_cli("fuse", *members_with_warnings, "--data", corpus_directory, "--output_dir", tmp_path / "fused")
    # `demo` is relative to the parent of --output_dir.
    train_flags = ("--detector", "ensemble", "--members", "demo", members_with_warnings[1], "--data", corpus_directory)
    run_cli("train", *train_flags, "--output_dir", tmp_path / "trained")
    clip = (synthesize_speech(), SAMPLING_RATE)
    fused_result = allm.load(tmp_path / "fused").detect(clip)
    trained_result = allm.load(tmp_path / "trained").detect(clip)
    assert fused_result.warnings == trained_result.warnings == [DEMO_WARNING]
    assert fused_result.members[0]["weight"] > 0.5
    assert trained_result.score == pytest.approx(fused_result.score)
    assert str(tmp_path) not in (tmp_path / "trained/detector.json").read_text()

    exit_code, _, _ = run_cli("eval", tmp_path / "fused", "--data", corpus_directory, "--output_dir", tmp_path / "eval")
    assert exit_code == 0
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["results"][0]["eer"] <= 0.2


def test_fit_weights_ranks_members_by_separability_with_missing_scores():
    rng = np.random.default_rng(0)
    is_real = rng.random(600) < 0.3
    separabilities = np.array([3.0, 1.5, 0.0])
    class_means = separabilities**2 * np.where(is_real, 0.5, -0.5)[:, None]
    scores = class_means + np.maximum(separabilities, 1) * rng.standard_normal((600, 3))
    member_results = []
    for recording_scores in scores:
        member_results.append([Result(None, score=None if rng.random() < 0.2 else score) for score in recording_scores])
    weights = fit_weights(member_results, is_real)
    assert weights[0] > weights[1] > weights[2] > 0
    assert sum(weights) == pytest.approx(1)


def test_combine_scores_does_not_saturate():
    assert combine_scores(np.array([900.0, 900.0, np.nan]), np.array([0.2, 0.3, 0.5])) == pytest.approx(900)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--weights", "1"], "one number for each of the 2"),
        (["--weights", "1,0"], "above 0"),
        (["--weights", "1", "nan"], "above 0"),
        (["--threshold", "30"], "between 0 and 1"),
    ],
)
def test_fuse_rejects_invalid_options_without_writing(flags, expected_message, probe_directory, run_cli, tmp_path):
    exit_code, _, stderr = run_cli("fuse", probe_directory, probe_directory, "--output_dir", tmp_path / "fused", *flags)
    assert exit_code == 2
    assert expected_message in stderr
    assert not (tmp_path / "fused").exists()


def test_fuse_rejects_output_directory_with_model(member_directories, run_cli):
    _, _, stderr = run_cli("fuse", *member_directories, "--output_dir", member_directories[0])
    assert "already holds a model" in stderr


def test_fuse_rejects_members_with_different_tasks(member_directories, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(CoherenceDetector, "task", DetectionTask("edits"))
    _, _, stderr = run_cli("fuse", *member_directories, "--output_dir", tmp_path)
    assert "coherence detects edits" in stderr


def test_hub_round_trip_preserves_members(member_directories, corpus_directory, fake_hub, run_cli, tmp_path):
    run_cli("fuse", *member_directories, "--data", corpus_directory, "--output_dir", tmp_path)
    assert len(load_fingerprints(tmp_path)["calibration"]) == 8
    exit_code, _, _ = run_cli("push", tmp_path, "lab/fused")
    assert exit_code == 0
    for file_name, content in fake_hub.repos["lab/fused"]["files"].items():
        assert str(tmp_path.parent).encode() not in content, file_name
    clip = (synthesize_speech(2), SAMPLING_RATE)
    assert allm.load("lab/fused").detect(clip) == allm.load(tmp_path).detect(clip)
