import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE

from allm.audio import Audio, effects
from allm.audio.fingerprint import (
    EMPTY_FINGERPRINT,
    FINGERPRINT_BYTES,
    compute_fingerprint,
    find_matches,
    read_head,
    stack_fingerprints,
)
from allm.data.options import DEMO_DIRECTORY

TRANSFORMS = {
    "mp3": lambda waveform: effects.apply_codec(waveform, "mp3", 48),
    "opus": lambda waveform: effects.apply_codec(waveform, "opus", 24),
    "telephone": effects.apply_telephone_channel,
    "delay-and-gain": lambda waveform: -0.1 * np.r_[np.zeros(12_345, np.float32), waveform],
}


@pytest.fixture(scope="module")
def demo_waveforms():
    paths = sorted((DEMO_DIRECTORY / "test").iterdir())[::5][:12]
    return [read_head(Audio(path).iter_chunks(SAMPLING_RATE)) for path in paths]


def compute_fingerprints(waveforms):
    return stack_fingerprints(map(compute_fingerprint, waveforms))


def synthesize_tone(frequency_hz):
    return np.sin(2 * np.pi * frequency_hz * np.arange(5 * SAMPLING_RATE) / SAMPLING_RATE)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_find_matches_returns_only_transformed_duplicates(demo_waveforms, transform):
    queries = compute_fingerprints(map(transform, demo_waveforms))
    references = compute_fingerprints(demo_waveforms[:8])
    assert find_matches(queries, references).tolist() == [*range(8), -1, -1, -1, -1]


def test_find_matches_ignores_silence_and_noisy_hum():
    rng = np.random.default_rng(0)
    silences = [np.zeros(SAMPLING_RATE), np.zeros(9)]
    hum = synthesize_tone(50)
    queries = compute_fingerprints([*silences, hum + 1e-3 * rng.standard_normal(len(hum))])
    references = compute_fingerprints([*silences, hum + 1e-3 * rng.standard_normal(len(hum))])
    assert compute_fingerprint(silences[0]) == EMPTY_FINGERPRINT
    assert (find_matches(queries, references) == -1).all()


def test_find_matches_tolerates_bit_errors_in_large_index():
    rng = np.random.default_rng(0)
    references = rng.integers(0, 256, (20_000, FINGERPRINT_BYTES), np.uint8)
    bit_errors = np.packbits(rng.random((200, 8 * FINGERPRINT_BYTES)) < 0.1, axis=1)
    queries = references[::100] ^ bit_errors
    assert find_matches(queries, references).tolist() == list(range(0, 20_000, 100))
    assert (find_matches(~queries, references) == -1).all()


@pytest.mark.parametrize("frequency_hz", [50.0, 50.01])
def test_compute_fingerprint_returns_empty_without_in_band_energy(frequency_hz):
    assert compute_fingerprint(synthesize_tone(frequency_hz).astype(np.float32) / 2) == EMPTY_FINGERPRINT
