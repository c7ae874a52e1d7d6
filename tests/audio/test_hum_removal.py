import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import effects
from allm.audio.hum_removal import remove_hum


def compute_level_db(waveform):
    return 10 * np.log10(np.mean(waveform**2))


@pytest.mark.parametrize("seed", range(8))
def test_remove_hum_attenuates_50_and_60_hz_hum(seed):
    rng = np.random.default_rng(seed)
    waveform = synthesize_speech(rng.uniform(2, 8), seed)
    frequency_hz = (50, 60)[seed % 2] + rng.uniform(-0.1, 0.1)
    snr_db = rng.uniform(5, 20)
    num_harmonics = int(rng.integers(1, 30))
    noisy = effects.add_hum(waveform, frequency_hz, snr_db, num_harmonics, rng)
    denoised = remove_hum(noisy)
    assert denoised.dtype == np.float32
    assert compute_level_db(denoised - waveform) < compute_level_db(noisy - waveform) - 12


@pytest.mark.parametrize("seed", range(4))
def test_remove_hum_returns_input_without_hum(seed):
    waveforms = [
        synthesize_speech(4, seed),
        np.random.default_rng(seed).standard_normal(SAMPLING_RATE, np.float32),
        np.zeros(SAMPLING_RATE, np.float32),
        synthesize_speech(0.2),
    ]
    for waveform in waveforms:
        assert remove_hum(waveform) is waveform


def test_remove_hum_preserves_vocoder_tones():
    time = np.arange(4 * SAMPLING_RATE) / SAMPLING_RATE
    comb = sum(np.sin(2 * np.pi * 86.13 * order * time + order) for order in range(1, 90))
    waveform = (synthesize_speech(4) + 1e-3 * comb).astype(np.float32)
    assert remove_hum(waveform) is waveform
