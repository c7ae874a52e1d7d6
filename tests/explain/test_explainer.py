import shutil
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.findings import GROUPS
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.errors import AllmError
from allm.explain.features import ablate_features, list_acoustic_features
from allm.explain.groups import compute_shapley_values

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1/audio-llm-rationales"
FAKE_WAVEFORM = synthesize_speech(1, 1003, fake=True)
FAKE_CLIP = (FAKE_WAVEFORM, SAMPLING_RATE)


@pytest.fixture(scope="module")
def detector(model_directory):
    return allm.load(model_directory)


def compute_ablated_score(detector, waveform, features, ablate_embedding=False):
    """Return the calibrated score of one window with `features` ablated, without using the explainer."""
    feature_values = ablate_features(detector.processor.extract_features(waveform), features)
    audio = detector.model.projector.centre[None].numpy() if ablate_embedding else waveform
    calibration = detector.config.calibration
    raw_score = detector.model(**detector.processor.collate_batch([audio], [feature_values])).scores.item()
    return calibration.scale * raw_score + calibration.offset


def test_shapley_estimate_is_exact_for_pairwise_interactions():
    weights = np.random.default_rng(0).normal(size=(3, 3))

    def compute_score(is_present):
        return float(is_present @ weights @ is_present)

    def ablate_window(window, features, ablate_embedding):
        return np.array([*(group.features[0] not in features for group in GROUPS[:2]), not ablate_embedding], float)

    scorer = SimpleNamespace(ablate_window=ablate_window, score_windows=lambda windows: map(compute_score, windows))
    expected = np.zeros(3)
    for order in permutations(range(3)):
        is_present = np.zeros(3)
        for index in order:
            previous_score = compute_score(is_present)
            is_present[index] = 1
            expected[index] += (compute_score(is_present) - previous_score) / 6
    assert compute_shapley_values(scorer, None, GROUPS)[0] == pytest.approx(expected)


def test_attributions_sum_to_score_of_decisive_window_minus_baseline(detector):
    waveform = np.concatenate([synthesize_speech(1, 7), *(synthesize_speech(1, seed, True) for seed in (1008, 1009))])
    result = detector.detect((waveform, SAMPLING_RATE), explain=True)
    assert result.verdict == "fake"
    assert "The main reason is" in result.rationale
    assert result.rationale.endswith("<answer>fake</answer>")

    segment = max(result.segments, key=lambda segment: segment.p_fake)
    window = waveform[round(segment.start * SAMPLING_RATE) : round(segment.end * SAMPLING_RATE)]
    features_by_key = {feature.key: feature for feature in list_acoustic_features(detector.processor)}
    score = compute_ablated_score(detector, window, [])
    baseline = compute_ablated_score(detector, window, list(features_by_key.values()), ablate_embedding=True)
    assert len(result.attributions) == 6
    assert sum(item["effect"] for item in result.attributions) == pytest.approx(score - baseline, abs=1e-3)
    assert result.evidence
    for citation in result.evidence:
        feature = features_by_key[citation["feature"]]
        assert citation["effect"] < 1e-3  # an example never opposes the verdict
        assert (citation["start"], citation["end"]) == (segment.start, segment.end)
        assert citation["value"] == feature.get_value(detector.processor.extract_features(window))
        assert citation["effect"] == pytest.approx(score - compute_ablated_score(detector, window, [feature]), abs=1e-3)


def test_effects_below_threshold_are_not_cited(detector, monkeypatch):
    calibration = detector.config.calibration
    scaled_calibration = replace(calibration, scale=calibration.scale / 1000, offset=calibration.offset / 1000)
    monkeypatch.setattr(detector, "config", replace(detector.config, calibration=scaled_calibration))
    result = detector.detect(FAKE_CLIP, explain=True)
    assert result.evidence == []
    assert "too few signs" in result.rationale


def test_bfloat16_ablation_scores_are_batch_invariant(model_directory):
    detector = allm.load(model_directory, dtype="bfloat16")
    initial_score = detector.detect(FAKE_CLIP).score
    scorer = detector.build_explainer().scorer
    (window,) = scorer.encode_windows([FAKE_WAVEFORM])
    feature_groups = [[], scorer.features, scorer.features[::2]]
    single_scores = [scorer.score_ablations(window, [features])[0] for features in feature_groups]
    assert scorer.score_ablations(window, feature_groups) == pytest.approx(single_scores, abs=1e-4)
    assert detector.detect(FAKE_CLIP, explain=True).score == initial_score


def test_model_without_llm_or_features_attributes_score_to_embedding(run_cli, training_flags_factory, tmp_path):
    flags = training_flags_factory(tmp_path, llm="none", artefacts=False, writer_steps=None, max_steps=1)
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0, stderr
    result = allm.load(tmp_path).detect(FAKE_CLIP, explain=True)
    assert result.rationale_source == "template"
    assert [item["group"] for item in result.attributions] == ["embedding"]


def test_format1_model_answers_with_rationale_and_names_upgrade_command():
    detector = allm.load(FORMAT1_DIRECTORY)
    conversation = detector.conversation(FAKE_CLIP)
    with torch.inference_mode():
        expected_rationale = detector.detect(FAKE_CLIP, explain=True).rationale
    assert " ".join(conversation.ask("Who is it?")) == expected_rationale
    assert "--chat_only true" in conversation.result.warnings[-1]


def test_corrupt_format1_adapter_fails_only_with_explain(tmp_path):
    directory = shutil.copytree(FORMAT1_DIRECTORY, tmp_path / "model")
    (directory / "writer.safetensors").write_bytes(b"x")
    detector = allm.load(directory)
    assert detector.detect(FAKE_CLIP).verdict == "fake"
    with pytest.raises(AllmError, match=r"writer\.safetensors is corrupt"):
        detector.detect(FAKE_CLIP, explain=True)
