"""Per-channel detection, which every detector inherits."""

import json

import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

import allm
from allm.audio import Audio

REAL_SPEECH = synthesize_speech(3, 1)
FAKE_SPEECH = synthesize_speech(3, 2, fake=True)
SILENCE = np.zeros(3 * SAMPLING_RATE, np.float32)


@pytest.fixture
def toy_model_directory(toy_model_factory):
    return toy_model_factory()


def test_per_channel_matches_mono_results_and_reports_lowest_scoring_channel(toy_model_directory):
    detector = allm.load(toy_model_directory)
    channels = [REAL_SPEECH, SILENCE, FAKE_SPEECH]
    result = detector.detect((np.stack(channels), SAMPLING_RATE), per_channel=True)
    mono_results = detector.detect([(waveform, SAMPLING_RATE) for waveform in channels])
    assert [mono_result.verdict for mono_result in mono_results] == ["real", "undetermined", "fake"]
    assert result.channels == [mono_result.add_details(channel=index) for index, mono_result in enumerate(mono_results)]
    assert (result.verdict, result.channel) == ("fake", 2)
    assert (result.score, result.segments) == (mono_results[2].score, mono_results[2].segments)


def test_per_channel_respects_selected_channel(toy_model_directory):
    audio = Audio((np.stack([FAKE_SPEECH, REAL_SPEECH]), SAMPLING_RATE), channel=1)
    assert allm.load(toy_model_directory).detect(audio, per_channel=True).verdict == "real"


def test_json_output_has_one_row_per_input_and_one_rationale_per_channel(run_cli, toy_model_directory, tmp_path):
    paths = [
        write_audio(tmp_path / "call.wav", np.stack([REAL_SPEECH, FAKE_SPEECH])),
        tmp_path / "missing.wav",
        write_audio(tmp_path / "mono.wav", np.stack([REAL_SPEECH])),
        write_audio(tmp_path / "right-only.wav", np.stack([SILENCE, REAL_SPEECH])),
        write_audio(tmp_path / "silent.wav", np.stack([SILENCE, SILENCE])),
    ]
    exit_code, stdout, _ = run_cli("detect", toy_model_directory, *paths, "--per_channel", "--json", "--explain")
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert exit_code == 1
    assert [row["path"] for row in rows] == list(map(str, paths))
    assert [(row["verdict"], row["channel"], len(row["channels"])) for row in rows] == [
        ("fake", 1, 2),
        (None, None, 0),
        ("real", 0, 1),
        ("real", 1, 2),
        ("undetermined", None, 2),
    ]
    real_channel, fake_channel = rows[0]["channels"]
    assert real_channel["rationale"].endswith("<answer>real</answer>")
    assert fake_channel["rationale"].endswith("<answer>fake</answer>")
    assert rows[0] == {**fake_channel, "channels": [real_channel, fake_channel]}


def test_table_output_has_one_row_per_channel(run_cli, toy_model_directory, tmp_path):
    path = write_audio(tmp_path / "call.wav", np.stack([REAL_SPEECH, FAKE_SPEECH]))
    _, stdout, _ = run_cli("detect", toy_model_directory, path, "--per_channel")
    rows = [line.split()[1:4] for line in stdout.splitlines() if "call.wav" in line]
    assert rows == [["channel", "0", "real"], ["channel", "1", "fake"]]


def test_per_channel_fails_input_with_non_finite_channel(toy_model_directory):
    channels = np.stack([REAL_SPEECH, np.nan * REAL_SPEECH])
    (result,) = allm.load(toy_model_directory).detect([(channels, SAMPLING_RATE)], per_channel=True)
    assert result.verdict is None
    assert result.error.startswith("damaged:")
