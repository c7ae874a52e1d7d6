"""Every sample of a WAV file is read, whatever its header declares, and its metadata is not."""

import struct

import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import Audio
from allm.errors import AudioError

SAMPLES = (synthesize_speech(6) * 2**15).astype("<i2")
DATA = SAMPLES.tobytes()
BYTES_PER_SECOND = 2 * SAMPLING_RATE
FORMAT_CHUNK = b"fmt " + struct.pack("<IHHIIHH", 16, 1, 1, SAMPLING_RATE, BYTES_PER_SECOND, 2, 16)
METADATA = np.random.default_rng(0).bytes(20_001)
METADATA_CHUNK = b"bext" + struct.pack("<I", len(METADATA)) + METADATA


def build_wav(data, declared_size=None, trailer=b""):
    data_size = len(data) if declared_size is None else declared_size
    riff_size = min(36 + data_size + len(trailer), 2**32 - 1)
    header = b"RIFF" + struct.pack("<I", riff_size) + b"WAVE" + FORMAT_CHUNK + b"data" + struct.pack("<I", data_size)
    return header + data + trailer


def assert_reads_all_samples(content):
    expected = SAMPLES / 2**15
    np.testing.assert_array_equal(Audio(content).read(SAMPLING_RATE), expected)
    actual_slice = Audio(content, start=5.5, end=5.75).read(SAMPLING_RATE)
    np.testing.assert_array_equal(actual_slice, expected[88_000:92_000])


@pytest.mark.parametrize("declared_size", [0, 2, BYTES_PER_SECOND, len(DATA) - 4096])
def test_read_continues_after_stale_size(declared_size):
    assert_reads_all_samples(build_wav(DATA, declared_size))


@pytest.mark.parametrize("declared_size", [2**32 - 1, 2**31, 0x7FFF0000, 0x7F000000, 0x3FFFFFFF, 10**9, 2 * 10**9])
def test_read_accepts_placeholder_size(declared_size):
    assert_reads_all_samples(build_wav(DATA, declared_size))


@pytest.mark.parametrize("declared_size", [None, 0, 2**32 - 1])
@pytest.mark.parametrize("chunk_size", [8000, 3 * BYTES_PER_SECOND])
def test_read_skips_header_before_each_chunk(declared_size, chunk_size):
    chunks = [DATA[offset : offset + chunk_size] for offset in range(0, len(DATA), chunk_size)]
    assert_reads_all_samples(b"".join(build_wav(chunk, declared_size) for chunk in [b"", *chunks]))


@pytest.mark.parametrize(
    "trailer",
    [
        METADATA_CHUNK + b"\0" + METADATA_CHUNK,
        METADATA_CHUNK + METADATA_CHUNK,
        METADATA_CHUNK + b"\0ID3\3\0\0\0\1\0\0" + bytes(2**14),
        b"TAG" + bytes(125),
    ],
    ids=["padded chunks", "unpadded chunks", "ID3v2", "ID3v1"],
)
def test_read_does_not_decode_trailing_metadata(trailer):
    assert_reads_all_samples(build_wav(DATA, trailer=trailer))


@pytest.mark.parametrize("declared_size", [2 * len(DATA), 3600 * BYTES_PER_SECOND, 3 * 3600 * 192_000])
@pytest.mark.parametrize("prefix", [b"", build_wav(DATA)], ids=["single", "joined"])
def test_read_rejects_truncated_wav(prefix, declared_size):
    with pytest.raises(AudioError, match=f"^truncated: the header declares {declared_size:,} bytes"):
        Audio(prefix + build_wav(DATA, declared_size)).read(SAMPLING_RATE)
