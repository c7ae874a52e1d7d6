"""Validation and round trips of the files in a model directory."""

import codecs
import json
import shutil
from pathlib import Path

import pytest

from allm.storage.config import DetectorConfig
from allm.storage.metadata import ModelMetadata

SAVED_MODELS = Path(__file__).parents[1] / "fixtures" / "format-1"


def run_detect_with_config_overrides(run_cli, corpus_directory, tmp_path, overrides):
    model_directory = shutil.copytree(SAVED_MODELS / "enf-paper", tmp_path / "model")
    config_path = model_directory / "detector.json"
    values = json.loads(config_path.read_text()) | overrides
    config_path.write_bytes(codecs.BOM_UTF8 + json.dumps(values).encode())  # Notepad writes a BOM
    return run_cli("detect", model_directory, corpus_directory / "test/real/000.flac")


@pytest.mark.parametrize(("file_class", "name"), [(DetectorConfig, "detector.json"), (ModelMetadata, "about.json")])
def test_load_and_save_preserve_json(tmp_path, file_class, name):
    model_directory = SAVED_MODELS / "ensemble"
    file_class.load(model_directory).save(tmp_path)
    format_2_values = {"detector.json": {"format_version": 2}, "about.json": {"shortcuts": []}}[name]
    expected = json.loads((model_directory / name).read_text()) | format_2_values
    assert json.loads((tmp_path / name).read_text()) == expected


@pytest.mark.parametrize("model_name", ["classifier", "coherence", "enf-paper", "ensemble", "audio-llm"])
def test_detect_reports_truncated_file_in_one_line(run_cli, corpus_directory, tmp_path, model_name):
    model_directory = shutil.copytree(SAVED_MODELS / model_name, tmp_path / "model")
    paths = [*model_directory.rglob("*.json"), *model_directory.rglob("*.safetensors")]
    for path in paths:
        if path.name == "about.json" and path.parent != model_directory:  # scoring does not read a member's
            continue
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        exit_code, _, stderr = run_cli("detect", model_directory, corpus_directory / "test/real/000.flac")
        assert (exit_code, stderr.count("\n")) == (2, 1), (path, stderr)
        assert str(model_directory) in stderr
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"format_version": 3}, "Upgrade allm"),
        ({"checksums": {"../secret": ""}}, "outside the model directory"),
        ({"kind": "newer"}, "no detector called 'newer'"),
        ({"options": {"newer": 1}}, "newer allm"),
        ({"options": None}, "is damaged"),
        ({"calibration": {"threshold": "0.5"}}, "is damaged"),
        ({"calibration": {"threshold": float("nan")}}, "not a finite number"),
        ({"calibration": {"fitted": True}}, "needs an offset"),
        ({"calibration": {"scale": -1, "offset": 0, "threshold": 0}}, "a scale above 0"),
        ({"calibration": {"scale": 10**400}}, "is damaged"),
        ({"demo": None}, "neither true nor false"),
    ],
)
def test_detect_reports_invalid_config_in_one_line(run_cli, corpus_directory, tmp_path, overrides, expected_message):
    exit_code, _, stderr = run_detect_with_config_overrides(run_cli, corpus_directory, tmp_path, overrides)
    assert (exit_code, stderr.count("\n")) == (2, 1)
    assert expected_message in stderr


def test_detect_accepts_config_with_bom(run_cli, corpus_directory, tmp_path):
    exit_code, _, _ = run_detect_with_config_overrides(run_cli, corpus_directory, tmp_path, {})
    assert exit_code == 0
