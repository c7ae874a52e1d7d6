"""A complete plug-in detector that shares nothing with the audio LLM: it scores whole files at 12 kHz with NumPy."""

import json
from dataclasses import dataclass, replace

import av
import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_labeled_dataset

import allm
from allm.audio import Audio
from allm.audio.windowing import Windowing
from allm.data.options import DataOptions
from allm.data.rows import iter_trials
from allm.detector import Detector, WindowDetector
from allm.errors import AudioError
from allm.results import Reading, Span
from allm.scoring.calibration import Calibration
from allm.storage.config import DetectorConfig


class BrightnessDetector(Detector):
    @dataclass
    class Options:
        lag: int = 1

    @staticmethod
    def compute_brightness(waveform, lag):
        differences = waveform[lag:] - waveform[:-lag]
        return float(np.log(differences.var() / waveform.var()))

    @classmethod
    def fit(cls, data, options, args, folder):
        waveforms = [trial.audio.read(12_000) for trial in iter_trials(data["train"]) if trial.label == "real"]
        mean_brightness = np.mean([cls.compute_brightness(waveform, options.lag) for waveform in waveforms])
        (folder / "mean.json").write_text(str(mean_brightness))
        return {}

    def restore(self, device, dtype):
        self.mean_brightness = json.loads((self.folder / "mean.json").read_text())

    def read(self, audios):
        for audio in audios:
            try:
                waveform = audio.read(12_000)
            except AudioError as error:
                yield Reading(error=str(error))
                continue
            score = self.mean_brightness - self.compute_brightness(waveform, self.options.lag)
            yield Reading([Span(0, len(waveform) / 12_000, score)])


@pytest.fixture
def registered_plugin(tmp_path, monkeypatch):
    """The entry point `brightness`, registered as an installed package would register it."""
    dist_info = tmp_path / "site" / "brightness-1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: brightness\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(f"[allm.detectors]\nbrightness = {__name__}:BrightnessDetector\n")
    monkeypatch.syspath_prepend(dist_info.parent)


def test_plugin_supports_train_detect_eval_and_save(registered_plugin, run_cli, corpus_directory, tmp_path):
    directory = tmp_path / "model"
    assert run_cli("train", "--detector", "brightness", "--data", corpus_directory, "--output_dir", directory)[0] == 0

    exit_code, stdout, _ = run_cli("detect", directory, corpus_directory / "test/fake/000.flac", "--json")
    assert (exit_code, json.loads(stdout)["verdict"]) == (0, "fake")

    assert run_cli("eval", directory, "--data", corpus_directory, "--output_dir", tmp_path / "eval")[0] == 0
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["results"][0]["eer"] <= 0.2

    allm.load(directory).save(tmp_path / "copy")
    clip = (synthesize_speech(9), SAMPLING_RATE)
    assert allm.load(tmp_path / "copy").detect(clip) == allm.load(directory).detect(clip)


def test_train_rejects_option_of_other_detector(registered_plugin, run_cli):
    exit_code, _, stderr = run_cli("train", "--detector", "brightness", "--grounding", "none")
    assert exit_code == 2
    assert "Unknown option --grounding" in stderr


def test_window_detector_has_default_windowing_and_batch_size(tmp_path):
    class ConstantDetector(WindowDetector):
        Options = BrightnessDetector.Options

        @classmethod
        def fit(cls, data, options, args, folder):
            return {}

        def restore(self, device, dtype):
            pass

        def score_windows(self, waveforms):
            return [1.0] * len(waveforms)

    result = ConstantDetector(tmp_path, DetectorConfig("constant", {})).detect((synthesize_speech(8), SAMPLING_RATE))
    assert [(segment.start, segment.end) for segment in result.segments] == [(0, 4), (4, 8)]


def synthesize_call(fake_gain):
    """Return 8 s of stereo in which a real voice on channel 0 and a fake voice on channel 1 take turns."""
    is_first_turn = np.arange(8 * SAMPLING_RATE) // (2 * SAMPLING_RATE) % 2 == 0
    real_side = synthesize_speech(8, seed=1) * is_first_turn
    fake_side = fake_gain * synthesize_speech(8, seed=2, fake=True) * ~is_first_turn
    return np.stack([real_side, fake_side])


def test_detect_explains_only_the_decisive_channel(toy_model_factory):
    detector = allm.load(toy_model_factory())
    explained_channels = []
    detector.explain = lambda audio, result, plots: explained_channels.append(audio.channel) or {}
    call = Audio((synthesize_call(fake_gain=0.3), SAMPLING_RATE))
    result, mono_result = detector.detect([call, (synthesize_speech(), SAMPLING_RATE)], explain=True)
    assert (result.verdict, result.channel, result.select_stream(call).channel) == ("fake", 1, 1)
    assert (mono_result.verdict, mono_result.details) == ("real", {})
    assert explained_channels == [1, None]


def test_detect_scores_every_track_and_ignores_silent_one(toy_model_factory, tmp_path):
    path = tmp_path / "tracks.mkv"
    waveforms = [np.zeros(SAMPLING_RATE, np.float32), synthesize_speech(), synthesize_speech(fake=True)]
    with av.open(path, "w") as container:
        streams = [container.add_stream("flac", SAMPLING_RATE, layout="mono") for _ in waveforms]
        for stream, waveform in zip(streams, waveforms, strict=True):
            frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
            frame.sample_rate, frame.pts = SAMPLING_RATE, 0
            container.mux([*stream.encode(frame), *stream.encode()])
    result = allm.load(toy_model_factory()).detect(path)
    assert (result.verdict, result.track, result.select_stream(Audio.of(path)).track) == ("fake", 2, 2)


def test_max_seconds_limits_training_calibration_but_not_detect(toy_model_factory, tmp_path):
    detector = allm.load(toy_model_factory())
    detector.options.max_seconds = 1
    detector.windowing = Windowing(1.0, max_seconds=1)
    result = detector.detect((np.r_[synthesize_speech(2), synthesize_speech(4, fake=True)], SAMPLING_RATE))
    assert (result.verdict, result.segments[-1].end) == ("fake", 6)

    scored_waveforms = []
    detector.score_windows = lambda waveforms: scored_waveforms.extend(waveforms) or [0.0] * len(waveforms)
    data = detector.load_dataset(DataOptions([str(write_labeled_dataset(tmp_path / "data", 2, 2, seconds=3))]))
    detector.calibrate(data["all"])
    assert len(scored_waveforms) == 4


def test_format_confidence_claims_no_probability_without_calibration(toy_model_factory):
    detector = allm.load(toy_model_factory())
    recording = (np.r_[synthesize_speech(2), synthesize_speech(2, fake=True)], SAMPLING_RATE)
    detector.config = replace(detector.config, calibration=Calibration(scale=100, fitted=True))
    assert "very strong evidence" in detector.format_confidence(detector.detect(recording))

    detector.config = replace(detector.config, calibration=Calibration(scale=100))
    text = detector.format_confidence(detector.detect(recording))
    assert text.startswith("uncalibrated score -")
    assert not any(claim in text for claim in ("evidence", "likely", "%"))
