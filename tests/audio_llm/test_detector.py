import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

import allm
from allm.audio.waveform import estimate_bandwidth_hz
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.scoring.postprocessing import UNCALIBRATED_WARNING


@pytest.fixture(scope="module")
def detector(model_directory):
    return allm.load(model_directory)


def test_detect_classifies_unseen_clips(detector):
    clips = [(synthesize_speech(1, 900 + index, fake=index % 2), SAMPLING_RATE) for index in range(8)]
    results = detector.detect(clips)
    assert [result.verdict for result in results] == ["real", "fake"] * 4
    for result in results:
        assert (result.score > 0) == (result.verdict == "real")
        assert result.p_fake == pytest.approx(1 / (1 + np.exp(result.score)))
    assert UNCALIBRATED_WARNING not in results[0].warnings


def test_detect_returns_same_score_for_every_input_type(detector, tmp_path):
    samples = (synthesize_speech(2.3) * 32767).astype(np.int16)
    path = write_audio(tmp_path / "a.wav", samples / 32768)
    inputs = [path, str(path), path.read_bytes(), (samples, SAMPLING_RATE), (samples / 32768, SAMPLING_RATE)]
    scores = [result.score for result in detector.detect(inputs)]
    scores += [detector.detect(audio).score for audio in inputs]
    assert scores == pytest.approx([scores[0]] * 10, abs=1e-3)


def test_detect_scores_every_active_window_of_long_recording(detector):
    real_windows = [synthesize_speech(1, seed) for seed in range(19)]
    waveform = np.concatenate([*real_windows, np.zeros(SAMPLING_RATE), synthesize_speech(1, 5, fake=True)])
    segments = detector.detect((waveform, SAMPLING_RATE)).segments
    assert [segment.start for segment in segments] == [*range(19), 20]
    assert max(segments, key=lambda segment: segment.p_fake).start == 20


def test_detect_preserves_order_of_valid_and_invalid_inputs(detector):
    valid = (synthesize_speech(), SAMPLING_RATE)
    silent = (np.zeros(SAMPLING_RATE), SAMPLING_RATE)
    short = (synthesize_speech(0.1), SAMPLING_RATE)
    results = detector.detect([b"", valid, silent, *[valid] * 20, short, b"text"])
    expected_verdicts = [None, "real", "undetermined", *["real"] * 20, "undetermined", None]
    assert [result.verdict for result in results] == expected_verdicts
    assert [bool(result.error) for result in results] == [True, *[False] * 23, True]
    assert results[2].score is None
    assert results[2].reason.startswith("silence")
    assert results[-2].reason.startswith("too short")


def test_detect_warns_about_narrowband_audio(detector):
    assert not detector.detect((synthesize_speech(), SAMPLING_RATE)).warnings
    assert "narrower in band" in detector.detect((synthesize_speech(sampling_rate=8000), 8000)).warnings[0]


def test_calibrate_fits_augmented_views_and_reports_on_clean_clips(model_directory, corpus_directory, monkeypatch):
    rows = load_dataset(DataOptions([str(corpus_directory)]))["validation"]
    detector = allm.load(model_directory)
    original_score_windows = detector.score_windows
    wideband_flags = []

    def score_narrowband_as_fake(waveforms):
        is_wideband = [estimate_bandwidth_hz(waveform) > 5000 for waveform in waveforms]
        wideband_flags.extend(is_wideband)
        return np.where(is_wideband, original_score_windows(waveforms), -10).tolist()

    monkeypatch.setattr(detector, "score_windows", score_narrowband_as_fake)
    detector.options.augment = []
    clean_metrics = detector.calibrate(rows)
    clean_calibration = detector.config.calibration
    detector.options.augment = ["g711"]
    augmented_metrics = detector.calibrate(rows)
    augmented_calibration = detector.config.calibration

    assert wideband_flags == [True] * 2 * len(rows) + [False] * len(rows)
    assert augmented_calibration.scale < 0.7 * clean_calibration.scale
    assert augmented_calibration.usual_bandwidth_hz == clean_calibration.usual_bandwidth_hz
    assert augmented_metrics["eer"] == clean_metrics["eer"]
    assert augmented_metrics["clips"] == len(rows)


@pytest.mark.parametrize("key_fragment", ["projector.linear", "lora_"])
def test_load_rejects_missing_weights(model_directory, tmp_path, key_fragment):
    directory = shutil.copytree(model_directory, tmp_path / "copy")
    state_dict = safetensors.torch.load_file(directory / "model.safetensors")
    remaining_weights = {key: tensor for key, tensor in state_dict.items() if key_fragment not in key}
    safetensors.torch.save_file(remaining_weights, directory / "model.safetensors", {"format": "pt"})
    config = json.loads((directory / "detector.json").read_text())
    del config["checksums"]  # as in format version 1
    (directory / "detector.json").write_text(json.dumps(config))
    with pytest.raises(allm.AllmError, match=rf"lacks the weights \S*{key_fragment}"):
        allm.load(directory)


def test_load_rejects_newer_format_version(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "copy")
    config = json.loads((directory / "detector.json").read_text())
    (directory / "detector.json").write_text(json.dumps({**config, "format_version": 99}))
    with pytest.raises(allm.AllmError, match="Upgrade allm"):
        allm.load(directory)
