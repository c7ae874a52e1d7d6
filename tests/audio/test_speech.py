import numpy as np
import pytest
from support.non_speech import SYNTHESIZERS, synthesize_non_speech

import allm
from allm.audio import Audio, effects
from allm.audio.constants import SAMPLING_RATE
from allm.audio.silero import FRAME_SAMPLES, iter_speech_probabilities
from allm.audio.speech import NO_SPEECH_REASON, contains_speech
from allm.audio.windowing import Windowing
from allm.data.options import DEMO_DIRECTORY

pytestmark = pytest.mark.usefixtures("speech_detection")

CONDITIONS = {
    "clean": lambda waveform: waveform,
    "telephone": effects.apply_telephone_channel,
    "noise": lambda waveform: effects.add_noise(waveform, 5, np.random.default_rng(0)),
    "noisy telephone": lambda waveform: effects.apply_telephone_channel(CONDITIONS["noise"](waveform)),
    "quiet": lambda waveform: effects.change_gain(waveform, -30),
}


def read_demo_clip(name="real-001.opus"):
    return Audio.of(DEMO_DIRECTORY / "test" / name).read(SAMPLING_RATE)


@pytest.fixture
def detector(toy_model_factory):
    detector = allm.load(toy_model_factory())
    detector.windowing = Windowing(4.0)
    return detector


def test_speech_probabilities_match_published_onnx_model():
    # Every fourth output of silero_vad_16k_sequence.onnx in silero-vad 6.3, run by onnx.reference.
    expected = [0.0638, 0.9764, 0.9994, 0.9999, 0.9998, 0.9998, 0.9994, 0.9997, 0.9995, 0.9883]
    probabilities = list(iter_speech_probabilities(read_demo_clip()[: 40 * FRAME_SAMPLES]))
    assert probabilities[::4] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", SYNTHESIZERS)
def test_detect_returns_undetermined_for_non_speech(detector, name):
    result = detector.detect((synthesize_non_speech(name, seed=100), SAMPLING_RATE))
    assert (result.verdict, result.reason, result.segments) == ("undetermined", NO_SPEECH_REASON, [])


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("clip_name", ["real-001.opus", "fake-001.opus"])
def test_detect_scores_degraded_speech(detector, clip_name, condition):
    result = detector.detect((CONDITIONS[condition](read_demo_clip(clip_name)), SAMPLING_RATE))
    assert (result.score is not None, result.reason) == (True, None)


def test_detect_scores_only_the_speech_of_a_call(detector):
    ringback, hold_music = synthesize_non_speech("ringback", 12), synthesize_non_speech("drums", 24)
    call = np.concatenate([ringback, np.resize(read_demo_clip(), 4 * SAMPLING_RATE), hold_music])
    (segment,) = detector.detect((call, SAMPLING_RATE)).segments
    assert (segment.start, segment.end) == (12, 16)


def test_contains_speech_rejects_long_music_with_one_speech_like_window():
    speech_like_window = synthesize_non_speech("noise") / 10
    speech_like_window[:7000] += read_demo_clip()[4000:11_000]
    recording = np.concatenate([speech_like_window, synthesize_non_speech("drums", 20)])
    assert contains_speech(Audio((speech_like_window, SAMPLING_RATE)))
    assert not contains_speech(Audio((recording, SAMPLING_RATE)))


def test_environment_variable_disables_speech_detection(detector, monkeypatch):
    monkeypatch.setenv("ALLM_SPEECH_DETECTION", "0")
    assert detector.detect((synthesize_non_speech("wind"), SAMPLING_RATE)).score is not None
