import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.server import synthesize_comb_speech
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

from allm.scoring.calibration import Calibration
from allm.scoring.postprocessing import PRIOR_ASSUMPTION_NOTE
from allm.storage.config import DetectorConfig

RESULT_KEYS = ["path", "verdict", "score", "p_fake", "segments", "reason", "warnings", "error", "suspect_segment"]


@pytest.fixture
def input_paths(tmp_path):
    """Paths of a missing, a real, a fake, a silent and an empty file, in that order."""
    empty_path = tmp_path / "empty.wav"
    empty_path.touch()
    return [
        tmp_path / "missing.wav",
        write_audio(tmp_path / "[red]real.flac", synthesize_speech(1, seed=900)),
        write_audio(tmp_path / "fake.wav", synthesize_speech(2, seed=901, fake=True)),
        write_audio(tmp_path / "quiet.wav", np.zeros(SAMPLING_RATE)),
        empty_path,
    ]


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_detect_json_prints_one_result_per_input_in_order(run_cli, model_directory, input_paths):
    exit_code, stdout, _ = run_cli("detect", model_directory, *input_paths, "--json")
    results = parse_json_lines(stdout)
    assert exit_code == 1
    assert all(list(result) == RESULT_KEYS for result in results)
    assert [result["path"] for result in results] == [str(path) for path in input_paths]
    statuses = [result["verdict"] or result["error"].split(":")[0] for result in results]
    assert statuses == ["missing", "real", "fake", "undetermined", "empty"]


def test_detect_returns_zero_if_all_inputs_are_readable(run_cli, model_directory, input_paths):
    exit_code, _, _ = run_cli("detect", model_directory, *input_paths[1:4], "--json")
    assert exit_code == 0


def test_detect_table_shows_verdict_and_confidence(run_cli, model_directory, input_paths):
    _, stdout, _ = run_cli("detect", model_directory, *input_paths)
    rows = stdout.splitlines()[2 : 2 + len(input_paths)]
    expected_texts = ["missing", "likely real", "likely fake", "silence", "empty"]
    for row, path, expected_text in zip(rows, input_paths, expected_texts, strict=True):
        assert path.name in row
        assert expected_text in row


def test_detect_table_names_deciding_channel_and_omits_prior_note_if_uncalibrated(run_cli, toy_model_factory, tmp_path):
    path = write_audio(tmp_path / "call.wav", [synthesize_speech(3, seed=1), synthesize_comb_speech()])
    directory = toy_model_factory()
    _, stdout, _ = run_cli("detect", directory, path)
    assert "call.wav, channel 1" in stdout
    assert PRIOR_ASSUMPTION_NOTE in stdout

    replace(DetectorConfig.load(directory), calibration=Calibration()).save(directory)
    assert PRIOR_ASSUMPTION_NOTE not in run_cli("detect", directory, path)[1]


def test_detect_scores_each_file_in_directory(run_cli, model_directory, corpus_directory):
    _, stdout, _ = run_cli("detect", model_directory, corpus_directory / "test", "--json")
    assert len(stdout.splitlines()) == 10


def test_detect_scores_files_unreadable_by_libsndfile(run_cli, model_directory, reference_data_directory):
    exit_code, stdout, _ = run_cli("detect", model_directory, reference_data_directory / "asvspoof2021", "--json")
    results = parse_json_lines(stdout)
    assert exit_code == 0
    assert len(results) == 4
    assert all(result["score"] is not None for result in results)


@pytest.mark.parametrize("model_name", ["missing", "missing-user/missing-model", "."])
def test_detect_reports_missing_model_in_one_line(run_cli, input_paths, model_name):
    exit_code, stdout, stderr = run_cli("detect", model_name, input_paths[1])
    assert exit_code == 2
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert "--output_dir of a finished training run" in stderr


@pytest.mark.parametrize("python_arguments", [["-c", "import allm"], ["-m", "allm", "--help"]])
def test_startup_does_not_import_torch(python_arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", *python_arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0
    assert " allm" in process.stderr
    assert " torch" not in process.stderr
