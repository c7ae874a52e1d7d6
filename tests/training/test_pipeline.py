"""Complete training runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_labeled_dataset

import allm
from allm.scoring.postprocessing import DEMO_WARNING

RECIPE_PATH = Path(__file__).parents[2] / "recipes/lora.py"


def test_recipe_saves_self_contained_model_directory(
    training_flags_factory, base_model_factory, corpus_directory, tmp_path
):
    encoder_directory = shutil.copytree(base_model_factory("wav2vec2"), tmp_path / "wav2vec2")
    llm_directory = shutil.copytree(base_model_factory("qwen2"), tmp_path / "qwen2")
    prompt_path = tmp_path / "custom.yaml"
    prompt_path.write_text("system: Listen closely.\n")
    output_directory = tmp_path / "run"
    options = {"config": None, "prompt": prompt_path, "use_cpu": True, "encoder_mode": "finetune"}
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", RECIPE_PATH]
    command += training_flags_factory(output_directory, encoder_directory, llm_directory, **options)
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "Using the cpu config" in process.stderr
    assert "validation EER" in process.stderr
    shutil.rmtree(encoder_directory)
    shutil.rmtree(llm_directory)
    prompt_path.unlink()

    suffixes = {path.suffix for path in output_directory.rglob("*") if path.is_file()}
    assert suffixes <= {".json", ".yaml", ".jinja", ".safetensors"}
    assert yaml.safe_load((output_directory / "training.yaml").read_text())["llm_mode"] == "lora"
    detector = allm.load(output_directory)
    assert "Listen closely." in detector.processor.chat

    # The reloaded model must reproduce the validation loss that the training process computed.
    audio_paths = sorted((corpus_directory / "validation").glob("*/*"))
    inputs = detector.processor(audio_paths)
    labels = inputs.audio_lengths.new_tensor([path.parent.name == "real" for path in audio_paths])
    history = json.loads((output_directory / "training.json").read_text())["history"]
    (expected_loss,) = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    assert detector.model(**inputs, labels=labels).loss.item() == pytest.approx(expected_loss, abs=1e-3)


def test_training_on_imbalanced_data_classifies_both_classes(training_flags_factory, run_cli, tmp_path):
    data_directory = write_labeled_dataset(tmp_path / "data", 8, 72)
    flags = training_flags_factory(tmp_path / "run", data=data_directory, grounding="none", num_train_epochs=2)
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0
    assert "no validation split" in stderr
    inputs = [(synthesize_speech(1, 700 + index, fake=index % 2), SAMPLING_RATE) for index in range(20)]
    results = allm.load(tmp_path / "run").detect(inputs)
    assert [result.verdict for result in results] == ["real", "fake"] * 10


def test_unreadable_files_are_logged_before_training(training_flags_factory, run_cli, corpus_directory, tmp_path):
    data_directory = shutil.copytree(corpus_directory, tmp_path / "data")
    (data_directory / "train/real/empty.wav").touch()
    exit_code, _, stderr = run_cli("train", *training_flags_factory(tmp_path / "run", data=data_directory, max_steps=1))
    assert exit_code == 0
    assert stderr.index("train/real/empty.wav: empty") < stderr.index("Training ")


def test_training_without_data_adds_demo_warning_to_results(training_flags_factory, run_cli, tmp_path):
    options = {"data": None, "max_steps": 1, "grounding": "none", "artefacts": False, "window_seconds": 4}
    exit_code, _, _ = run_cli("train", *training_flags_factory(tmp_path, **options))
    assert exit_code == 0
    results = allm.load(tmp_path).detect([(synthesize_speech(), SAMPLING_RATE), b""])
    assert all(DEMO_WARNING in result.warnings for result in results)


@pytest.mark.parametrize("option", ["llm", "encoder"])
def test_base_model_download_failure_exits_with_single_line_error(training_flags_factory, run_cli, tmp_path, option):
    exit_code, _, stderr = run_cli("train", *training_flags_factory(tmp_path, **{option: "nobody/nothing"}))
    assert exit_code == 2
    assert stderr.count("\n") == 1
    assert f"Cannot load --{option} nobody/nothing" in stderr


def test_training_does_not_import_unused_deepspeed(run_cli, corpus_directory, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    flags = ["--detector", "mfaan", "--features", "mfcc", "--window_seconds", 1, "--max_steps", 1]
    exit_code, _, _ = run_cli("train", *flags, "--data", corpus_directory, "--output_dir", tmp_path)
    assert exit_code == 0
    assert "deepspeed" not in sys.modules


def test_train_rejects_single_class_data(training_flags_factory, run_cli, tmp_path):
    data_directory = write_labeled_dataset(tmp_path, 4, 0)
    exit_code, _, stderr = run_cli("train", *training_flags_factory(tmp_path / "run", data=data_directory))
    assert exit_code == 2
    assert "no readable fake audio" in stderr
