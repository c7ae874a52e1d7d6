"""Short training runs with every encoder, training mode and LLM."""

import json
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support.tiny_models import ENCODERS, SAMPLING_RATE, synthesize_speech

import allm
from allm.model.loading import load_model_and_processor
from allm.model.modeling import AllmModel
from allm.training.trainer import DetectorTrainer

CLIPS = [(synthesize_speech(seconds, seed), SAMPLING_RATE) for seed, seconds in enumerate((1.0, 0.61, 0.83))]
SHORT_RUN_SETTINGS = {
    "max_steps": 2,
    "warmup_steps": 0,
    "weight_decay": 0,
    "grounding": "none",
    "artefacts": False,
    "eval_strategy": "no",
    "save_strategy": "no",
}
CODECS = ("dac", "speechtokenizer")
MODE_COMBINATIONS = [
    (encoder, encoder_mode, llm_mode)
    for encoder, encoder_mode, llm_mode in product(
        ("whisper", "xls-r", "wavlm", "eat", *CODECS), ("frozen", "weighted", "finetune"), ("frozen", "lora")
    )
    if not (encoder in CODECS and encoder_mode == "weighted")
]
MODE_COMBINATIONS += [("whisper", "lora", "lora"), ("wavlm", "lora", "frozen")]
ALWAYS_FROZEN_MODULES = ("embed_positions", "feature_extractor", "quantizers", "books", "audio_bos_eos_token")
ZERO_GRADIENT_SUFFIX = "k_proj.bias"  # softmax is invariant to it, so its gradient is only rounding error


class TrainingRun(NamedTuple):
    directory: Path
    initial_parameters: dict[str, torch.Tensor]
    model: AllmModel  # the instance that was trained


@pytest.fixture
def training_run_factory(training_flags_factory, run_cli, tmp_path, monkeypatch):
    """A function that runs `allm train` with the given settings, and returns a `TrainingRun`."""
    captured = {}
    original_train = DetectorTrainer.train

    def capture_model(trainer, *arguments):
        captured["model"] = trainer.model
        captured["parameters"] = {name: value.detach().clone() for name, value in trainer.model.named_parameters()}
        return original_train(trainer, *arguments)

    def run_training(run_name="run", **overrides):
        directory = tmp_path / run_name
        exit_code, _, stderr = run_cli("train", *training_flags_factory(directory, **SHORT_RUN_SETTINGS | overrides))
        assert exit_code == 0, stderr
        return TrainingRun(directory, captured["parameters"], captured["model"].eval())

    monkeypatch.setattr(DetectorTrainer, "train", capture_model)
    return run_training


def is_expected_to_train(parameter_name, encoder_mode):
    if parameter_name.startswith("encoder.") and "lora_" not in parameter_name:
        return encoder_mode == "finetune" and not any(module in parameter_name for module in ALWAYS_FROZEN_MODULES)
    return "lora_" in parameter_name or not parameter_name.startswith("llm.")


def assert_expected_parameters_changed(run, encoder_mode):
    checked_names = {name for name in run.initial_parameters if not name.endswith(ZERO_GRADIENT_SUFFIX)}
    changed_names = {
        name for name, value in run.model.named_parameters() if not torch.equal(value, run.initial_parameters[name])
    }
    expected_names = {name for name in checked_names if is_expected_to_train(name, encoder_mode)}
    assert changed_names & checked_names == expected_names


@torch.no_grad()
def assert_saved_model_matches_trained_model(run):
    detector = allm.load(run.directory)
    trained_scores = run.model(**detector.processor(CLIPS)).scores
    saved_scores = torch.cat([detector.model(**detector.processor(clip)).scores for clip in CLIPS])
    assert trained_scores.std() > 1e-3
    torch.testing.assert_close(saved_scores, trained_scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("encoder", "encoder_mode", "llm_mode"), MODE_COMBINATIONS)
def test_training_updates_and_saves_expected_parameters(training_run_factory, encoder, encoder_mode, llm_mode):
    run = training_run_factory(encoder=encoder, encoder_mode=encoder_mode, llm_mode=llm_mode)
    assert any("lora_" in name for name in run.initial_parameters if name.startswith("llm.")) == (llm_mode == "lora")
    assert_expected_parameters_changed(run, encoder_mode)
    assert_saved_model_matches_trained_model(run)


@pytest.mark.parametrize(
    "overrides",
    [
        {"llm": "qwen3", "encoder": "wav2vec2", "encoder_mode": "finetune", "activation_checkpointing": True},
        {"llm": "omni", "encoder_mode": "frozen"},
        {"llm": "omni", "encoder_mode": "finetune", "grounding": "full", "activation_checkpointing": True},
        {"llm": "none", "encoder_mode": "finetune", "grounding": "compact"},
        {"encoder": "whisper-v3", "encoder_mode": "frozen", "config": "paper", "per_device_train_batch_size": 1},
    ],
    ids=str,
)
def test_training_supports_other_llms(training_run_factory, overrides):
    run = training_run_factory(**overrides)
    assert_expected_parameters_changed(run, overrides["encoder_mode"])
    assert_saved_model_matches_trained_model(run)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_encoder_trains_and_scores_in_bfloat16(training_run_factory, encoder):
    run = training_run_factory(encoder=encoder, encoder_mode="finetune", dtype="bfloat16", max_steps=1)
    waveforms = [waveform for waveform, _ in CLIPS]
    bfloat16_scores = allm.load(run.directory, dtype="bfloat16").score_windows(waveforms)
    float32_scores = allm.load(run.directory, dtype="float32").score_windows(waveforms)
    assert bfloat16_scores != float32_scores
    assert bfloat16_scores == pytest.approx(float32_scores, abs=0.5)


def test_each_module_uses_its_learning_rate(training_run_factory):
    run = training_run_factory(
        encoder_mode="finetune", max_steps=1, learning_rate=1e-2, encoder_learning_rate=1e-3, llm_learning_rate=1e-4
    )
    for prefix, learning_rate in {"projector.": 1e-2, "encoder.": 1e-3, "llm.": 1e-4}.items():
        updates = [
            (value - run.initial_parameters[name]).abs().max().item()
            for name, value in run.model.named_parameters()
            if name.startswith(prefix)
        ]
        assert max(updates) == pytest.approx(learning_rate, rel=0.01)  # Adam's first update equals the learning rate


def test_init_from_restores_weights_and_rejects_architecture_change(
    training_run_factory, training_flags_factory, run_cli, tmp_path
):
    frozen_run = training_run_factory(
        "frozen", encoder="xls-r", encoder_mode="finetune", llm_mode="frozen", encoder_layers=2
    )
    lora_run = training_run_factory("lora", encoder=None, llm=None, init_from=frozen_run.directory, grounding="compact")
    frozen_parameters = dict(frozen_run.model.named_parameters())
    for name, value in lora_run.initial_parameters.items():
        if "lora_" not in name:
            assert torch.equal(value, frozen_parameters[name.replace(".base_layer", "")]), name
    assert_expected_parameters_changed(lora_run, "finetune")
    assert_saved_model_matches_trained_model(lora_run)

    continued_run = training_run_factory("continued", encoder=None, llm=None, init_from=lora_run.directory)
    lora_model, _ = load_model_and_processor(lora_run.directory, torch.float32, keep_lora=True)
    for name, value in lora_model.named_parameters():
        assert torch.equal(value, continued_run.initial_parameters[name]), name

    flags = training_flags_factory(tmp_path / "invalid", init_from=frozen_run.directory, encoder_layers=3)
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 2
    assert "--encoder_layers 2, which cannot change" in stderr


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"encoder": "dac", "encoder_mode": "weighted"}, "--encoder_mode frozen or finetune"),
        ({"encoder": "speechtokenizer", "codebooks": 9}, "has 8 codebooks"),
        ({"llm": "hybrid"}, "Use Qwen2.5, Qwen3"),
        ({"llm": "omni", "llm_mode": "frozen"}, "no trainable parameters"),
        ({"prototypes": 0}, "artefacts needs --prototypes"),
        ({"augment": "echo"}, "rawboost, mp3"),
    ],
)
def test_invalid_options_fail_before_training(training_flags_factory, run_cli, tmp_path, overrides, expected_message):
    exit_code, _, stderr = run_cli("train", *training_flags_factory(tmp_path, **overrides))
    assert exit_code == 2
    assert expected_message in stderr.splitlines()[-1]
    assert "Training " not in stderr


def test_automatic_epoch_count_reaches_min_training_steps(training_flags_factory, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("allm.audio_llm.training.MIN_TRAINING_STEPS", 10)
    exit_code, _, stderr = run_cli("train", *training_flags_factory(tmp_path, num_train_epochs=None, llm="none"))
    assert exit_code == 0, stderr
    assert json.loads((tmp_path / "training.json").read_text())["steps"] == 12  # two epochs of six steps


def test_tensorboard_receives_validation_eer(training_run_factory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = training_run_factory(report_to="tensorboard", eval_strategy="epoch", save_strategy="epoch")
    (events_path,) = run.directory.rglob("events.out.*")
    history = json.loads((run.directory / "training.json").read_text())["history"]
    logged_eers = [event.value for event in EventAccumulator(str(events_path)).Reload().Scalars("eval/eer")]
    assert logged_eers == pytest.approx([entry["eval_eer"] for entry in history if "eval_eer" in entry])
