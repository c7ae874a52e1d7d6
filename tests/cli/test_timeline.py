import io

import numpy as np
import pytest
from rich.console import Console
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

import allm
from allm.cli.timeline import Timeline
from allm.results import Result, Segment
from allm.scoring.postprocessing import replace_segments


def render_timeline(result, width, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=stream, width=width).print(Timeline(result))
    stream.seek(0)
    return stream.read().splitlines()


@pytest.fixture
def one_hour_result():
    """A result with 4 s segments, silence from 10:00 to 20:00, and fake audio from 45:20 to 45:28."""
    segments = []
    for start in range(0, 3600, 4):
        if not 600 <= start < 1200:
            p_fake = 0.99 if start in (2720, 2724) else 0.02
            segments.append(Segment(start, start + 4, p_fake))
    return replace_segments(Result("interview.wav", "fake"), segments)


def test_timeline_shows_silence_and_short_fake_segment_in_one_hour(one_hour_result):
    bar_line, marker_line, axis_line = render_timeline(one_hour_result, 100)
    assert bar_line == "▁" * 10 + " " * 10 + "▁" * 25 + "█" + "▁" * 14
    assert marker_line == " " * 45 + "^"
    assert axis_line.split() == ["0:00", "30:00", "1:00:00"]


@pytest.mark.parametrize("width", [1, 12, 24, 37])
def test_timeline_fits_narrow_ascii_terminal(one_hour_result, width):
    lines = render_timeline(one_hour_result, width, "ascii")
    bar_line, marker_line, _ = lines
    assert max(len(line) for line in lines) == width
    assert bar_line.index("#") == marker_line.index("^") == int(width * 2724 / 3600)


def test_detect_localizes_short_fake_segment(run_cli, toy_model_factory, tmp_path):
    model_directory = toy_model_factory()
    waveform = np.concatenate(
        [
            synthesize_speech(6.5, seed=1),
            synthesize_speech(3, seed=1, fake=True),
            synthesize_speech(3.5, seed=1),
            np.zeros(4 * SAMPLING_RATE),
            synthesize_speech(3, seed=1),
        ]
    )
    noise = 0.2 * np.random.default_rng(0).standard_normal(3 * SAMPLING_RATE)
    waveform[round(6.5 * SAMPLING_RATE) : round(9.5 * SAMPLING_RATE)] += noise
    path = write_audio(tmp_path / "spliced.wav", waveform)

    result = allm.load(model_directory).detect(path)
    assert result.verdict == "fake"
    assert [segment.start for segment in result.segments] == [*range(13), 17, 18, 19]

    _, stdout, _ = run_cli("detect", model_directory, path)
    assert "most suspect at 0:06-0:10" in stdout
    assert "^" * 12 in stdout


@pytest.mark.parametrize("noise_level", [0, 1e-3])
def test_idle_channel_with_clicks_is_undetermined(toy_model_factory, noise_level):
    idle_channel = noise_level * np.random.default_rng(0).standard_normal(6 * SAMPLING_RATE)
    idle_channel[[20_000, 40_000]] = 0.5
    channels = np.stack([idle_channel, synthesize_speech(6, seed=1)])
    result = allm.load(toy_model_factory()).detect((channels, SAMPLING_RATE), per_channel=True)
    assert [channel_result.verdict for channel_result in result.channels] == ["undetermined", "real"]
