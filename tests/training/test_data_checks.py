"""The checks of `prepare_data` and `calibrate_and_save`, with the toy detector."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio, write_labeled_dataset
from support.toy_detector import ToyDetector

from allm import AllmError
from allm.audio import Audio, effects
from allm.data.options import DEMO_DIRECTORY
from allm.data.rows import get_column
from allm.storage.config import DetectorConfig
from allm.storage.fingerprints import load_fingerprints
from allm.storage.metadata import ModelMetadata
from allm.training.duplicates import is_waveform_copy
from allm.training.pipeline import prepare_data, train_detector
from allm.training.run_directory import RunDirectory

MESSAGES = [{"role": "user", "content": "Who speaks?"}, {"role": "assistant", "content": "A woman."}]


@dataclass
class ChatOptions:
    lag: int = 1
    init_from: str | None = None
    chat_only: bool = False


@pytest.fixture
def enable_chat_options(monkeypatch):
    monkeypatch.setattr(ToyDetector, "Options", ChatOptions)
    monkeypatch.setattr(ToyDetector, "supports_conversations", True, raising=False)


def prepare_ids(config):
    """Return the row ids of each prepared split, and the run's report."""
    with RunDirectory(config) as run:
        data = prepare_data(config, run)
    return {split: get_column(rows, "id") for split, rows in data.items()}, run.report


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_distinct_audio_is_not_excluded(toy_config_factory):
    ids, report = prepare_ids(toy_config_factory())
    assert (len(ids["train"]), len(ids["validation"]), report["duplicates"]) == (24, 8, {})


def test_transcoded_validation_audio_is_excluded_from_training(toy_config_factory, data_directory, caplog):
    waveform = Audio(data_directory / "train/real/003.flac").read(SAMPLING_RATE)
    write_audio(data_directory / "validation/real/copy.mp3", 0.5 * waveform)
    ids, report = prepare_ids(toy_config_factory())
    assert report["duplicates"] == {"train": ["train/real/003.flac"]}
    assert (len(ids["train"]), len(ids["validation"])) == (23, 9)
    assert "train/real/003.flac" in caplog.text


def test_validation_split_that_copies_training_split_is_replaced(toy_config_factory, data_directory):
    shutil.rmtree(data_directory / "validation")
    shutil.copytree(data_directory / "train", data_directory / "validation")
    ids, report = prepare_ids(toy_config_factory())
    assert len(report["duplicates"]["validation"]) == 24
    assert len({*ids["train"], *ids["validation"]}) == 24
    assert all(row_id.startswith("train/") for row_id in ids["validation"])


def test_held_out_split_keeps_copies_together(toy_config_factory, data_directory):
    for path in list(data_directory.glob("train/*/*")):
        write_audio(path.with_suffix(".wav"), Audio(path).read(SAMPLING_RATE))
    ids, report = prepare_ids(toy_config_factory(data=data_directory / "train"))
    train_clips, validation_clips = ({Path(name).with_suffix("") for name in ids[split]} for split in ids)
    assert not train_clips & validation_clips
    assert (len(ids["train"]) + len(ids["validation"]), report["duplicates"]) == (48, {})


def test_overlapping_segment_is_excluded_from_training(toy_config_factory, tmp_path):
    rows = []
    for seed, label in enumerate(("real", "fake")):
        write_audio(tmp_path / f"{label}.wav", np.concatenate([synthesize_speech(1, 10 * seed + i) for i in range(6)]))
        for start, end, split in ((0, 1, "train"), (1, 2, "train"), (2, 4, "train"), (3, 6, "validation")):
            rows.append({"path": f"{label}.wav", "label": label, "start": start, "end": end, "split": split})
    _, report = prepare_ids(toy_config_factory(data=write_manifest(tmp_path / "segments.jsonl", rows)))
    assert report["duplicates"] == {"train": ["real.wav@2-4", "fake.wav@2-4"]}


@pytest.mark.parametrize("split", ["train", "validation"])
def test_same_audio_under_both_labels_is_rejected(toy_config_factory, data_directory, split):
    waveform = Audio(data_directory / "train/real/003.flac").read(SAMPLING_RATE)
    write_audio(data_directory / split / "fake/copy.wav", 0.5 * waveform)
    with pytest.raises(AllmError, match=f"both real and fake: train/real/003.flac = {split}/fake/copy.wav"):
        prepare_ids(toy_config_factory())


def test_phase_preserving_resynthesis_is_a_valid_fake(toy_config_factory, data_directory):
    write_audio(data_directory / "train/fake/resynthesis.wav", synthesize_speech(1, 3, fake=True))
    ids, _ = prepare_ids(toy_config_factory())
    assert {"train/real/003.flac", "train/fake/resynthesis.wav"} <= set(ids["train"])


def test_is_waveform_copy_accepts_transcoding_and_rejects_partial_fake():
    waveform = Audio(DEMO_DIRECTORY / "test/real-001.opus").read(SAMPLING_RATE)
    delayed = -0.3 * np.pad(waveform, (1234, 99))
    assert is_waveform_copy(waveform, delayed)
    assert is_waveform_copy(delayed, waveform)
    assert is_waveform_copy(waveform, effects.apply_codec(waveform, "mp3", 64))
    long_waveform = np.tile(waveform, 4)
    partial_fake = np.concatenate([long_waveform[:-SAMPLING_RATE], synthesize_speech(1)])
    assert not is_waveform_copy(long_waveform, partial_fake)


def test_shortcut_is_in_log_report_and_metadata(toy_config_factory, data_directory, caplog):
    for index, path in enumerate(sorted(data_directory.glob("train/real/*"))):
        write_audio(path, synthesize_speech(1, index, sampling_rate=8000), 8000)
    directory = train_detector(toy_config_factory())
    finding = "Sample rate alone predicts the label with 0% EER (real: 8,000 Hz; fake: 16,000 Hz)"
    assert finding in caplog.text
    assert finding in " ".join(json.loads((directory / "training.json").read_text())["audit"]["warnings"])
    assert finding in " ".join(ModelMetadata.load(directory).shortcuts)


def test_too_many_unreadable_files_stop_training(toy_config_factory, data_directory):
    for index in range(3):
        (data_directory / f"train/fake/{index:03}.flac").write_bytes(b"")
    with pytest.raises(AllmError, match="3 of the 12 fake rows of the train split cannot be read"):
        prepare_ids(toy_config_factory())
    _, report = prepare_ids(toy_config_factory("--max_unreadable_fraction", 0.25))
    assert len(report["unreadable"]) == 3


@pytest.mark.parametrize(("weight", "bias", "message"), [(np.nan, 0, "is not finite"), (0, np.nan, "not a finite")])
def test_non_finite_model_is_not_saved(toy_config_factory, tmp_path, monkeypatch, weight, bias, message):
    def fit(data, options, args, folder):
        save_file({"weight": np.float32([1, weight])}, folder / "model.safetensors")
        (folder / "bias.json").write_text(json.dumps(bias))
        return {}

    monkeypatch.setattr(ToyDetector, "fit", fit)
    with pytest.raises(AllmError, match=message):
        train_detector(toy_config_factory())
    assert not (tmp_path / "run/detector.json").exists()


@pytest.mark.usefixtures("enable_chat_options")
def test_init_from_inherits_fingerprints_and_excludes_parent_audio(toy_config_factory, data_directory, tmp_path):
    parent = train_detector(toy_config_factory("--output_dir", tmp_path / "parent"))
    write_labeled_dataset(tmp_path / "new/train", 3, 3, seed=300)
    write_labeled_dataset(tmp_path / "new/validation", 2, 2, seed=400)
    shutil.copy(data_directory / "train/real/000.flac", tmp_path / "new/validation/real/old.flac")
    child = train_detector(toy_config_factory("--init_from", parent, data=tmp_path / "new"))
    assert {split: len(array) for split, array in load_fingerprints(child).items()} == {"train": 30, "validation": 12}
    assert json.loads((child / "training.json").read_text())["duplicates"] == {
        "validation": ["validation/real/old.flac"]
    }


@pytest.mark.usefixtures("enable_chat_options")
def test_run_without_labels_keeps_parent_calibration(toy_config_factory, data_directory, tmp_path):
    parent = train_detector(toy_config_factory("--output_dir", tmp_path / "parent"))
    rows = [{"path": f"test/real/{index:03}.flac", "messages": MESSAGES} for index in range(3)]
    config = toy_config_factory("--init_from", parent, data=write_manifest(data_directory / "chat.jsonl", rows))
    ids, report = prepare_ids(config)
    assert {split: len(row_ids) for split, row_ids in ids.items()} == {"train": 0, "validation": 0, "conversations": 3}
    assert "audit" not in report
    child = train_detector(config)
    assert DetectorConfig.load(child).calibration == DetectorConfig.load(parent).calibration
    assert ModelMetadata.load(child).validation == ModelMetadata.load(parent).validation != {}
