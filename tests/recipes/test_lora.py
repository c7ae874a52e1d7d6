import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.cli import main
from allm.recipes import lora

# Every step of the recipe has an effect: augmentation, dropout, the kernel ridge, LoRA and the chat adapter.
SETTINGS = {"augment": "noise,gain", "lora_dropout": 0.1, "max_steps": 3, "logging_steps": 1, "writer_steps": 2}
LOSS_OFFSET = 1000
CALLBACK_SOURCE = """
from transformers import TrainerCallback


class StepLoggingCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("callback step", state.global_step)


"""


def load_report(directory):
    return json.loads((directory / "training.json").read_text())


def replace_once(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.fixture(scope="module")
def cli_model_directory(training_flags_factory, tmp_path_factory):
    """The output of `allm train` with `SETTINGS`."""
    directory = tmp_path_factory.mktemp("cli") / "model"
    main(["train", *training_flags_factory(directory, **SETTINGS)])
    return directory


def test_recipe_and_cli_produce_identical_models(training_flags_factory, cli_model_directory, tmp_path):
    recipe_directory = tmp_path / "model"
    lora.main(training_flags_factory(recipe_directory, **SETTINGS))

    assert {path.name for path in recipe_directory.iterdir()} == {path.name for path in cli_model_directory.iterdir()}
    recipe_weights = load_file(recipe_directory / "model.safetensors")
    torch.testing.assert_close(recipe_weights, load_file(cli_model_directory / "model.safetensors"), atol=0, rtol=0)
    for name in ("config.json", "processor_config.json", "detector.json"):
        assert (recipe_directory / name).read_text() == (cli_model_directory / name).read_text()
    recipe_report = load_report(recipe_directory)
    cli_report = load_report(cli_model_directory)
    assert list(recipe_report) == list(cli_report)
    assert recipe_report["chat"]["loss"] == cli_report["chat"]["loss"]


def test_copied_recipe_runs_with_custom_loss_and_callback(training_flags_factory, cli_model_directory, tmp_path):
    source = Path(lora.__file__).read_text()
    custom_loss = f"loss = {LOSS_OFFSET} + outputs.loss + outputs.scores.square().mean()"
    source = replace_once(source, "loss = outputs.loss", custom_loss)
    source = replace_once(source, "def train_model(", CALLBACK_SOURCE + "def train_model(")
    source = replace_once(source, "callbacks=[]", "callbacks=[StepLoggingCallback()]")
    (tmp_path / "my_recipe.py").write_text(source)

    directory = tmp_path / "model"
    command = [sys.executable, "my_recipe.py", *training_flags_factory(directory, **SETTINGS)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    assert process.stdout.splitlines() == ["callback step 1", "callback step 2", "callback step 3"]
    losses = [entry["loss"] for entry in load_report(directory)["history"] if "loss" in entry]
    assert len(losses) == 3
    assert min(losses) > LOSS_OFFSET
    custom_weight = load_file(directory / "model.safetensors")["projector.linear.weight"]
    default_weight = load_file(cli_model_directory / "model.safetensors")["projector.linear.weight"]
    assert not torch.allclose(custom_weight, default_weight, atol=1e-4)
    assert allm.load(directory).detect((synthesize_speech(), SAMPLING_RATE)).score is not None


def test_recipe_pushes_finished_run_without_training_again(training_flags_factory, cli_model_directory, fake_hub):
    weights_path = cli_model_directory / "model.safetensors"
    modification_time = weights_path.stat().st_mtime_ns
    flags = training_flags_factory(
        cli_model_directory, **SETTINGS, resume_from_checkpoint="auto", push_to_hub=True, hub_model_id="lab/recipe"
    )
    lora.main(flags)
    assert weights_path.stat().st_mtime_ns == modification_time
    assert fake_hub.repos["lab/recipe"]["files"]["model.safetensors"] == weights_path.read_bytes()


def test_recipe_trains_other_detector_types(corpus_directory, tmp_path):
    flags = ["--detector", "mfaan", "--data", corpus_directory, "--output_dir", tmp_path, "--max_steps", 1]
    lora.main([str(flag) for flag in flags])
    assert allm.load(tmp_path).config.detector_type == "mfaan"
