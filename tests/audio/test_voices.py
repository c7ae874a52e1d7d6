"""`Audio.split_streams` separates tracks and voices, and nothing else."""

import numpy as np
import pytest
from scipy.signal import fftconvolve
from support.media_files import encode_media
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import Audio

FIRST_VOICE = synthesize_speech(6, 1)
SECOND_VOICE = synthesize_speech(6, 2, fake=True)
SILENCE = np.zeros_like(FIRST_VOICE)
NOISE = np.random.default_rng(0).standard_normal((2, len(SILENCE))).astype(np.float32)
IS_FIRST_HALF = np.arange(len(SILENCE)) < len(SILENCE) // 2
TURNS = np.stack([FIRST_VOICE * IS_FIRST_HALF, SECOND_VOICE * ~IS_FIRST_HALF])


def add_reverberation(waveform, noise):
    impulse_response = 0.02 * noise[:4000] * np.exp(-np.arange(4000) / 800)
    impulse_response[0] = 1
    return fftconvolve(waveform, impulse_response)[: len(waveform)]


ONE_VOICE_CHANNELS = {
    "mono": [FIRST_VOICE],
    "identical": [FIRST_VOICE, FIRST_VOICE],
    "inverted": [FIRST_VOICE, -FIRST_VOICE],
    "idle": [SILENCE, FIRST_VOICE],
    "hiss": [FIRST_VOICE, 0.01 * NOISE[0]],
    "panned": [FIRST_VOICE, 0.1 * FIRST_VOICE],
    "delayed": [FIRST_VOICE, np.roll(FIRST_VOICE, 160)],
    "noisy": FIRST_VOICE + 0.02 * NOISE,
    "reverberant": [add_reverberation(FIRST_VOICE, noise) for noise in NOISE],
    "two voices in the center": [TURNS.sum(axis=0), 0.8 * TURNS.sum(axis=0)],
}
TWO_VOICE_CHANNELS = {
    "simultaneous": [FIRST_VOICE, SECOND_VOICE],
    "one second": [FIRST_VOICE[:SAMPLING_RATE], SECOND_VOICE[:SAMPLING_RATE]],
    "quiet side": [FIRST_VOICE, 0.02 * SECOND_VOICE],
    "turns": TURNS,
    "turns with crosstalk": TURNS + 0.1 * TURNS[::-1],
    "late second voice": [FIRST_VOICE, np.where(IS_FIRST_HALF, FIRST_VOICE, SECOND_VOICE)],
}


@pytest.mark.parametrize("name", ONE_VOICE_CHANNELS)
def test_split_streams_keeps_one_voice_as_one_stream(name):
    audio = Audio((np.stack(ONE_VOICE_CHANNELS[name]), SAMPLING_RATE))
    assert audio.split_streams() == [audio]


@pytest.mark.parametrize("name", TWO_VOICE_CHANNELS)
def test_split_streams_separates_voices(name):
    channels = np.stack(TWO_VOICE_CHANNELS[name])
    streams = Audio((channels, SAMPLING_RATE)).split_streams()
    np.testing.assert_array_equal([stream.read(SAMPLING_RATE) for stream in streams], channels)


def test_split_streams_omits_idle_channels():
    audio = Audio((np.stack([SILENCE, FIRST_VOICE, SILENCE, SECOND_VOICE]), SAMPLING_RATE))
    assert [stream.channel for stream in audio.split_streams()] == [1, 3]


def test_split_streams_keeps_explicit_channel_and_unreadable_input():
    for audio in (Audio((TURNS, SAMPLING_RATE), channel=1), Audio(b"text"), Audio((np.nan * TURNS, SAMPLING_RATE))):
        assert audio.split_streams() == [audio]


@pytest.mark.parametrize("format_name", ["matroska", "mov"])
def test_split_streams_returns_every_track(format_name):
    content = encode_media(format_name, "pcm_s16le", [SILENCE, FIRST_VOICE, TURNS])
    for streams in (Audio(content).split_streams(), Audio(content).split_channels()):
        assert [stream.track for stream in streams] == [0, 1, 2, 2]
        waveforms = [stream.read(SAMPLING_RATE) for stream in streams]
        np.testing.assert_allclose(waveforms, [SILENCE, FIRST_VOICE, *TURNS], atol=1e-4)


def test_track_without_decoder_is_ignored():
    content = encode_media("matroska", "pcm_s16le", [TURNS, FIRST_VOICE])
    audio = Audio(content.replace(b"A_PCM/INT/LIT", b"A_UNSUPPORTED", 1))
    assert audio.split_streams() == [audio]
    np.testing.assert_allclose(audio.read(SAMPLING_RATE), FIRST_VOICE, atol=1e-4)


def test_split_streams_covers_mono_and_stereo_parts():
    content = encode_media("flac", "flac", [FIRST_VOICE]) + encode_media("flac", "flac", [TURNS])
    waveforms = [stream.read(SAMPLING_RATE) for stream in Audio(content).split_streams()]
    np.testing.assert_allclose(waveforms, np.c_[[FIRST_VOICE, SILENCE], TURNS], atol=1e-4)
