"""AIFF, CAF, Wave64, RF64 and Sun AU files are read to their last sample, whatever size the header declares."""

import io
import struct

import numpy as np
import pytest
import soundfile
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import Audio
from allm.errors import AudioError

SAMPLES = (synthesize_speech(6)[:-1] * 2**15).astype("<i2")  # an odd count, so Wave64 chunks need padding
METADATA = np.random.default_rng(0).bytes(20_000)
WAVE64_SUMMARY_GUID = bytes.fromhex("bc945f925a52d21186dc00c04f8edb8a")
METADATA_CHUNKS = {
    "AIFF": b"APPL" + struct.pack(">I", len(METADATA)) + METADATA,
    "CAF": b"uuid" + struct.pack(">Q", len(METADATA)) + METADATA,
    "W64": WAVE64_SUMMARY_GUID + struct.pack("<Q", 24 + len(METADATA)) + METADATA,
    "RF64": b"bext" + struct.pack("<I", len(METADATA)) + METADATA,
}
# Each size field as (preceding identifier, offset from it, struct format, bytes per unit). The first is the data size.
SIZE_FIELDS = {
    "AIFF": [(b"SSND", 4, ">I", 1), (b"FORM", 4, ">I", 1), (b"COMM", 10, ">I", 2)],
    "CAF": [(b"data", 4, ">Q", 1)],
    "W64": [(b"data", 16, "<Q", 1), (b"riff", 16, "<Q", 1)],
    "RF64": [(b"ds64", 16, "<Q", 1), (b"ds64", 8, "<Q", 1), (b"ds64", 24, "<Q", 2)],
    "AU": [(b".snd", 8, ">I", 1)],
}


def encode_samples(format_name, num_declared_samples=None):
    """Return all of `SAMPLES` after the header of a file that has `num_declared_samples`."""
    file = io.BytesIO()
    soundfile.write(file, SAMPLES, SAMPLING_RATE, "PCM_16", format=format_name)
    content = bytearray(file.getvalue())
    num_omitted_bytes = SAMPLES[num_declared_samples:].nbytes if num_declared_samples is not None else 0
    for identifier, offset, field_format, unit_bytes in SIZE_FIELDS[format_name]:
        field_offset = content.index(identifier) + offset
        (size,) = struct.unpack_from(field_format, content, field_offset)
        struct.pack_into(field_format, content, field_offset, size - num_omitted_bytes // unit_bytes)
    return bytes(content)


def assert_reads_all_samples(content, num_parts=1):
    expected = np.tile(SAMPLES / 2**15, num_parts)
    np.testing.assert_array_equal(Audio(content).read(SAMPLING_RATE), expected)
    np.testing.assert_array_equal(Audio(content, start=5.5, end=5.75).read(SAMPLING_RATE), expected[88_000:92_000])


@pytest.mark.parametrize("num_declared_samples", [None, 0, 1, SAMPLING_RATE, len(SAMPLES) - 2048])
@pytest.mark.parametrize("format_name", SIZE_FIELDS)
def test_read_returns_all_samples(format_name, num_declared_samples):
    assert_reads_all_samples(encode_samples(format_name, num_declared_samples))


@pytest.mark.parametrize("format_name", ["AIFF", "CAF", "W64"])
def test_read_accepts_zero_in_every_size_field(format_name):
    content = bytearray(encode_samples(format_name))
    for identifier, offset, field_format, _ in SIZE_FIELDS[format_name]:
        struct.pack_into(field_format, content, content.index(identifier) + offset, 0)
    assert_reads_all_samples(bytes(content))


@pytest.mark.parametrize("format_name", METADATA_CHUNKS)
def test_read_continues_after_stale_size_in_each_part(format_name):
    assert_reads_all_samples(2 * encode_samples(format_name, SAMPLING_RATE), num_parts=2)


@pytest.mark.parametrize("format_name", METADATA_CHUNKS)
def test_read_does_not_decode_trailing_metadata(format_name):
    content = encode_samples(format_name)
    padding = bytes(-len(content) % 8 if format_name == "W64" else 0)
    assert_reads_all_samples(content + padding + 2 * METADATA_CHUNKS[format_name])


@pytest.mark.parametrize("format_name", ["AIFF", "RF64"])
def test_read_rejects_truncated_file(format_name):
    content = encode_samples(format_name)
    with pytest.raises(AudioError, match=r"^truncated"):
        Audio(content[: len(content) // 2]).read(SAMPLING_RATE)
