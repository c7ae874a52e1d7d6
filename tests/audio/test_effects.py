import numpy as np
import pytest
from scipy import signal
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import effects
from allm.audio.rawboost import apply_rawboost
from allm.audio.waveform import estimate_bandwidth_hz


@pytest.fixture
def waveform():
    return synthesize_speech()


def compute_snr_db(distorted, reference):
    return 10 * np.log10(np.mean(reference**2) / np.mean((distorted - reference) ** 2))


@pytest.mark.parametrize("codec_name", effects.CODECS)
def test_apply_codec_preserves_time_alignment(waveform, codec_name):
    bitrate_kbps = 32 if codec_name in ("mp3", "opus", "aac") else None
    decoded = effects.apply_codec(waveform, codec_name, bitrate_kbps)
    lag = np.argmax(signal.correlate(decoded, waveform)) - (len(waveform) - 1)
    assert abs(lag) <= 1
    assert 8 < compute_snr_db(decoded, waveform) < 45


def test_apply_codec_snr_increases_with_bitrate(waveform):
    low_bitrate_snr = compute_snr_db(effects.apply_codec(waveform, "mp3", 16), waveform)
    high_bitrate_snr = compute_snr_db(effects.apply_codec(waveform, "mp3", 96), waveform)
    assert low_bitrate_snr < high_bitrate_snr - 5


def test_add_noise_matches_requested_snr(waveform):
    noisy = effects.add_noise(waveform, 20, np.random.default_rng(0))
    assert compute_snr_db(noisy, waveform) == pytest.approx(20, abs=0.01)


def test_change_gain_scales_amplitude(waveform):
    assert effects.change_gain(waveform, -12).std() == pytest.approx(waveform.std() / 3.981, rel=1e-3)


def test_apply_telephone_channel_limits_bandwidth(waveform):
    assert estimate_bandwidth_hz(effects.apply_telephone_channel(waveform)) < 4100


def test_trim_silence_removes_zero_padding(waveform):
    np.testing.assert_array_equal(effects.trim_silence(np.pad(waveform, (3200, 6400))), waveform)


def test_add_hum_matches_requested_snr_and_harmonics(waveform):
    noisy = effects.add_hum(waveform, 60, snr_db=20, num_harmonics=3, rng=np.random.default_rng(0))
    assert compute_snr_db(noisy, waveform) == pytest.approx(20, abs=0.01)
    hum_spectrum = np.abs(np.fft.rfft(noisy - waveform))
    assert np.argsort(-hum_spectrum)[:3].tolist() == [60, 120, 180]


def test_apply_noise_gate_mutes_lowest_power_frames(waveform):
    is_muted = effects.apply_noise_gate(waveform, 0.2) == 0
    assert is_muted.mean() == pytest.approx(0.2, abs=0.02)
    assert waveform[is_muted].std() < waveform.std() / 2


def test_change_speed_scales_frequency():
    time = np.arange(SAMPLING_RATE) / SAMPLING_RATE
    tone = np.sin(2 * np.pi * 1000 * time).astype(np.float32)
    assert np.abs(np.fft.rfft(effects.change_speed(tone, 0.95))).argmax() == 950


def test_quantize_samples_produces_256_levels_at_8_bits():
    ramp = np.linspace(-1, 127 / 128, SAMPLING_RATE)
    assert len(np.unique(effects.quantize_samples(ramp, 8))) == 256


def test_quantize_samples_with_dither_preserves_mean_below_step_size():
    constant = np.full(SAMPLING_RATE, 0.3 / 128, np.float32)
    assert not effects.quantize_samples(constant, 8).any()
    dithered = effects.quantize_samples(constant, 8, np.random.default_rng(0))
    assert dithered.mean() == pytest.approx(constant[0], rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_apply_rawboost_matches_published_noise_parameters(waveform, seed):
    rng = np.random.default_rng(seed)
    assert abs(apply_rawboost(waveform, 1, rng).mean()) < 1e-6
    assert np.mean(apply_rawboost(waveform, 2, rng) != waveform) <= 0.1
    assert 10 <= compute_snr_db(apply_rawboost(waveform, 3, rng), waveform) <= 40
    for mode in range(4, 9):
        assert np.isfinite(apply_rawboost(waveform, mode, rng)).all()
