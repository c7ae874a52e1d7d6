import errno
import io
import re
import struct
import tracemalloc

import numpy as np
import pytest
from scipy.signal import correlate
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

from allm.audio import Audio
from allm.audio.windowing import Windowing
from allm.errors import AudioError


def read_audio(source, **audio_kwargs):
    return Audio(Audio.of(source).source, **audio_kwargs).read(SAMPLING_RATE)


def read_channels(*channels):
    return read_audio((np.stack(channels), SAMPLING_RATE))


def compute_max_correlation(actual, expected):
    """Return the normalized cross-correlation at the best lag, which ignores codec delay."""
    return correlate(actual, expected).max() / np.linalg.norm(actual) / np.linalg.norm(expected)


def synthesize_chirp(sampling_rate):
    time = np.arange(2 * sampling_rate) / sampling_rate
    return (0.3 * np.sin(2 * np.pi * (200 * time + 150 * time**2))).astype(np.float32)


@pytest.mark.parametrize(
    ("filename", "sampling_rate", "num_channels", "write_kwargs"),
    [
        ("a.wav", 8_000, 1, {"codec": "pcm_u8"}),
        ("a.wav", 8_000, 1, {"codec": "pcm_mulaw"}),
        ("a.wav", 44_100, 2, {"codec": "pcm_s24le"}),
        ("a.wav", 96_000, 6, {"codec": "pcm_s32le"}),
        ("a.wav", 22_050, 16, {"codec": "pcm_f64le"}),
        ("a.flac", 48_000, 8, {}),
        ("a.mp3", 44_100, 1, {}),
        ("a.m4a", 44_100, 1, {}),
        ("a.wv", 48_000, 8, {"codec": "wavpack"}),
        ("a.ogg", 44_100, 2, {"codec": "vorbis"}),
        ("a.opus", 48_000, 1, {}),
        ("a.mp4", 44_100, 2, {"codec": "aac", "video": True}),
        ("a.mkv", 48_000, 1, {"codec": "libopus", "video": True}),
        ("call-12:30 é.WAV", 16_000, 1, {}),
    ],
)
def test_read_decodes_supported_formats(tmp_path, filename, sampling_rate, num_channels, write_kwargs):
    channels = np.tile(synthesize_chirp(sampling_rate), (num_channels, 1))
    waveform = read_audio(write_audio(tmp_path / filename, channels, sampling_rate, **write_kwargs))
    expected = synthesize_chirp(SAMPLING_RATE)
    assert waveform.dtype == np.float32
    assert len(waveform) / SAMPLING_RATE == pytest.approx(2, abs=0.06)
    assert waveform.std() == pytest.approx(expected.std(), rel=0.1)
    assert compute_max_correlation(waveform, expected) > 0.97


def test_read_ignores_non_utf8_tags(tmp_path):
    content = write_audio(tmp_path / "a.wav", synthesize_speech()).read_bytes()
    tag = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9\xff\0"
    tagged_content = b"RIFF" + struct.pack("<I", len(content) - 8 + len(tag)) + content[8:36] + tag + content[36:]
    np.testing.assert_array_equal(read_audio(tagged_content), read_audio(content))


@pytest.mark.parametrize(("left_gain", "expected_sign"), [(0.0, 1), (-1.0, -1)])
def test_downmix_preserves_speech_with_silent_or_inverted_channel(left_gain, expected_sign):
    speech = synthesize_speech(3)
    downmixed = read_channels(left_gain * speech, speech)
    assert compute_max_correlation(downmixed, expected_sign * speech) > 0.999


def test_downmix_corrects_polarity_inversion_in_mid_recording():
    left = synthesize_speech(40)
    right = left.copy()
    right[30 * SAMPLING_RATE : 34 * SAMPLING_RATE] *= -1
    np.testing.assert_allclose(read_channels(left, right), left, atol=1e-6)


def test_downmix_keeps_polarity_during_pause_with_inverted_hum():
    speech = np.r_[synthesize_speech(2), np.zeros(3 * SAMPLING_RATE), synthesize_speech(2)]
    hum = 0.003 * np.sin(2 * np.pi * 50 * np.arange(len(speech)) / SAMPLING_RATE)
    np.testing.assert_allclose(read_channels(speech + hum, speech - 0.8 * hum), speech + 0.1 * hum, atol=1e-6)


def test_downmix_gain_is_constant_when_second_channel_becomes_active():
    left = synthesize_speech(4, 1)
    right = np.r_[np.zeros(2 * SAMPLING_RATE), synthesize_speech(2, 2)]
    np.testing.assert_allclose(read_channels(left, right), left + right, atol=1e-6)


def test_read_selects_channel(tmp_path):
    channels = np.stack([synthesize_speech(seed=1), synthesize_speech(seed=2)])
    path = write_audio(tmp_path / "a.wav", channels)
    np.testing.assert_allclose(read_audio(path, channel=1), channels[1], atol=1e-4)
    with pytest.raises(AudioError, match="no channel 2"):
        read_audio(path, channel=2)


@pytest.mark.parametrize(
    ("filename", "tolerance"), [("a.wav", 1e-4), ("a.flac", 1e-4), ("a.mp3", 1e-4), ("a.m4a", 0.02)]
)
def test_time_range_matches_slice_of_full_recording(tmp_path, filename, tolerance):
    path = write_audio(tmp_path / filename, synthesize_speech(12))
    full_waveform = read_audio(path)
    for offset in np.random.default_rng(0).integers(0, 10 * SAMPLING_RATE, 8):
        start = offset / SAMPLING_RATE
        waveform = read_audio(path, start=start, end=start + 1.5)
        np.testing.assert_allclose(waveform, full_waveform[offset : offset + 24_000], atol=tolerance)


@pytest.mark.parametrize("right_channel_gains", [(0, 1), (1, 0)])
def test_time_range_uses_downmix_gain_of_full_recording(tmp_path, right_channel_gains):
    left = synthesize_speech(6)
    right = synthesize_speech(6, 1) * np.repeat(np.float32(right_channel_gains), 3 * SAMPLING_RATE)
    path = write_audio(tmp_path / "call.wav", np.pad([left, right], ((0, 0), (2 * SAMPLING_RATE, 0))))
    expected = read_audio(path)[6 * SAMPLING_RATE : 7 * SAMPLING_RATE]
    np.testing.assert_allclose(np.abs(read_audio(path, start=6, end=7)), np.abs(expected), atol=1e-6)


@pytest.mark.parametrize("filename", ["a.wav", "a.flac", "a.mp3", "a.m4a", "a.mka"])
def test_read_rejects_truncated_file(tmp_path, filename):
    codec = "flac" if filename == "a.mka" else None
    content = write_audio(tmp_path / filename, synthesize_speech(8), codec=codec).read_bytes()
    with pytest.raises(AudioError, match=r"^(truncated|not audio)"):
        read_audio(content[: len(content) // 2])


def test_read_accepts_wav_with_placeholder_sizes(tmp_path):
    content = bytearray(write_audio(tmp_path / "a.wav", synthesize_speech(3)).read_bytes())
    for size_offset in (4, content.index(b"data") + 4):
        content[size_offset : size_offset + 4] = b"\xff\xff\xff\xff"
    assert len(read_audio(content)) == 3 * SAMPLING_RATE


@pytest.mark.parametrize(
    "playlist_template",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{}'\n",
        "\n\nffconcat version 1.0\nfile '{}'\n",
        "{}\n",
    ],
)
@pytest.mark.parametrize("filename", ["list.m3u8", "list.wav"])
def test_read_rejects_playlist(tmp_path, monkeypatch, playlist_template, filename):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "other.mp3", synthesize_speech())
    (tmp_path / filename).write_text(playlist_template.format("other.mp3"))
    with pytest.raises(AudioError, match=r"^(playlist|not audio)"):
        read_audio(tmp_path / filename)


def test_read_reports_cause_of_invalid_input(tmp_path):
    speech = synthesize_speech()
    source_by_message = {
        "missing": tmp_path / "none.wav",
        "not a regular file": tmp_path,
        "empty": b"",
        "not audio": b"a letter, not a recording" * 99,
        "no samples": (np.zeros(0, np.float32), SAMPLING_RATE),
        "not finite": (np.full(SAMPLING_RATE, np.nan), SAMPLING_RATE),
        "sample rate": (speech, 16),
        "far beyond full scale": (1e30 * speech, SAMPLING_RATE),
        "rate is nan": (speech, float("nan")),
        "int64 samples is unknown": (np.arange(SAMPLING_RATE) * 999, SAMPLING_RATE),
        "not complex": (speech + 0j, SAMPLING_RATE),
        "differ in length": ([[0.1, 0.2], [0.1]], SAMPLING_RATE),
        "two axes": (np.zeros((2, 2, SAMPLING_RATE)), SAMPLING_RATE),
        "missing: no": "~draft.wav",
        "big-endian": b"RIFX" + bytes(99),
        "64-bit": write_audio(tmp_path / "a.wav", speech, codec="pcm_s64le"),
    }
    for message, source in source_by_message.items():
        with pytest.raises(AudioError, match=message):
            read_audio(source)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("filename", ["a.wav", "float.wav", "a.flac", "a.mp3", "a.m4a", "a.opus", "a.mkv", "a.caf"])
def test_corrupted_file_yields_valid_windows_or_audio_error(tmp_path, filename):
    codec = {"float.wav": "pcm_f32le", "a.mkv": "flac", "a.caf": "pcm_s16le"}.get(filename)
    content = write_audio(tmp_path / filename, synthesize_speech(), codec=codec, video=filename == "a.mkv").read_bytes()
    rng = np.random.default_rng(0)
    for _ in range(60):
        corrupted = np.frombuffer(content, np.uint8).copy()
        max_offset = rng.choice([64, len(content)])  # the header only, or the entire file
        offsets = rng.integers(0, max_offset, 4)
        corrupted[offsets] = rng.integers(0, 256, 4)
        length = rng.choice([len(content), rng.integers(len(content))], p=[0.8, 0.2])
        audio = Audio(corrupted[:length].tobytes(), start=rng.choice([0, 0.6]))
        try:
            for window in Windowing(1.0)(audio):
                assert np.abs(window.waveform).max() <= 1
        except AudioError as error:
            assert re.match("(empty|not audio|no audio|truncated|damaged|unsupported): ", str(error))


def test_read_reports_io_error_as_unreadable(tmp_path):
    class FailingReader(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 99:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    content = write_audio(tmp_path / "a.wav", synthesize_speech(3)).read_bytes()
    with pytest.raises(AudioError, match=r"^unreadable: Input/output"):
        read_audio(Audio(lambda: FailingReader(content)))


def test_iter_chunks_uses_constant_memory(tmp_path):
    def measure_peak_memory(seconds):
        path = write_audio(tmp_path / f"{seconds}.wav", np.tile(synthesize_speech(), (2, seconds)))
        tracemalloc.start()
        assert sum(map(len, Audio(path).iter_chunks(8000))) == 8000 * seconds
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(120) < 1.5 * measure_peak_memory(6)
