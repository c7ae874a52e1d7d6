import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from allm.storage.config import DetectorConfig
from allm.storage.staging import commit_model_directory, stage_model_directory

CONFIG = DetectorConfig("probe", {})


def test_interrupted_commit_removes_moved_files(tmp_path, monkeypatch):
    original_replace = Path.replace

    def replace_or_interrupt(source, destination):
        if destination == tmp_path / "detector.json":
            raise KeyboardInterrupt
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(KeyboardInterrupt), stage_model_directory(tmp_path, CONFIG) as staging_directory:
        (staging_directory / "model.safetensors").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_commit_replaces_files_of_killed_commit(tmp_path):
    staging_directory = tmp_path / ".draft"
    staging_directory.mkdir()
    (staging_directory / ".moving").touch()
    (staging_directory / "rule.json").write_text("new")
    (tmp_path / "rule.json").write_text("old")
    commit_model_directory(staging_directory, tmp_path, CONFIG, "")
    assert (tmp_path / "rule.json").read_text() == "new"


def test_commit_applies_umask_to_safetensors_files(tmp_path):
    original_umask = os.umask(0o022)
    try:
        with stage_model_directory(tmp_path, CONFIG) as staging_directory:
            safetensors.numpy.save_file({"a": np.zeros(1)}, staging_directory / "model.safetensors")
    finally:
        os.umask(original_umask)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o644}
