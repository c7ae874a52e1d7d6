import json

import numpy as np
import pytest
from safetensors.torch import load_file
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.cli import main
from allm.training.datasets import AugmentedWindowDataset

BASE_FLAGS = ("--window_seconds", 1, "--crop_seconds", 0.5, "--per_device_train_batch_size", 8, "--dtype", "float32")
CONVERGENCE_FLAGS = ("--num_train_epochs", 5, "--learning_rate", 0.003, "--metric_for_best_model", "loss")


@pytest.fixture(params=["cnn-lstm", "mfaan"])
def spectral_directory(request, trained_model_factory):
    return trained_model_factory(request.param, *BASE_FLAGS, *CONVERGENCE_FLAGS)


def test_trained_model_classifies_test_split(spectral_directory, corpus_directory, run_cli):
    exit_code, stdout, _ = run_cli("detect", spectral_directory, corpus_directory / "test", "--json")
    assert exit_code == 0
    assert [json.loads(line)["verdict"] for line in stdout.splitlines()] == ["fake"] * 5 + ["real"] * 5


def test_model_directory_contains_no_pickles(spectral_directory):
    assert {path.suffix for path in spectral_directory.iterdir()} <= {".json", ".safetensors", ".yaml", ".npz", ".npy"}


def test_score_is_invariant_to_batch_gain_and_dtype(spectral_directory):
    detector = allm.load(spectral_directory)
    clips = [(synthesize_speech(seconds, 7), SAMPLING_RATE) for seconds in (0.6, 1, 2.5)]
    expected_scores = [detector.detect(clip).score for clip in clips]
    assert [result.score for result in detector.detect(clips)] == pytest.approx(expected_scores, abs=1e-4)
    attenuated_result = detector.detect((synthesize_speech(1, 7) / 8, SAMPLING_RATE))
    assert attenuated_result.score == pytest.approx(expected_scores[1], abs=1e-3)
    bfloat16_result = allm.load(spectral_directory, dtype="bfloat16").detect(clips[1])
    assert bfloat16_result.score == pytest.approx(expected_scores[1], abs=0.3)


def test_detect_returns_undetermined_for_short_clip(spectral_directory):
    result = allm.load(spectral_directory).detect((synthesize_speech(0.3), SAMPLING_RATE))
    assert result.verdict == "undetermined"
    assert result.reason == "too short: 0.3 s of audio, and at least 0.5 s is needed"


def test_resumed_augmented_run_matches_uninterrupted_run(
    trained_model_factory, corpus_directory, tmp_path, monkeypatch
):
    flags = (*BASE_FLAGS, "--num_train_epochs", 2, "--augment", "noise", "--load_best_model_at_end", "false")
    expected_weights = load_file(trained_model_factory("mfaan", *flags) / "model.safetensors")
    argv = [*map(str, ("train", "--detector", "mfaan", "--data", corpus_directory, "--output_dir", tmp_path, *flags))]

    def interrupt_second_epoch(self, epoch):
        if epoch:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(AugmentedWindowDataset, "set_epoch", interrupt_second_epoch)
        main(argv)
    main([*argv, "--resume_from_checkpoint", str(tmp_path / "checkpoint-3")])
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        np.testing.assert_allclose(tensor, expected_weights[name], atol=1e-6)
