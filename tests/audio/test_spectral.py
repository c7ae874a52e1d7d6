import librosa
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.interpolate import CubicSpline
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import spectral

STFT_KWARGS = {"n_fft": 512, "hop_length": 160, "win_length": 400, "window": "hamming"}


@pytest.fixture(params=range(3))
def waveform(request):
    """Speech of irregular length and varying level, followed by digital silence."""
    seed = request.param
    seconds = np.random.default_rng(seed).uniform(0.5, 2)
    speech = synthesize_speech(seconds, seed, fake=seed == 1) * np.float32(10**-seed)
    return np.pad(speech, (0, 2000))


def compute_feature(waveform, name):
    return spectral.compute_features(torch.from_numpy(waveform)[None], [name])[0].numpy()


def compute_cqt_power(waveform):
    return spectral.SpectralAnalysis(torch.from_numpy(waveform)[None]).compute_cqt_power()[0].numpy()


def compute_reference_power(waveform):
    return np.abs(librosa.stft(waveform.astype(float), **STFT_KWARGS)) ** 2


def assert_close(actual, expected, tolerance):
    """Assert that the maximum error is at most `tolerance` times the range of `expected`."""
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.ptp(expected)


def test_mfcc_matches_librosa(waveform):
    expected = librosa.feature.mfcc(y=waveform, sr=SAMPLING_RATE, n_mfcc=40, n_mels=40, **STFT_KWARGS)
    assert_close(compute_feature(waveform, "mfcc"), expected, 1e-4)


def test_chroma_matches_librosa(waveform):
    expected = librosa.feature.chroma_stft(y=waveform, sr=SAMPLING_RATE, tuning=0.0, **STFT_KWARGS)
    assert_close(compute_feature(waveform, "chroma"), expected, 1e-4)


def test_spectrogram_matches_librosa(waveform):
    expected = librosa.power_to_db(compute_reference_power(waveform), top_db=None)
    assert_close(compute_feature(waveform, "spectrogram"), expected, 5e-3)


def test_lfcc_matches_reference_formula(waveform):
    bins_hz = np.linspace(0, 8000, 257)
    edges_hz = np.linspace(0, 8000, spectral.NUM_LINEAR_FILTERS + 2)
    filterbank = np.array([np.interp(bins_hz, corners, [0, 1, 0]) for corners in sliding_window_view(edges_hz, 3)])
    log_energies = np.log10(filterbank @ compute_reference_power(waveform) + 2.2e-16)
    assert_close(compute_feature(waveform, "lfcc"), fft.dct(log_energies, axis=0, norm="ortho"), 1e-4)


@pytest.mark.parametrize("band_index", [300, 600, 860])
def test_cqt_power_peaks_at_band_and_time_of_tone_burst(band_index):
    time = np.arange(4 * SAMPLING_RATE) / SAMPLING_RATE
    frequency_hz = 15.625 * 2 ** (band_index / 96)
    envelope = 0.5 * np.exp(-(((time - 2.2) / 0.8) ** 2))
    power = compute_cqt_power((envelope * np.sin(2 * np.pi * frequency_hz * time)).astype(np.float32))
    assert np.unravel_index(power.argmax(), power.shape) == (band_index, 220)
    assert power.max() == pytest.approx(0.25, rel=0.1)


def test_cqcc_matches_reference_cepstrum_and_deltas():
    waveform = synthesize_speech(0.6)
    log_power = np.log(compute_cqt_power(waveform).astype(float) + 2.2e-16)
    centers_hz = 15.625 * 2 ** (np.arange(864) / 96)
    uniform_grid_hz = np.arange(15.625, centers_hz[-1], 15.625 / 16)
    resampled = CubicSpline(centers_hz, log_power)(uniform_grid_hz)
    coefficients = fft.dct(resampled, axis=0, norm="ortho")[:20]
    deltas = librosa.feature.delta(coefficients, width=7, mode="nearest")
    delta_deltas = librosa.feature.delta(deltas, width=7, mode="nearest")
    actual_parts = np.split(compute_feature(waveform, "cqcc"), 3)
    for actual, expected in zip(actual_parts, (coefficients, deltas, delta_deltas), strict=True):
        assert_close(actual, expected, 1e-3)


def test_compute_features_is_batch_invariant():
    speech_waveforms = [synthesize_speech(1, seed) * 10.0**-seed for seed in range(5)]
    waveforms = np.stack([*speech_waveforms, np.zeros(SAMPLING_RATE)]).astype(np.float32)
    batch_features = spectral.compute_features(torch.from_numpy(waveforms), list(spectral.FEATURES)).numpy()
    assert np.isfinite(batch_features).all()
    assert batch_features.shape == (6, sum(feature.size for feature in spectral.FEATURES.values()), 101)
    for waveform, actual in zip(waveforms, batch_features, strict=True):
        expected = np.concatenate([compute_feature(waveform, name) for name in spectral.FEATURES])
        assert_close(actual, expected, 1e-5)
