"""Validation of options and training data, across the baseline detectors."""

import pytest
from support.tiny_models import write_labeled_dataset


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("cnn-lstm --features mel", "--features takes any of mfcc"),
        ("mfaan --architecture cnn --features lfcc", "supports only --features mfcc"),
        ("mfaan --lstm_units 4", "Unknown option --lstm_units"),
        ("coherence --hop_seconds 0", "--hop_seconds must be"),
        ("coherence --target_data music", "--target_data requires"),
        ("probe --encoder_layers 0", "--encoder_layers must be"),
        ("probe --encoder none a/b", "cannot be combined"),
        ("probe --encoder None --layer 1", "needs an encoder"),
        ("probe --encoder a/b c/d --encoder_layers 1 2 3", "one for each"),
    ],
)
def test_train_rejects_invalid_options(flags, expected_message, run_cli, tmp_path):
    exit_code, _, stderr = run_cli("train", "--output_dir", tmp_path, "--detector", *flags.split())
    assert exit_code == 2
    assert expected_message in stderr


@pytest.mark.parametrize("detector_type", ["cnn-lstm", "mfaan", "coherence", "probe"])
def test_train_rejects_single_class_data(detector_type, run_cli, tmp_path):
    data_directory = write_labeled_dataset(tmp_path / "data", real_count=3, fake_count=0)
    flags = ("--detector", detector_type, "--data", data_directory, "--output_dir", tmp_path / "model")
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 2
    assert "fake" in stderr
    assert not (tmp_path / "model/detector.json").exists()
