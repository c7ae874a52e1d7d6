from itertools import pairwise

import numpy as np
import pytest
import soxr
from scipy.signal import lfilter
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import Audio
from allm.audio.constants import VAD_FRAME_SAMPLES
from allm.audio.vad import get_skip_reason
from allm.audio.waveform import estimate_bandwidth_hz
from allm.audio.windowing import Windowing


def to_samples(seconds):
    return round(seconds * SAMPLING_RATE)


def synthesize_room_noise(seconds):
    """Return low-pass filtered noise at about -58 dBFS."""
    white_noise = np.random.default_rng(0).standard_normal(to_samples(seconds))
    return 4e-4 * lfilter([1], [1, -0.95], white_noise)


def get_time_ranges(windows):
    return [(window.start, window.end) for window in windows]


def test_windows_cover_waveform_and_match_their_timestamps():
    rng = np.random.default_rng(0)
    for _ in range(40):
        waveform = rng.uniform(-1, 1, rng.integers(1, 9 * SAMPLING_RATE)).astype(np.float32)
        audio = Audio((waveform, SAMPLING_RATE))
        windowing = Windowing(float(rng.choice([0.5, 1, 2.5, 4])))
        windows = list(windowing(audio))
        assert windows[0].start == 0
        assert windows[-1].end == len(waveform) / SAMPLING_RATE
        for previous_window, window in pairwise(windows):
            assert previous_window.start < window.start <= previous_window.end
        for start, end, samples in windows:
            assert len(samples) == min(len(waveform), to_samples(windowing.seconds))
            np.testing.assert_array_equal(samples, waveform[to_samples(start) : to_samples(end)])
            np.testing.assert_array_equal(samples, windowing.read_window(audio, start, end))


def test_windows_include_active_audio_and_exclude_pauses():
    rng = np.random.default_rng(0)
    for _ in range(15):
        segments = []
        activity_masks = []
        for index in range(8):
            if index % 2:
                pause = np.zeros(to_samples(rng.uniform(0.6, 15)))
            else:
                pause = synthesize_room_noise(rng.uniform(1.7, 15))
            active_segment = rng.uniform(-0.3, 0.3, to_samples(rng.uniform(0.1, 14)))
            segments += [pause, active_segment]
            activity_masks += [np.zeros(len(pause), bool), np.ones(len(active_segment), bool)]
        waveform = np.concatenate(segments).astype(np.float32)
        is_active = np.concatenate(activity_masks)

        is_covered = np.zeros(len(waveform), bool)
        for start, end, samples in Windowing(4)(Audio((waveform, SAMPLING_RATE))):
            sample_range = slice(to_samples(start), to_samples(end))
            np.testing.assert_array_equal(samples, waveform[sample_range])
            assert np.count_nonzero(~is_active[sample_range]) < 2 * VAD_FRAME_SAMPLES
            is_covered[sample_range] = True
        assert is_covered[is_active].all()


def test_windowing_drops_padding_and_keeps_short_gaps():
    padding = np.zeros(to_samples(0.1))
    gap = np.r_[np.zeros(to_samples(0.2)), synthesize_room_noise(1)]
    waveform = np.r_[padding, synthesize_speech(), gap, synthesize_speech(), padding]
    assert get_time_ranges(Windowing(4)(Audio((waveform, SAMPLING_RATE)))) == [(0.1, 3.3)]


def test_windowing_keeps_low_level_speech():
    waveform = np.r_[synthesize_speech(4), synthesize_speech(4) / 100]
    assert [window.end for window in Windowing(4)(Audio((waveform, SAMPLING_RATE)))] == [4, 8]


def test_max_seconds_is_relative_to_audio_start():
    audio = Audio((synthesize_speech(9), SAMPLING_RATE), start=4)
    assert get_time_ranges(Windowing(2, max_seconds=3)(audio)) == [(4, 6), (5, 7)]


def test_get_skip_reason_reports_short_and_silent_audio():
    assert get_skip_reason(synthesize_speech(0.3)).startswith("too short")
    assert get_skip_reason(np.zeros(SAMPLING_RATE, np.float32)).startswith("silence")
    assert get_skip_reason(np.full(SAMPLING_RATE, 0.5, np.float32)).startswith("silence")
    assert get_skip_reason(np.r_[synthesize_room_noise(1), 0.5, synthesize_room_noise(1)]).startswith("silence")
    assert get_skip_reason(synthesize_speech() / 100) is None


def test_estimate_bandwidth_detects_8_khz_source():
    wideband = synthesize_speech()
    narrowband = soxr.resample(soxr.resample(wideband, SAMPLING_RATE, 8000), 8000, SAMPLING_RATE)
    assert estimate_bandwidth_hz(wideband) > 7500
    assert estimate_bandwidth_hz(narrowband) == pytest.approx(4000, abs=200)
