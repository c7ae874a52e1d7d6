"""A run that is interrupted at any stage and resumed produces the same model as an uninterrupted run."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from allm.detector import Detector
from allm.recipes import run_training
from allm.storage.config import DetectorConfig
from allm.training import trainer as trainer_module

TRAINING_OPTIONS = {
    "encoder_mode": "finetune",
    "grounding": "none",
    "augment": "noise",
    "num_train_epochs": 2,
    "save_steps": 4,
    "save_total_limit": 1,
    "metric_for_best_model": "loss",
    "resume_from_checkpoint": "auto",
}


class SimulatedKill(BaseException):
    pass


@pytest.fixture(scope="module")
def uninterrupted_directory(training_flags_factory, tmp_path_factory):
    return run_training(training_flags_factory(tmp_path_factory.mktemp("uninterrupted"), **TRAINING_OPTIONS))


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize(
    ("target", "attribute", "failing_call_number", "expected_resume_step"),
    [
        (Trainer, "training_step", 3, None),
        (Trainer, "training_step", 7, 4),
        (Trainer, "_save_rng_state", 3, 8),
        (trainer_module, "mark_checkpoint_complete", 2, 4),
        (Detector, "calibrate", 1, 12),
        (DetectorConfig, "save", 1, 12),
    ],
)
def test_resumed_run_matches_uninterrupted_run(
    training_flags_factory,
    run_cli,
    uninterrupted_directory,
    tmp_path,
    monkeypatch,
    target,
    attribute,
    failing_call_number,
    expected_resume_step,
):
    original_function = getattr(target, attribute)
    call_count = 0

    def call_or_raise(*args, **kwargs):
        nonlocal call_count
        call_count += 1
        if call_count == failing_call_number:
            raise SimulatedKill
        return original_function(*args, **kwargs)

    def build_flags(**overrides):
        return training_flags_factory(tmp_path, **TRAINING_OPTIONS | overrides)

    monkeypatch.setattr(target, attribute, call_or_raise)
    with pytest.raises(SimulatedKill):
        run_training(build_flags(hub_token="hf_secret"))
    assert not (tmp_path / "detector.json").exists()
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    if expected_resume_step:
        exit_code, _, _ = run_cli("train", *build_flags(resume_from_checkpoint=None))
        assert exit_code == 2
        _, _, stderr = run_cli("train", *build_flags(seed=1))
        assert "--seed 42, not 1" in stderr

    exit_code, _, stderr = run_cli("train", *build_flags())
    assert exit_code == 0
    if expected_resume_step:
        assert f"checkpoint-{expected_resume_step}." in stderr
    else:
        assert "Resuming" not in stderr
    resumed_weights = load_file(tmp_path / "model.safetensors")
    expected_weights = load_file(uninterrupted_directory / "model.safetensors")
    torch.testing.assert_close(resumed_weights, expected_weights, atol=1e-5, rtol=0)
    assert list_file_names(tmp_path) == list_file_names(uninterrupted_directory)


def test_auto_resume_skips_finished_run(training_flags_factory, run_cli, uninterrupted_directory, corpus_directory):
    flags = training_flags_factory(uninterrupted_directory, **TRAINING_OPTIONS, data=f"{corpus_directory}/train/..")
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0
    assert stderr == f"{uninterrupted_directory} is already finished.\n"
