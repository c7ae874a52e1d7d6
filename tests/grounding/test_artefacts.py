import numpy as np
import pytest
import soxr
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import effects
from allm.grounding import artefacts, tones

NUISANCE_TRANSFORMS = {
    "hum": lambda waveform, rng: effects.add_hum(waveform, 60, 20, 20, rng),
    "resampling": lambda waveform, rng: soxr.resample(
        soxr.resample(waveform, SAMPLING_RATE, 44_100), 44_100, SAMPLING_RATE
    ),
    "quantization": lambda waveform, rng: effects.quantize_samples(waveform, 16, rng),
}


def extract_features_by_key(waveform):
    keys = [feature.key for feature in artefacts.FEATURES]
    return dict(zip(keys, artefacts.measure(waveform.astype(np.float32)), strict=True))


def synthesize_speech_with_comb(spacing_hz, seconds=4):
    time = np.arange(seconds * SAMPLING_RATE) / SAMPLING_RATE
    frequencies_hz = np.arange(0, 7900, spacing_hz)
    comb = sum(np.sin(2 * np.pi * frequency * time + frequency) for frequency in frequencies_hz)
    return synthesize_speech(seconds) + 3e-4 * comb


def test_feature_specs_have_unique_keys_unique_names_and_units():
    assert len({feature.key for feature in artefacts.FEATURES}) == artefacts.NUM_FEATURES
    assert len({feature.name for feature in artefacts.FEATURES}) == artefacts.NUM_FEATURES
    assert all(feature.unit for feature in artefacts.FEATURES)


def test_features_are_gain_invariant():
    waveform = synthesize_speech(2)
    np.testing.assert_allclose(artefacts.measure(waveform / 16), artefacts.measure(waveform), atol=1e-2)


@pytest.mark.parametrize("transform", NUISANCE_TRANSFORMS.values(), ids=NUISANCE_TRANSFORMS)
def test_features_are_robust_to_nuisance_transforms(transform):
    rng = np.random.default_rng(0)
    waveforms = [np.pad(synthesize_speech(2, seed, seed % 2), (0, SAMPLING_RATE // 2)) for seed in range(8)]
    original_features = np.array([artefacts.measure(waveform) for waveform in waveforms])
    transformed_features = np.array([artefacts.measure(transform(waveform, rng)) for waveform in waveforms])
    rms_change = np.sqrt(np.mean((transformed_features - original_features) ** 2, axis=0))
    assert np.percentile(rms_change / original_features.std(axis=0), 95) < 1


@pytest.mark.parametrize("seconds", [2, 4, 10])
def test_comb_features_detect_weak_comb_at_known_frame_rate(seconds):
    clean_features = extract_features_by_key(synthesize_speech(seconds))
    comb_features = extract_features_by_key(synthesize_speech_with_comb(22050 / 256, seconds))
    assert clean_features["comb_1-8khz"] < 4
    assert comb_features["comb_1-8khz"] > 10
    assert comb_features["comb_every_86.13hz"] == comb_features["comb_1-8khz"]
    assert comb_features["comb_every_75hz"] < 4


@pytest.mark.parametrize("spacing_hz", np.random.default_rng(0).uniform(46, 179, 5))
def test_find_comb_estimates_arbitrary_spacing(spacing_hz):
    waveform = synthesize_speech_with_comb(spacing_hz)
    comb = tones.find_comb(waveform)
    assert comb.found
    assert comb.spacing_hz == pytest.approx(spacing_hz, abs=0.02)
    assert comb.strength == pytest.approx(extract_features_by_key(waveform)["comb"], abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_find_comb_has_no_false_positives_on_speech_hum_and_opus(seed):
    waveform = synthesize_speech(4, seed)
    assert not tones.find_comb(waveform).found
    assert not tones.find_comb(effects.add_hum(waveform, 50, 10, 19, np.random.default_rng(seed))).found
    assert not tones.find_comb(effects.apply_codec(waveform, "opus", 24)).found


def test_modulation_feature_detects_amplitude_modulated_noise():
    noise = np.random.default_rng(0).standard_normal(4 * SAMPLING_RATE)
    time = np.arange(len(noise)) / SAMPLING_RATE
    envelope = np.where(time * 75 % 1 < 0.1, 1.3, 1)
    assert extract_features_by_key(noise)["flicker_slow_0-8khz"] < 5
    assert extract_features_by_key(noise * envelope)["flicker_slow_0-8khz"] > 5


def test_texture_features_separate_pulse_train_from_noise():
    noise = np.random.default_rng(0).standard_normal(2 * SAMPLING_RATE)
    pulse_train = 0.01 * noise
    pulse_train[::128] += 1
    pulse_features = extract_features_by_key(pulse_train)
    noise_features = extract_features_by_key(noise)
    periodicity_keys = (
        "harmonics_p50_2-3khz",
        "pitch_clarity_p50",
        "gaps_p80_5-6khz",
        "pulses_loud_p20_3-4khz",
        "pulse_sync_quiet_2_6",
        "phase_time_loud_1-2khz",
        "residual_kurtosis_p50",
    )
    for key in periodicity_keys:
        assert pulse_features[key] > 1.3 * abs(noise_features[key]), key
    assert pulse_features["flutter_1024_loud_0-1khz"] < noise_features["flutter_1024_loud_0-1khz"]
