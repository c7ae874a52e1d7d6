"""Joined files, timestamps and seeking."""

from concurrent.futures import CancelledError
from functools import cache

import numpy as np
import pytest
from support.media_files import encode_media
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import Audio, decoding, seeking
from allm.audio.timeline import MAX_TOTAL_GAP_SECONDS, Timeline
from allm.errors import AudioError

# A format, a codec, and the largest difference between two decodings. AAC substitutes random noise for some bands.
ENCODINGS = [
    ("wav", "pcm_s16le", 0),
    ("wav", "adpcm_ms", 0),
    ("aiff", "pcm_s16be", 0),
    ("caf", "pcm_s16le", 0),
    ("flac", "flac", 0),
    ("mp3", "libmp3lame", 1e-4),
    ("adts", "aac", 0.03),
    ("mp4", "aac", 0.03),
    ("ogg", "libopus", 1e-3),
    ("webm", "libopus", 1e-3),
    ("matroska", "flac", 0),
]


@cache
def encode_speech(format_name, codec, seconds, sampling_rate=SAMPLING_RATE, **kwargs):
    waveform = synthesize_speech(seconds, seconds, sampling_rate=sampling_rate)
    return encode_media(format_name, codec, [waveform], sampling_rate, **kwargs)


def drop_packets_from_2_to_8_seconds(seconds):
    return None if 2 <= seconds < 8 else seconds


def find_sound_ranges(content):
    """Return the (start, end) times of the audio between silences of at least 0.25 s."""
    times = np.flatnonzero(np.abs(Audio(content).read(SAMPLING_RATE)) > 0.02) / SAMPLING_RATE
    return [(run[0], run[-1]) for run in np.split(times, np.flatnonzero(np.diff(times) > 0.25) + 1)]


def assert_slices_match_full_recording(content, starts, tolerance):
    """Compare slices that are read with an empty cache of checkpoints, and then with a full one."""
    full_waveform = Audio(content).read(SAMPLING_RATE)
    seeking._get_cached_index.cache_clear()
    for start in [*starts, *starts]:
        waveform = Audio(content, start=start, end=start + 1).read(SAMPLING_RATE)
        expected = full_waveform[round(start * SAMPLING_RATE) :][:SAMPLING_RATE]
        interior = slice(400, -400)  # excludes the resampler's transients
        np.testing.assert_allclose(waveform[interior], expected[interior], atol=tolerance + 1e-6, err_msg=str(start))


@pytest.mark.parametrize(("format_name", "codec", "tolerance"), ENCODINGS)
def test_joined_files_are_read_and_sliced_as_one_recording(format_name, codec, tolerance):
    parts = [encode_speech(format_name, codec, 6), encode_speech(format_name, codec, 11)]
    expected = np.concatenate([Audio(part).read(SAMPLING_RATE) for part in parts])
    waveform = Audio(b"".join(parts)).read(SAMPLING_RATE)
    assert len(waveform) / SAMPLING_RATE == pytest.approx(17, abs=0.3)
    for interior in (slice(5 * SAMPLING_RATE), slice(7 * SAMPLING_RATE, None)):  # the resampler smooths the join
        np.testing.assert_allclose(waveform[interior], expected[interior], atol=tolerance + 1e-6)
    assert_slices_match_full_recording(b"".join(parts), [15.75, 5.5, 11.25], tolerance)


@pytest.mark.parametrize(
    ("format_name", "codec", "tolerance", "options"),
    [
        ("ogg", "flac", 0, {}),
        ("flac", "flac", 0, {}),
        ("adts", "aac", 0.03, {}),
        ("mp3", "libmp3lame", 1e-4, {"id3v2_version": "0"}),
    ],
)
def test_joined_files_may_change_sampling_rate(format_name, codec, tolerance, options):
    content = encode_speech(format_name, codec, 6, 8000, **options) + encode_speech(
        format_name, codec, 7, 32_000, **options
    )
    np.testing.assert_allclose(find_sound_ranges(content), [(0, 13)], atol=0.3)
    assert_slices_match_full_recording(content, [11.5, 7.5, 3], tolerance)


@pytest.mark.parametrize(
    ("format_name", "codec", "tolerance", "options"),
    [
        ("webm", "libopus", 1e-3, {}),
        ("webm", "libopus", 1e-3, {"live": "1"}),
        ("matroska", "pcm_s16le", 0, {"video_seconds": 18}),
        ("mp4", "aac", 0.03, {}),
        ("mpegts", "aac", 0.03, {}),
    ],
)
def test_gap_in_timestamps_is_silence(format_name, codec, tolerance, options):
    content = encode_speech(format_name, codec, 18, retime=drop_packets_from_2_to_8_seconds, **options)
    np.testing.assert_allclose(find_sound_ranges(content), [(0, 2), (8, 18)], atol=0.15)
    assert_slices_match_full_recording(content, [16.75, 1.5, 4, 7.5, 12.25], tolerance)


@pytest.mark.parametrize("format_name", ["mp4", "matroska", "mpegts"])
def test_audio_that_starts_after_video_keeps_its_time(format_name):
    content = encode_speech(format_name, "aac", 2, retime=lambda seconds: seconds + 5, video_seconds=7)
    np.testing.assert_allclose(find_sound_ranges(content), [(5, 7)], atol=0.15)
    assert_slices_match_full_recording(content, [4.5, 5.75], 0.03)


@pytest.mark.parametrize(
    "retime",
    [
        lambda seconds: seconds + 3600,
        lambda seconds: seconds + 0.03 * np.sin(9 * seconds),
        lambda seconds: seconds + 1000 * 3600 * (seconds > 3),
    ],
    ids=["offset", "jitter", "absurd jump"],
)
def test_irregular_timestamps_do_not_change_samples(retime):
    expected = Audio(encode_speech("matroska", "pcm_s16le", 12)).read(SAMPLING_RATE)
    content = encode_speech("matroska", "pcm_s16le", 12, retime=retime)
    np.testing.assert_array_equal(Audio(content, end=99).read(SAMPLING_RATE), expected)
    assert_slices_match_full_recording(content, [10.5, 6.25], 0)


def test_timeline_bounds_total_silence():
    timeline = Timeline()
    gaps = [timeline.append_frame(3600.0 * hour, 100, 100) for hour in range(1000)]
    assert MAX_TOTAL_GAP_SECONDS - 3600 < sum(map(len, gaps)) / 100 <= MAX_TOTAL_GAP_SECONDS


def test_timeline_keeps_gap_after_timestamp_reset():
    timeline = Timeline()
    assert [timeline.append_frame(timestamp, 200, 100).stop for timestamp in (0, 2, 0, 5)] == [0, 200, 400, 900]


@pytest.mark.parametrize(("format_name", "codec"), [("mp3", "libmp3lame"), ("webm", "libopus"), ("adts", "aac")])
def test_repeated_seek_does_not_decode_from_start(monkeypatch, format_name, codec):
    content = encode_speech(format_name, codec, 6) + encode_speech(format_name, codec, 11)
    Audio(content).read(SAMPLING_RATE)
    positions = []
    append_frame = Timeline.append_frame

    def record_position(timeline, *arguments):
        positions.append(timeline.position)
        return append_frame(timeline, *arguments)

    monkeypatch.setattr(decoding.Timeline, "append_frame", record_position)
    Audio(content, start=16.5).read(SAMPLING_RATE)
    assert min(positions) >= 15


@pytest.mark.parametrize(
    ("format_name", "codec", "options"),
    [("webm", "libopus", {}), ("flac", "flac", {}), ("mp3", "libmp3lame", {}), ("aiff", "pcm_s16be", {})],
)
def test_read_rejects_truncated_last_part(format_name, codec, options):
    part = encode_speech(format_name, codec, 6, **options)
    with pytest.raises(AudioError, match=r"^truncated"):
        Audio(part + part[: len(part) // 2]).read(SAMPLING_RATE)


def test_read_rejects_matroska_with_zero_filled_end():
    content = encode_speech("webm", "libopus", 11)
    with pytest.raises(AudioError, match=r"^truncated"):
        Audio(content[: len(content) // 3].ljust(len(content), b"\0")).read(SAMPLING_RATE)


def test_read_accepts_complete_matroska_with_stale_duration():
    content = encode_speech("webm", "libopus", 6)
    assert b"00:00:06" in content
    np.testing.assert_allclose(find_sound_ranges(content.replace(b"00:00:06", b"00:09:06")), [(0, 6)], atol=0.05)


def test_read_decodes_raw_gsm():
    frame = bytes.fromhex("d820a2e15a" + "50004924924924" * 4)  # 20 ms
    assert len(Audio(frame * 100).read(SAMPLING_RATE)) == 2 * SAMPLING_RATE


def test_on_progress_reports_each_second_and_cancels_decoding_inside_gap():
    positions = []

    def cancel_at_4_seconds(seconds):
        positions.append(int(seconds))
        if seconds >= 4:
            raise CancelledError

    content = encode_speech("webm", "libopus", 18, retime=drop_packets_from_2_to_8_seconds)
    with pytest.raises(CancelledError):
        Audio(content, on_progress=cancel_at_4_seconds).read(SAMPLING_RATE)
    assert positions == [0, 1, 2, 3, 4]
