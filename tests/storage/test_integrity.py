"""Detection of missing and modified files when a model is loaded."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import xxhash

import allm
from allm.storage import integrity
from allm.storage.config import DetectorConfig
from allm.storage.staging import stage_model_directory

SAVED_MODELS = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def ensemble_directory(tmp_path):
    """A format 2 copy of the saved ensemble."""
    allm.load(SAVED_MODELS / "ensemble").save(tmp_path / "ensemble")
    return tmp_path / "ensemble"


def test_commit_stores_checksums_of_public_files(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "CHUNK_BYTES", 4)
    contents = {"weights.bin": b"0123456789", "empty": b"", "training.json": b"{}", "README.md": b"card"}
    with stage_model_directory(tmp_path, DetectorConfig("probe", {})) as staging_directory:
        for name, content in contents.items():
            (staging_directory / name).write_bytes(content)
    values = json.loads((tmp_path / "detector.json").read_text())
    assert values["format_version"] == 2
    assert values["checksums"] == {name: xxhash.xxh3_128_hexdigest(contents[name]) for name in ("weights.bin", "empty")}


def test_load_rejects_each_modified_or_missing_file(ensemble_directory):
    names = json.loads((ensemble_directory / "about.json").read_text())["files"]
    assert "members/2/model.safetensors" in names
    (ensemble_directory / "about.json").unlink()  # verification does not depend on it
    for name in names:
        path = ensemble_directory / name
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
        with pytest.raises(allm.AllmError, match=f"wrong checksum: {name}"):
            allm.load(ensemble_directory)
        path.unlink()
        with pytest.raises(allm.AllmError, match=f"missing: {name}"):
            allm.load(ensemble_directory)
        path.write_bytes(content)


def test_load_hashes_each_file_of_ensemble_once(toy_model_factory, run_cli, tmp_path, monkeypatch):
    run_cli("fuse", toy_model_factory("first"), toy_model_factory("second"), "--output_dir", tmp_path / "fused")
    checksum_spy = Mock(wraps=integrity._compute_checksum)
    monkeypatch.setattr(integrity, "_compute_checksum", checksum_spy)
    checksums = allm.load(tmp_path / "fused").config.checksums
    assert checksum_spy.call_count == len(checksums) == 7


def test_save_rejects_file_that_changed_after_load(ensemble_directory, tmp_path):
    detector = allm.load(ensemble_directory)
    (ensemble_directory / "weights.json").write_text("[0.9, 0.1]")
    with pytest.raises(allm.AllmError, match=r"wrong checksum: weights\.json"):
        detector.save(tmp_path / "copy")


@pytest.mark.parametrize("weights", ["[1.0]", "[1.0, 0]", "[1.0, null]", "[0.3, 0.3, 0.4]", "1.0"])
def test_format_1_ensemble_needs_one_weight_per_member(tmp_path, weights):
    directory = shutil.copytree(SAVED_MODELS / "ensemble", tmp_path / "model")
    (directory / "weights.json").write_text(weights)
    with pytest.raises(allm.AllmError, match="one positive weight for each of 2 members"):
        allm.load(directory)


def test_format_1_ensemble_needs_each_member(tmp_path):
    directory = shutil.copytree(SAVED_MODELS / "ensemble", tmp_path / "model")
    shutil.rmtree(directory / "members/2")
    with pytest.raises(allm.AllmError, match="missing: members/2/"):
        allm.load(directory)
