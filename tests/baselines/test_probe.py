import json
import sys

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.audio import Audio
from allm.baselines.probe import compute_quantile_ranks
from allm.grounding import artefacts
from allm.metrics.detection import compute_eer


def score_test_split(detector, corpus_directory):
    """Return the scores of the real clips and of the fake clips."""
    results = detector.detect(sorted(corpus_directory.glob("test/*/*")))
    fake_scores, real_scores = np.reshape([result.score for result in results], (2, 5))
    return real_scores, fake_scores


def test_train_selects_best_layer_and_truncates_encoder(probe_directory, corpus_directory):
    report = json.loads((probe_directory / "training.json").read_text())
    assert [metrics["layer"] for metrics in report["validation"]] == [0, 1, 2, 3]
    assert report["layer"] == max(report["validation"], key=lambda metrics: metrics["auc"])["layer"]
    detector = allm.load(probe_directory)
    assert detector.pooler.encoder.num_layers == max(1, report["layer"])
    assert compute_eer(*score_test_split(detector, corpus_directory)) <= 0.2


def test_scores_match_sklearn_pipeline_on_transformers_features(
    trained_model_factory, base_model_factory, corpus_directory
):
    encoder_directory = base_model_factory("wav2vec2")
    model_directory = trained_model_factory("probe", "--encoder", encoder_directory, "--layer", 2, "--dtype", "float32")
    reference_encoder = transformers.Wav2Vec2Model.from_pretrained(encoder_directory).eval()

    @torch.no_grad()
    def compute_pooled_features(waveform):
        inputs = transformers.Wav2Vec2FeatureExtractor()(waveform, sampling_rate=SAMPLING_RATE, return_tensors="pt")
        frames = reference_encoder(**inputs, output_hidden_states=True).hidden_states[2][0].numpy()
        return np.r_[frames.mean(0), frames.std(0)]

    train_paths = sorted(corpus_directory.glob("train/*/*"))
    train_features = [compute_pooled_features(Audio.of(path).read(SAMPLING_RATE)) for path in train_paths]
    (layer_metrics,) = json.loads((model_directory / "training.json").read_text())["validation"]
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(alpha=layer_metrics["penalty"]))
    pipeline.fit(train_features, [path.parent.name == "real" for path in train_paths])

    waveforms = [synthesize_speech(0.6, 1), synthesize_speech(2, 2, fake=True), synthesize_speech(1, 3)]
    expected_scores = pipeline.decision_function([compute_pooled_features(waveform) for waveform in waveforms])
    tolerance = 0.02 * np.abs(expected_scores).max()
    assert allm.load(model_directory).score_windows(waveforms) == pytest.approx(expected_scores, abs=tolerance)


def test_train_rejects_out_of_range_layer(run_cli, base_model_factory, corpus_directory, tmp_path):
    flags = ("--encoder", base_model_factory("whisper"), "--layer", 4, "--data", corpus_directory)
    exit_code, _, stderr = run_cli("train", "--detector", "probe", *flags, "--output_dir", tmp_path)
    assert exit_code == 2
    assert "--layer must be at most 3" in stderr


@pytest.mark.parametrize("encoder_names", [[], ["wav2vec2", "dac"]])
def test_train_uses_artefact_features_without_opensmile(
    encoder_names, trained_model_factory, base_model_factory, corpus_directory, monkeypatch
):
    monkeypatch.setitem(sys.modules, "opensmile", None)
    encoder_flags = [*map(base_model_factory, encoder_names), "--artefacts"] if encoder_names else ["none"]
    flags = ("--encoder", *encoder_flags, "--window_seconds", 1, "--dtype", "float32")
    model_directory = trained_model_factory("probe", *flags)
    detector = allm.load(model_directory)
    assert (model_directory / "encoder.json").exists() == bool(encoder_names)
    encoder_feature_count = 2 * detector.pooler.encoder.width if encoder_names else 0
    assert len(detector.weight) == len(artefacts.measure(synthesize_speech())) + encoder_feature_count
    real_scores, fake_scores = score_test_split(detector, corpus_directory)
    assert fake_scores.max() < real_scores.min()


def test_compute_quantile_ranks_handles_heavy_tails_and_ties():
    rng = np.random.default_rng(0)
    heavy_tailed_column = rng.standard_cauchy(2000)
    sparse_column = rng.exponential(size=2000) * (rng.random(2000) < 0.3)
    features = np.column_stack([heavy_tailed_column, sparse_column, np.ones(2000)])
    quantiles = np.quantile(features, np.linspace(0, 1, 257), axis=0).T
    assert compute_quantile_ranks(features, quantiles) == pytest.approx(rankdata(features, axis=0) / 2000, abs=0.01)
    outliers = np.array([[-1e30] * 3, [1e30] * 3])
    assert compute_quantile_ranks(outliers, quantiles).tolist() == [[0] * 3, [1] * 3]
