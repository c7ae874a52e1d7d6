"""Datasets that contain OS metadata, transcripts and empty files, through every command that reads a directory."""

import json

import pytest
from support.tiny_models import write_labeled_dataset

from allm.data.loading import load_dataset
from allm.data.options import DataOptions


@pytest.fixture
def dataset_directory(tmp_path):
    root = tmp_path / "my données"
    for seed, split in enumerate(("train", "validation", "test")):
        write_labeled_dataset(root / split, 3, 3, seed=10 * seed)
        (root / split / "real" / "empty.wav").touch()
        (root / split / "metadata.csv").write_text("file_name,transcription\nreal/000.flac,Hello\n")
    for directory in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._000.flac", "._metadata.csv", "Thumbs.db", "__MACOSX/._000.flac"):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(b"\0\5\x16\7\xff")
        for name in ("000.txt", "000.srt", "state.json", "words.parquet"):
            (directory / name).write_text("Hello")
        (directory / "notes").touch()
    (root / "metadata.csv").write_text('000|Hello, "world|Hello\n')
    return root


def test_detect_ignores_non_audio_files_and_reports_empty_file(run_cli, toy_model_factory, dataset_directory):
    _, stdout, _ = run_cli("detect", toy_model_factory(), dataset_directory / "test", "--json")
    outcomes = [row["verdict"] or row["error"] for row in map(json.loads, stdout.splitlines())]
    assert outcomes == ["fake"] * 3 + ["real"] * 3 + ["empty: the file has no bytes"]


@pytest.mark.usefixtures("toy_model_factory")
def test_train_eval_and_audit_skip_and_report_empty_files(run_cli, dataset_directory, tmp_path):
    model_directory = tmp_path / "model"
    exit_code, _, stderr = run_cli(
        "train", "--detector", "toy", "--data", dataset_directory, "--output_dir", model_directory
    )
    assert exit_code == 0
    assert "train/real/empty.wav" in stderr

    report_directory = tmp_path / "report"
    run_cli("eval", model_directory, "--data", dataset_directory, "--output_dir", report_directory, "--bootstrap", 0)
    assert "test/real/empty.wav" in (report_directory / "metrics.json").read_text()

    exit_code, stdout, _ = run_cli("audit", "--data", dataset_directory, "--json")
    audit_report = json.loads(stdout)
    assert exit_code == 0
    assert len(audit_report["failed"]) == 3
    assert audit_report["splits"]["all splits"]["real"] == 9


def test_manifest_with_split_column_is_not_ignored(tmp_path):
    write_labeled_dataset(tmp_path, 1, 1)
    (tmp_path / "metadata.csv").write_text("path,truth,split\nreal/000.flac,real,test\n")
    assert list(load_dataset(DataOptions([str(tmp_path)]))) == ["test"]
