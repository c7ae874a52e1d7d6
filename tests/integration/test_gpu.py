"""A CUDA device must give the CPU's scores. Where one exists, the rest of the suite uses it too."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.tiny_models import ENCODERS, SAMPLING_RATE, synthesize_speech

import allm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

ROOT = Path(__file__).parents[2]
CLIP_SECONDS = (1.0, 0.61, 0.83, 2.5)
CLIPS = [(synthesize_speech(seconds, seed, seed % 2), SAMPLING_RATE) for seed, seconds in enumerate(CLIP_SECONDS)]


def score_clips(model_directory, device):
    return [result.score for result in allm.load(model_directory, device=device, dtype="float32").detect(CLIPS)]


def test_default_device_is_cuda(model_directory):
    assert allm.load(model_directory).model.device.type == "cuda"


@pytest.mark.parametrize("encoder", ENCODERS)
def test_audio_llm_trained_on_cuda_matches_cpu_scores(training_flags_factory, run_cli, tmp_path, encoder):
    flags = training_flags_factory(tmp_path, encoder, config="gpu", dataloader_num_workers=2, dtype="auto")
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0, stderr
    assert score_clips(tmp_path, "cuda") == pytest.approx(score_clips(tmp_path, "cpu"), abs=1e-3)


@pytest.mark.parametrize("model_name", ["classifier", "cnn-lstm", "coherence", "ensemble", "mfaan"])
def test_baseline_on_cuda_matches_cpu_scores(model_name):
    model_directory = ROOT / "tests/fixtures/format-1" / model_name
    assert score_clips(model_directory, "cuda") == pytest.approx(score_clips(model_directory, "cpu"), abs=1e-3)


@pytest.mark.parametrize("config_name", ["ddp", "zero2", "zero3"])
def test_accelerate_config_trains_model(training_flags_factory, tmp_path, config_name):
    port = 29_600 + sum(config_name.encode())
    command = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", str(port)]
    command += ["--config_file", ROOT / f"recipes/accelerate/{config_name}.yaml"]
    command += ["--num_processes", str(torch.cuda.device_count()), ROOT / "recipes/lora.py"]
    command += training_flags_factory(tmp_path, dtype="auto", num_train_epochs=6)
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    clips = [(synthesize_speech(1, 900, is_fake), SAMPLING_RATE) for is_fake in (False, True)]
    real_result, fake_result = allm.load(tmp_path).detect(clips)
    assert real_result.score > fake_result.score
