"""Models saved by a release must load and give the results that the release gave. See tests/fixtures/README.md."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support.non_speech import synthesize_non_speech
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.audio import Audio
from allm.data.options import DEMO_DIRECTORY
from allm.grounding import artefacts

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
EXPECTED_RESULTS = json.loads((FIXTURE_DIRECTORY / "format-1/expected_results.json").read_text())
DEMO_CLIP_NAMES = ["real-001.opus", "fake-001.opus", "real-017.opus", "fake-023.opus"]
SCORE_TOLERANCE = 2e-4  # covers float32 kernels that differ between processors


def synthesize_mains_hum(has_phase_jump):
    times = np.arange(12_000) / 1000
    phase = 2 * np.pi * 50.01 * times + 2 * has_phase_jump * (times > 6)
    hum = sum(0.01 * np.cos(harmonic * phase) for harmonic in (1, 2, 3))
    noise = 0.003 * np.random.default_rng(0).standard_normal(len(times))
    return (hum + noise).astype(np.float32), 1000


def build_inputs(model_name):
    if model_name.startswith("enf"):
        return [synthesize_mains_hum(False), synthesize_mains_hum(True)]
    recordings = [DEMO_DIRECTORY / "test" / name for name in DEMO_CLIP_NAMES]
    return recordings + [(synthesize_speech(2.5, 900, is_fake), SAMPLING_RATE) for is_fake in (False, True)]


def load_stored_model(model_name):
    return allm.load(FIXTURE_DIRECTORY / "format-1" / model_name, device="cpu", dtype="float32")


@pytest.mark.parametrize("model_name", EXPECTED_RESULTS)
def test_stored_model_reproduces_released_scores(model_name):
    results = load_stored_model(model_name).detect(build_inputs(model_name))
    for result, expected in zip(results, EXPECTED_RESULTS[model_name], strict=True):
        assert result.verdict == expected["verdict"]
        assert result.score == pytest.approx(expected["score"], abs=SCORE_TOLERANCE)
        segments = [[segment.start, segment.end, segment.p_fake] for segment in result.segments]
        np.testing.assert_allclose(segments, expected["segments"], atol=SCORE_TOLERANCE)


@pytest.mark.parametrize("model_name", ["cnn-lstm", "coherence", "ensemble", "classifier"])
def test_speech_detection_preserves_released_scores_of_speech_and_rejects_noise(model_name, speech_detection):
    recordings = [DEMO_DIRECTORY / "test" / name for name in DEMO_CLIP_NAMES]
    *results, wind_result = load_stored_model(model_name).detect(
        [*recordings, (synthesize_non_speech("wind"), SAMPLING_RATE)]
    )
    expected_scores = [expected["score"] for expected in EXPECTED_RESULTS[model_name][: len(recordings)]]
    assert [result.score for result in results] == pytest.approx(expected_scores, abs=SCORE_TOLERANCE)
    assert wind_result.reason.startswith("no speech")


def test_stored_rationale_adapter_reproduces_released_rationales():
    model_name = "audio-llm-rationales"
    results = load_stored_model(model_name).detect(build_inputs(model_name), explain=True)
    for result, expected in zip(results, EXPECTED_RESULTS[model_name], strict=True):
        assert result.rationale == expected["rationale"]
        assert result.rationale_source == expected["rationale_source"]


@pytest.mark.parametrize("clip_name", DEMO_CLIP_NAMES)
def test_artefact_features_match_released_values(clip_name):
    with (FIXTURE_DIRECTORY / "artefact_features.csv").open() as file:
        expected = {row["feature"]: float(row[clip_name]) for row in csv.DictReader(file)}
    waveform = Audio.of(DEMO_DIRECTORY / "test" / clip_name).read(SAMPLING_RATE)
    assert [feature.key for feature in artefacts.FEATURES] == list(expected)
    np.testing.assert_allclose(artefacts.measure(waveform), list(expected.values()), rtol=1e-4, atol=1e-3)
