import json
import math
from dataclasses import replace

import pytest
from support.tiny_models import write_labeled_dataset

import allm
from allm.storage.metadata import ModelMetadata


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_labeled_dataset(tmp_path_factory.mktemp("calibration"), 30, 30, seconds=0.6, seed=7000)


def count_fake_verdicts(model_directory, audio_directory):
    results = allm.load(model_directory).detect(sorted(audio_directory.iterdir()))
    return sum(result.verdict == "fake" for result in results)


def test_calibrate_writes_new_model_with_calibration_fingerprints(run_cli, toy_model_factory, data_directory, tmp_path):
    model_directory = toy_model_factory(bias=5)
    original_config = (model_directory / "detector.json").read_text()

    exit_code, _, stderr = run_cli("calibrate", model_directory, "--data", data_directory)

    assert exit_code == 0, stderr
    calibrated_directory = tmp_path / "toy-calibrated"
    assert count_fake_verdicts(model_directory, data_directory / "fake") == 0
    assert count_fake_verdicts(calibrated_directory, data_directory / "fake") == 30
    assert count_fake_verdicts(calibrated_directory, data_directory / "real") == 0
    assert (model_directory / "detector.json").read_text() == original_config

    _, _, stderr = run_cli("calibrate", model_directory, "--data", data_directory)
    assert "already holds a model" in stderr

    allm.load(calibrated_directory).save(tmp_path / "copy")
    _, stdout, _ = run_cli(
        "eval", tmp_path / "copy", "--data", data_directory, "--output_dir", tmp_path, "--bootstrap", 0
    )
    assert "60 of 60 clips were in this model's calibration data" in stdout


def test_calibrated_model_omits_validation_metrics_of_old_calibration(
    run_cli, toy_model_factory, data_directory, tmp_path
):
    model_directory = toy_model_factory()
    validation = {"eer": 0.123, "cllr": 0.45, "scored": 8, "clips": 8}
    replace(ModelMetadata.load(model_directory), validation=validation).save(model_directory)
    directory = tmp_path / "output"
    exit_code, _, stderr = run_cli("calibrate", model_directory, "--data", data_directory, "--output_dir", directory)
    assert exit_code == 0, stderr
    assert ModelMetadata.load(directory).validation == {}
    assert ModelMetadata.load(model_directory).validation == validation


def test_calibrate_scores_each_clip_once(run_cli, toy_model_factory, data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    exit_code, _, stderr = run_cli(
        "calibrate", toy_model_factory(), "--data", data_directory, "--max_real_flagged", 0.2
    )
    assert exit_code == 0, stderr
    assert len((tmp_path / "log").read_text().splitlines()) == 60


@pytest.mark.parametrize(
    ("flag", "label", "expected_fake_verdicts"), [("--max_real_flagged", "real", 2), ("--max_fake_missed", "fake", 28)]
)
def test_max_error_rate_sets_threshold(
    run_cli, toy_model_factory, data_directory, tmp_path, flag, label, expected_fake_verdicts
):
    output_directory = tmp_path / "output"
    exit_code, _, stderr = run_cli(
        "calibrate", toy_model_factory(), "--data", data_directory, flag, "20%", "--output_dir", output_directory
    )
    assert exit_code == 0, stderr
    # With 3 errors in 30 clips, an error rate of 20% could not be rejected at 95% confidence.
    assert count_fake_verdicts(output_directory, data_directory / label) == expected_fake_verdicts


def test_prior_sets_audio_llm_threshold(run_cli, model_directory, corpus_directory, tmp_path):
    exit_code, _, stderr = run_cli(
        "calibrate", model_directory, "--data", corpus_directory / "test", "--prior", 0.1, "--output_dir", tmp_path
    )
    assert exit_code == 0, stderr
    calibration = json.loads((tmp_path / "detector.json").read_text())["calibration"]
    assert calibration["threshold"] == pytest.approx(-math.log(9))


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--max_real_flagged", "0.01"], "that takes 299. Add real clips, or ask for 0.096 or more"),
        (["--max_fake_missed", "5"], "above 0 and below 1"),
        (["--prior", "0.1", "--max_fake_missed", "0.2"], "not allowed with"),
        (["--filter", "label=real"], "30 real and 0 fake"),
        (["--label_map", "real=fake,fake=real"], "The classes look swapped"),
    ],
)
def test_calibrate_rejects_invalid_arguments_and_insufficient_data(
    run_cli, toy_model_factory, data_directory, tmp_path, flags, expected_message
):
    output_directory = tmp_path / "output"
    exit_code, _, stderr = run_cli(
        "calibrate", toy_model_factory(), "--data", data_directory, "--output_dir", output_directory, *flags
    )
    assert exit_code == 2
    assert expected_message in stderr
    assert not output_directory.exists()
