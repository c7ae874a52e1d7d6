import json

import numpy as np
import soxr
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio, write_labeled_dataset


def run_json_audit(run_cli, data_path):
    exit_code, stdout, stderr = run_cli("audit", "--json", "--data", data_path)
    assert exit_code == 0, stderr
    return json.loads(stdout)


def test_audit_reports_only_injected_shortcuts(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(40):
        is_fake = index % 2
        # Both classes have the same mean duration, so no single threshold separates them.
        seconds = 1.4 if is_fake else rng.choice([1.0, 1.8])
        relative_path = f"fake/{index}.wav" if is_fake else f"real/{index}.flac"
        write_audio(tmp_path / relative_path, synthesize_speech(seconds, index) * rng.uniform(0.2, 1))

    audit = run_json_audit(run_cli, tmp_path)
    _, stdout, _ = run_cli("audit", "--data", tmp_path)

    assert {shortcut["cue"] for shortcut in audit["shortcuts"]} == {"duration", "format"}
    assert "File format alone predicts the label with 0% EER" in stdout


def test_audit_finds_leading_silence_shortcut_in_asvspoof2019(run_cli, reference_data_directory):
    audit = run_json_audit(run_cli, reference_data_directory / "asvspoof2019")
    assert "leading_silence" in {shortcut["cue"] for shortcut in audit["shortcuts"]}


def test_audit_reports_audio_and_speaker_leakage(run_cli, tmp_path):
    training_paths = write_labeled_dataset(tmp_path, 6, 0).glob("*/*")
    data_directory = tmp_path / "real"
    manifest_lines = ["path,label,split,speaker"]
    manifest_lines += [f"{path.name},real,train,s{index}" for index, path in enumerate(training_paths)]
    manifest_lines += ["copy.m4a,fake,test,t1", "new.wav,real,test,s0", "missing.wav,real,test,t2"]
    resampled_copy = soxr.resample(0.4 * synthesize_speech(seed=2), SAMPLING_RATE, 44_100)
    write_audio(data_directory / "copy.m4a", resampled_copy, 44_100)
    write_audio(data_directory / "new.wav", synthesize_speech(seed=99))
    (data_directory / "metadata.csv").write_text("\n".join(manifest_lines))

    audit = run_json_audit(run_cli, data_directory)

    assert audit["duplicates"] == [{"splits": ["train", "test"], "ids": ["002.flac", "copy.m4a"]}]
    assert audit["shared"] == [{"column": "speaker", "splits": ["train", "test"], "values": ["s0"]}]
    assert audit["under_both_labels"] == [["002.flac", "copy.m4a"]]
    assert list(audit["failed"]) == ["missing.wav"]


def test_unreadable_clips_with_one_id_in_two_splits_are_both_counted(run_cli, tmp_path):
    manifest = tmp_path / "rows.csv"
    manifest.write_text("path,label,split\nmissing.wav,real,train\nmissing.wav,fake,test\n")
    assert list(run_json_audit(run_cli, manifest)["failed"]) == ["missing.wav (train)", "missing.wav (test)"]
