"""The same recording gives the same samples and verdict in every file format and array type."""

import json
import shutil
import struct

import numpy as np
import pytest
import soundfile
import soxr
import torch
from scipy.signal import resample_poly
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

import allm
from allm.audio import Audio

LARGE_COVER_BYTES = 2**21


def round_to_16_bits(waveform):
    return (np.round(waveform * 2**15) / 2**15).astype(np.float32)


def prepend_cover_art(path, image_size):
    """Prepend an ID3 tag with an image of `image_size` bytes, as tagging tools do to any format."""
    image = b"\0image/jpeg\0\3\0\xff\xd8\xff\xe0" + np.random.default_rng(0).bytes(image_size)
    frame = b"APIC" + struct.pack(">IH", len(image), 0) + image
    synchsafe_size = bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0))
    path.write_bytes(b"ID3\3\0\0" + synchsafe_size + frame + path.read_bytes())
    return path


def write_lossless_files(directory, waveform):
    wav_path = write_audio(directory / "plain.wav", waveform)
    soundfile.write(directory / "rf64.wav", waveform, SAMPLING_RATE, "FLOAT", format="RF64")
    paths = [
        wav_path,
        directory / "rf64.wav",
        write_audio(directory / "stereo.flac", [waveform, waveform]),
        write_audio(directory / "inverted.wav", [waveform, -waveform]),
        write_audio(directory / "right.wav", [0 * waveform, waveform]),
        write_audio(directory / "center.flac", np.outer([0, 0, 1, 0, 0, 0], waveform)),
        prepend_cover_art(write_audio(directory / "small cover.flac", waveform), 999),
        prepend_cover_art(write_audio(directory / "large cover.flac", waveform), LARGE_COVER_BYTES),
        prepend_cover_art(write_audio(directory / "large cover.wav", waveform), LARGE_COVER_BYTES),
    ]
    for codec in ("pcm_s24le", "pcm_s32le", "pcm_f32le"):
        paths.append(write_audio(directory / f"{codec}.wav", waveform, codec=codec))
    for filename in ("video.mkv", "video.mov"):
        paths.append(write_audio(directory / filename, waveform, codec="pcm_s16le", video=True))
    for filename in ("UPPERCASE.WAV", "wrong.mp3", "Zoë à 12:30.wav", "a%03d.png"):
        paths.append(shutil.copy(wav_path, directory / filename))
    return paths


def build_array_inputs(waveform):
    int16_samples = (waveform * 2**15).astype(np.int16)
    arrays = [
        waveform,
        waveform.astype(">f8"),
        waveform.tolist(),
        waveform[None],
        waveform[:, None],
        np.c_[waveform, waveform],
        [waveform, waveform],
        int16_samples,
        int16_samples.astype(">i2"),
        int16_samples.astype(np.int32) << 16,
        int16_samples.view(np.uint16) ^ 2**15,
        int16_samples.tolist(),
        int16_samples.astype(np.int32),
        int16_samples.astype(np.float32),
        torch.tensor(waveform, requires_grad=True)[None, None],
        torch.tensor(int16_samples),
    ]
    return [(array, SAMPLING_RATE) for array in arrays]


def write_near_lossless_files(directory, waveform):
    dither = np.random.default_rng(0).triangular(-1, 0, 1, len(waveform)) / 2**15
    return [
        write_audio(directory / "dithered.wav", waveform + dither),
        write_audio(directory / "soxr.flac", soxr.resample(waveform, SAMPLING_RATE, 44_100), 44_100),
        write_audio(directory / "scipy.wav", resample_poly(waveform, 3, 1), 48_000, "pcm_s24le"),
    ]


def test_lossless_files_and_arrays_decode_to_identical_samples(tmp_path):
    waveform = round_to_16_bits(synthesize_speech(2.5))
    paths = write_lossless_files(tmp_path, waveform)
    file_contents = [path.read_bytes() for path in paths]
    for source in [*paths, *file_contents, *build_array_inputs(waveform)]:
        np.testing.assert_array_equal(Audio.of(source).read(SAMPLING_RATE), waveform, repr(source)[:99])


@pytest.mark.parametrize(("filename", "codec"), [("a.mp3", None), ("a.aac", "aac")])
def test_read_detects_lossy_format_with_large_cover_and_wrong_suffix(tmp_path, filename, codec):
    path = write_audio(tmp_path / filename, synthesize_speech(), codec=codec)
    expected = Audio(path).read(SAMPLING_RATE)
    renamed_path = prepend_cover_art(path, LARGE_COVER_BYTES).rename(tmp_path / "a.ogg")
    np.testing.assert_array_equal(Audio(renamed_path).read(SAMPLING_RATE), expected)


def test_read_does_not_scale_24_bit_noise_floor_as_16_bit():
    noise_floor = np.random.default_rng(0).integers(-20, 20, SAMPLING_RATE, np.int32) << 8
    assert np.abs(Audio((noise_floor, SAMPLING_RATE)).read(SAMPLING_RATE)).max() < 1e-5


@pytest.mark.parametrize("label", ["real", "fake"])
def test_detect_returns_same_verdict_for_all_formats(run_cli, model_directory, tmp_path, label):
    waveform = round_to_16_bits(synthesize_speech(1, 7, fake=label == "fake"))
    lossless_paths = write_lossless_files(tmp_path, waveform)
    near_lossless_paths = write_near_lossless_files(tmp_path, waveform)
    lossy_paths = [
        write_audio(tmp_path / "8.wav", waveform, codec="pcm_u8"),
        write_audio(tmp_path / "a.mp4", waveform, codec="aac", video=True),
    ]
    paths = [*lossless_paths, *near_lossless_paths, *lossy_paths]

    exit_code, stdout, _ = run_cli("detect", model_directory, *paths, "--json")
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert exit_code == 0
    assert [row["verdict"] for row in rows] == [label] * len(paths)

    scores = {path: row["score"] for path, row in zip(paths, rows, strict=True)}
    reference_score = scores[lossless_paths[0]]
    for path in lossless_paths:
        assert scores[path] == pytest.approx(reference_score, abs=1e-3)
    detector = allm.load(model_directory)
    for result in detector.detect([lossless_paths[0].read_bytes(), *build_array_inputs(waveform)]):
        assert result.score == pytest.approx(reference_score, abs=1e-3)

    opposite_waveform = synthesize_speech(1, 7, fake=label == "real")
    class_margin = abs(detector.detect((opposite_waveform, SAMPLING_RATE)).score - reference_score)
    for path in near_lossless_paths:
        assert abs(scores[path] - reference_score) < class_margin / 4
