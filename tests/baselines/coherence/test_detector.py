import json

import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

import allm


@pytest.fixture(scope="module")
def target_directory(tmp_path_factory):
    """Unlabelled audio with more noise than the training corpus."""
    directory = tmp_path_factory.mktemp("target")
    for seed in range(12):
        noise = 0.05 * np.random.default_rng(seed).standard_normal(SAMPLING_RATE)
        write_audio(directory / f"{seed}.flac", synthesize_speech(1, seed) + noise)
    return directory


def test_score_is_invariant_to_batch_and_gain(coherence_directory):
    detector = allm.load(coherence_directory)
    waveforms = [synthesize_speech(seconds, seed) for seed, seconds in enumerate((1, 2.2, 6))]
    clips = [(waveform, SAMPLING_RATE) for waveform in waveforms]
    results = [detector.detect(clip) for clip in clips]
    assert detector.detect(clips) == results
    assert detector.detect((waveforms[1] / 16, SAMPLING_RATE)).score == results[1].score
    assert [(segment.start, segment.end) for segment in results[1].segments] == [(0, 1.25), (1, 2)]


def test_detect_reports_reason_for_unscorable_input(coherence_directory):
    clips = [(synthesize_speech(0.9), SAMPLING_RATE), (np.zeros(3 * SAMPLING_RATE), SAMPLING_RATE), b"text"]
    short_result, silent_result, invalid_result = allm.load(coherence_directory).detect(clips)
    assert short_result.verdict == "undetermined"
    assert short_result.reason == "too short: 0.9 s of audio, and at least 1 s is needed"
    assert silent_result.verdict == "undetermined"
    assert silent_result.reason.startswith("silence:")
    assert invalid_result.error.startswith("not audio")


def test_shap_contributions_sum_to_score_minus_constant_bias(coherence_directory, corpus_directory, run_cli):
    _, stdout, _ = run_cli("detect", coherence_directory, corpus_directory / "train", "--json", "--explain")
    results = [json.loads(line, parse_constant=pytest.fail) for line in stdout.splitlines()]
    assert np.ptp([result["score"] for result in results]) > 0.5
    biases = []
    for result in results:
        biases.append(result["score"] - sum(entry["contribution"] for entry in result["evidence"]))
    assert np.ptp(biases) < 1e-4
    top_entry = results[0]["evidence"][0]
    assert (top_entry["start"], top_entry["end"]) == (0, 1)
    assert f"{top_entry['feature']} = {top_entry['value']:.4g}" in results[0]["rationale"]


def test_percentile_rule_uses_threshold_from_training(trained_model_factory, coherence_flags, target_directory):
    rule_flags = ("--rule", "percentile", "--percentile", 25, "--target_data", target_directory)
    detector = allm.load(trained_model_factory("coherence", *coherence_flags, *rule_flags))
    results = detector.detect(sorted(target_directory.iterdir()), explain=True)
    results.sort(key=lambda result: result.evidence[0]["value"])
    assert [result.verdict for result in results] == ["fake"] * 3 + ["real"] * 9
    assert detector.detect(results[0].path).verdict == "fake"


def test_batch_percentile_rule_ranks_within_batch_and_warns(trained_model_factory, coherence_flags, target_directory):
    detector = allm.load(trained_model_factory("coherence", *coherence_flags, "--rule", "batch_percentile"))
    results = detector.detect(sorted(target_directory.iterdir()))
    results.sort(key=lambda result: result.score)
    assert [result.verdict for result in results] == ["fake"] * 6 + ["real"] * 6
    assert [result.verdict for result in detector.detect([results[0].path, results[1].path])] == ["fake", "real"]
    assert any("depends on the other files" in warning for warning in results[0].warnings)
    assert detector.detect(results[0].path).verdict == "undetermined"


@pytest.mark.parametrize("method", ["coral", "mmd"])
def test_adaptation_changes_trees_and_saves_no_target_data(
    method, trained_model_factory, coherence_flags, target_directory, coherence_directory
):
    adaptation_flags = ("--selection", "none", "--adaptation", method, "--target_data", target_directory)
    adapted_directory = trained_model_factory("coherence", *coherence_flags, *adaptation_flags)
    assert (adapted_directory / "trees.json").read_text() != (coherence_directory / "trees.json").read_text()
    assert allm.load(adapted_directory).detect(target_directory / "0.flac").score is not None
    assert {path.name for path in adapted_directory.iterdir()} == {path.name for path in coherence_directory.iterdir()}
    assert str(target_directory) not in (adapted_directory / "detector.json").read_text()
