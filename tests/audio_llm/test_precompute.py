import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from support.tiny_models import synthesize_speech, write_audio

from allm.audio_llm.precompute import sample_balanced_indices
from allm.encoders.whisper import WhisperEncoder
from allm.grounding import egemaps, texture
from allm.model.kernel_ridge import KernelRidgeEnsemble


def record_calls(monkeypatch, owner, name):
    """Wrap the function `name` of `owner`, and return a list that gets one entry per call."""
    calls = []
    original_function = getattr(owner, name)

    def record_call(*arguments):
        calls.append(name)
        return original_function(*arguments)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.fixture
def encoder_calls(monkeypatch):
    """A list with one entry per window that Whisper has encoded."""
    return record_calls(monkeypatch, WhisperEncoder, "embed_inputs")


def test_sample_balanced_indices_keeps_minority_class():
    rng = np.random.default_rng(0)
    is_real = np.arange(1000) < 5
    indices = sample_balanced_indices(is_real, 100, rng)
    assert len(set(indices)) == 100
    assert is_real[indices].sum() == 5
    assert sorted(sample_balanced_indices(is_real, 1000, rng)) == list(range(1000))

    is_real = np.arange(1000) < 300
    assert is_real[sample_balanced_indices(is_real, 100, rng)].sum() == 50


def test_training_extracts_each_view_once_and_uses_out_of_fold_scores(
    training_flags_factory, run_cli, encoder_calls, tmp_path, monkeypatch
):
    artefact_calls = record_calls(monkeypatch, texture, "_compute_harmonic_features")
    forward_calls = []
    original_forward = KernelRidgeEnsemble.forward

    def record_forward(ensemble, normalized_features, folds=None):
        forward_calls.append({"is_training": ensemble.training, "has_folds": folds is not None})
        return original_forward(ensemble, normalized_features, folds)

    monkeypatch.setattr(KernelRidgeEnsemble, "forward", record_forward)
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    flags = training_flags_factory(
        tmp_path / "run", augment="noise,speed,g711", augment_copies=2, num_train_epochs=2, cache_dir=tmp_path / "cache"
    )
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0, stderr

    expected_count = 3 * 24 + 2 * 8  # three views per training window; calibration adds one per validation window
    assert len(encoder_calls) == expected_count
    assert len(artefact_calls) == expected_count
    assert [call["has_folds"] for call in forward_calls if call["is_training"]] == [True] * 12
    assert forward_calls[-1] == {"is_training": False, "has_folds": False}
    eer_by_augmentation = json.loads((tmp_path / "run/training.json").read_text())["held_out_eer"]
    assert list(eer_by_augmentation) == ["clean", "noise", "speed", "g711"]
    assert eer_by_augmentation["clean"] < 0.1


def test_feature_cache_is_reused_across_runs_and_invalidated_by_changes(
    training_flags_factory, run_cli, corpus_directory, encoder_calls, tmp_path, monkeypatch
):
    opensmile_spy = Mock(side_effect=egemaps.load_extractor())
    monkeypatch.setattr(egemaps, "load_extractor", lambda: opensmile_spy)
    data_directory = shutil.copytree(corpus_directory, tmp_path / "data")

    def count_cache_misses(run_name, **overrides):
        """Train, and return the number of windows that the encoder and openSMILE processed."""
        encoder_calls.clear()
        opensmile_spy.reset_mock()
        flags = training_flags_factory(
            tmp_path / run_name, data=data_directory, cache_dir=tmp_path / "cache", num_train_epochs=2, **overrides
        )
        exit_code, _, stderr = run_cli("train", *flags)
        assert exit_code == 0, stderr
        return len(encoder_calls), len(opensmile_spy.call_args_list)

    assert count_cache_misses("first") == (32, 32)
    assert count_cache_misses("repeated", llm_mode="frozen", seed=1) == (0, 0)
    write_audio(data_directory / "train/real/000.flac", synthesize_speech(seed=77))
    assert count_cache_misses("changed file") == (1, 1)
    assert count_cache_misses("changed layers", encoder_layers=2) == (32, 0)
    assert count_cache_misses("changed pooling", audio_tokens_per_second=2) == (32, 0)
    assert count_cache_misses("changed weights", encoder="whisper-v3") == (32, 0)
