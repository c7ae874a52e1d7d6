"""Two real CPU processes, launched by accelerate with the shipped config files."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from allm.recipes import CONFIG_DIRECTORY

TRAINING_OPTIONS = {
    "encoder": "wav2vec2",
    "encoder_mode": "finetune",
    "grounding": "none",
    "use_cpu": True,
    "augment": "noise",
    "num_train_epochs": 2,
    "per_device_train_batch_size": 3,
    "save_steps": 3,
    "metric_for_best_model": "loss",
    "resume_from_checkpoint": "auto",
}


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def read_first_result(report_directory):
    return json.loads((report_directory / "metrics.json").read_text())["results"][0]


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])
def test_two_processes_train_save_resume_and_evaluate(
    training_flags_factory, run_cli, base_model_factory, corpus_directory, tmp_path, strategy
):
    use_bf16 = strategy == "zero2"
    command = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", str(find_free_port())]
    command += ["--config_file", CONFIG_DIRECTORY.parent / "accelerate" / f"{strategy}.yaml"]
    command += [Path(__file__).with_name("distributed_job.py"), tmp_path, corpus_directory]
    command += training_flags_factory(None, **TRAINING_OPTIONS, bf16=use_bf16)
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path, timeout=900)
    assert process.returncode == 0, process.stderr[-8000:]
    assert "checkpoint-3." in process.stderr

    resumed_weights = load_file(tmp_path / "resumed/model.safetensors")
    uninterrupted_weights = load_file(tmp_path / "uninterrupted/model.safetensors")
    torch.testing.assert_close(resumed_weights, uninterrupted_weights, atol=1e-4, rtol=0)
    report = json.loads((tmp_path / "resumed/training.json").read_text())
    assert report["steps"] == 8  # 2 epochs of 24 windows, with a global batch size of 2 x 3
    assert all(weight.any() for name, weight in resumed_weights.items() if "lora_B" in name)
    base_weight = load_file(f"{base_model_factory('qwen2')}/model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    frozen_weight = resumed_weights["llm.model.layers.1.mlp.up_proj.base_layer.weight"]
    assert torch.equal(frozen_weight, base_weight.bfloat16() if use_bf16 else base_weight)

    # In bfloat16, rounding would depend on the batch.
    eval_flags = ["--data", corpus_directory, "--output_dir", tmp_path / "single-process-eval", "--dtype", "float32"]
    exit_code, _, _ = run_cli("eval", tmp_path / "resumed", *eval_flags)
    assert exit_code == 0
    distributed_result = read_first_result(tmp_path / "eval")
    single_process_result = read_first_result(tmp_path / "single-process-eval")
    assert distributed_result["scored"] == 10
    assert distributed_result["cllr"] == pytest.approx(single_process_result["cllr"], abs=1e-4)
