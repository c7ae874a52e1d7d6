"""A full disk gives a one-line error and leaves no partial output."""

import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import xgboost

from allm import AllmError
from allm.storage.feature_cache import FeatureCache
from allm.utils.error_handling import wrap_errors

SAVED_MODELS = Path(__file__).parents[1] / "fixtures" / "format-1"
SAVE_FUNCTIONS = {
    "torch": lambda path: torch.save(torch.zeros(99_999), path),
    "safetensors": lambda path: safetensors.numpy.save_file({"a": np.zeros(99_999)}, path),
    "numpy": lambda path: np.save(path, np.zeros(99_999)),
    "xgboost": lambda path: xgboost.XGBRegressor().fit(np.eye(9), np.arange(9)).save_model(f"{path}.json"),
}


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: a write that extends any file beyond `max_bytes` fails."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("save_file", SAVE_FUNCTIONS.values(), ids=SAVE_FUNCTIONS)
def test_wrap_errors_recognizes_full_disk_error_of_library(save_file, tmp_path):
    with (
        pytest.raises(AllmError, match=r"\)\. Free some space\.$"),
        wrap_errors("Cannot save", "Unrelated hint."),
        limit_file_size(5000),
    ):
        save_file(tmp_path / "file")


@pytest.mark.parametrize(
    ("command", "expected_files"),
    [
        (["train", "--detector", "mfaan", "--features", "mfcc", "--max_steps", 1], [".draft/.lock", "training.yaml"]),
        (["calibrate", SAVED_MODELS / "ensemble", "--split", "test"], []),
        (["fuse", SAVED_MODELS / "ensemble/members/1", SAVED_MODELS / "cnn-lstm"], []),
    ],
    ids=["train", "calibrate", "fuse"],
)
def test_command_leaves_no_model_and_can_be_retried(run_cli, corpus_directory, tmp_path, command, expected_files):
    command = [*command, "--data", corpus_directory, "--output_dir", tmp_path]
    with limit_file_size(20_000):
        exit_code, _, stderr = run_cli(*command)
    assert (exit_code, list_files(tmp_path)) == (2, expected_files)
    assert stderr.splitlines()[-1].startswith("error: Cannot write")
    assert "Free some space" in stderr
    assert ".draft" not in stderr
    assert run_cli(*command)[0] == 0


def test_feature_cache_leaves_no_partial_entry(tmp_path):
    with pytest.raises(AllmError, match="--cache_dir"), limit_file_size(200):
        FeatureCache(tmp_path, "features").put(np.zeros(9), np.zeros(88))
    assert list_files(tmp_path) == []


def test_eval_resumes_from_cached_predictions(run_cli, corpus_directory, tmp_path):
    model_directory = SAVED_MODELS / "ensemble/members/1"
    command = ["eval", model_directory, "--data", corpus_directory, "--output_dir", tmp_path, "--bootstrap", 0]
    with limit_file_size(250):
        exit_code, _, stderr = run_cli(*command)
    assert (exit_code, stderr.count("\n")) == (2, 1)
    assert [path.name for path in tmp_path.iterdir()] == [".progress"]

    exit_code, _, stderr = run_cli(*command)
    assert exit_code == 0
    assert "scored by an earlier run" in stderr
