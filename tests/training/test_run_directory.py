"""Locking, overwrite protection and checkpoint selection in the output directory."""

import subprocess
import sys

import pytest

from allm.recipes import CONFIG_DIRECTORY
from allm.training.arguments import parse_training_arguments
from allm.training.checkpoints import mark_checkpoint_complete
from allm.training.run_directory import RunDirectory

HOLD_LOCK_SCRIPT = """
import os, sys
os.lockf(os.open(sys.argv[1], os.O_CREAT | os.O_WRONLY), os.F_LOCK, 0)
print(flush=True)
sys.stdin.read()
"""


def create_run_directory(output_directory):
    argv = ["--detector", "mfaan", "--output_dir", str(output_directory), "--resume_from_checkpoint", "auto"]
    return RunDirectory(parse_training_arguments(argv, CONFIG_DIRECTORY))


def write_checkpoint(output_directory, step):
    checkpoint = output_directory / f"checkpoint-{step}"
    checkpoint.mkdir()
    (checkpoint / "optimizer.pt").write_text("optimizer state")
    mark_checkpoint_complete(checkpoint)
    return checkpoint


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.iterdir()}


def test_train_rejects_locked_output_directory(run_cli, corpus_directory, tmp_path):
    staging_directory = tmp_path / ".draft"
    staging_directory.mkdir()
    (staging_directory / "heard.safetensors").touch()
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, staging_directory / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        exit_code, _, stderr = run_cli(
            "train", "--detector", "mfaan", "--data", corpus_directory, "--output_dir", tmp_path
        )
    assert exit_code == 2
    assert "Another run is training" in stderr
    assert (staging_directory / "heard.safetensors").exists()


def test_find_resume_checkpoint_skips_truncated_checkpoint(tmp_path):
    (tmp_path / ".draft").mkdir()
    (tmp_path / "training.yaml").write_text("seed: 42")
    complete_checkpoint = write_checkpoint(tmp_path, 1)
    truncated_checkpoint = write_checkpoint(tmp_path, 2)
    (truncated_checkpoint / "optimizer.pt").write_text("opt")
    assert create_run_directory(tmp_path).find_resume_checkpoint("auto") == str(complete_checkpoint)


def test_run_without_committed_model_remains_resumable(tmp_path):
    with create_run_directory(tmp_path) as run:
        run.start_staging()
        checkpoint = write_checkpoint(tmp_path, 1)
    with create_run_directory(tmp_path) as run:
        assert run.resume_checkpoint == str(checkpoint)


def test_invalid_data_creates_no_output_directory(run_cli, tmp_path):
    exit_code, _, _ = run_cli(
        "train", "--detector", "mfaan", "--data", tmp_path / "missing", "--output_dir", tmp_path / "run"
    )
    assert exit_code == 2
    assert not (tmp_path / "run").exists()


def test_train_does_not_modify_existing_model(training_flags_factory, run_cli, model_directory):
    expected_times = get_modification_times(model_directory)
    exit_code, _, stderr = run_cli("train", *training_flags_factory(model_directory))
    assert exit_code == 2
    assert stderr.count("\n") == 1
    assert "already holds a model" in stderr
    assert get_modification_times(model_directory) == expected_times


@pytest.mark.parametrize("file_name", ["training.yaml", "tokenizer.json"])
def test_train_does_not_overwrite_user_file(training_flags_factory, run_cli, tmp_path, file_name):
    user_file = tmp_path / file_name
    user_file.write_text("user content")
    flags = training_flags_factory(tmp_path, max_steps=1, grounding="none", resume_from_checkpoint="auto")
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 2
    assert user_file.read_text() == "user content"
    assert f"{file_name} already exists and would be overwritten" in stderr

    user_file.unlink()
    exit_code, _, _ = run_cli("train", *flags)
    assert exit_code == 0
