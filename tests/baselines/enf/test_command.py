import json
from pathlib import Path

import numpy as np
import pytest
from support.tiny_models import synthesize_speech, write_audio


@pytest.fixture(scope="module")
def audio_directory(hum_factory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("hum")
    write_audio(directory / "room.wav", hum_factory(400)[0][123_000:300_000], 1000)
    write_audio(directory / "mains.wav", hum_factory(400, sampling_rate=400, noise_std=1e-4, amplitudes=(0.5,))[0], 400)
    write_audio(directory / "60hz.wav", hum_factory(30, 60)[0], 1000)
    write_audio(directory / "speech.wav", synthesize_speech(10))
    return directory


def test_enf_writes_track_and_finds_reference_offset(audio_directory, run_cli, tmp_path):
    flags = ["--reference", audio_directory / "mains.wav", "--output_dir", tmp_path]
    _, stdout, _ = run_cli("enf", audio_directory / "room.wav", *flags, "--json")
    summary = json.loads(stdout)
    assert (summary["mains_hz"], summary["offset_seconds"], summary["warnings"]) == (50, 123, [])
    assert summary["cc"] > 0.99
    table = np.genfromtxt(summary["csv"], delimiter=",", names=True)
    assert np.abs(table["hz"] - table["reference_hz"]).max() < 0.003
    assert Path(summary["plot"]).read_bytes().startswith(b"\x89PNG")

    flags += ["--harmonics", 2, "--denoise", "vmd", "rfa"]
    exit_code, stdout, _ = run_cli("enf", audio_directory / "room.wav", *flags)
    assert exit_code == 0
    assert "starts 123 s into the reference" in stdout
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("file_name", "reference_name", "expected_message"),
    [("speech.wav", "mains.wav", "no hum"), ("room.wav", "absent.wav", "missing"), ("60hz.wav", "mains.wav", "60 Hz")],
)
def test_enf_rejects_invalid_input_without_writing_files(
    audio_directory, run_cli, tmp_path, file_name, reference_name, expected_message
):
    flags = ["--reference", audio_directory / reference_name, "--output_dir", tmp_path]
    exit_code, _, stderr = run_cli("enf", audio_directory / file_name, *flags)
    assert (exit_code, stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert expected_message in stderr


def test_enf_matches_real_recording_and_rejects_recording_without_hum(reference_data_directory, run_cli, tmp_path):
    corpus_directory = reference_data_directory / "enf" / "whu"
    flags = ["--reference", corpus_directory / "H1_001_ref.flac", "--output_dir", tmp_path, "--json"]
    _, stdout, _ = run_cli("enf", corpus_directory / "H1_001.flac", *flags)
    assert json.loads(stdout)["cc"] > 0.99
    _, _, stderr = run_cli("enf", corpus_directory / "H0_01.flac", *flags)
    assert "no hum" in stderr
