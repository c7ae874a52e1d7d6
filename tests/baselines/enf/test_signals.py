import numpy as np
import pytest
from support.tiny_models import synthesize_speech

from allm.audio import Audio
from allm.baselines.enf import baseband
from allm.baselines.enf.baseband import demodulate_harmonics, read_waveform
from allm.baselines.enf.denoising import apply_rfa_filter, decompose_modes
from allm.baselines.enf.edits import SPLICE_COUNTS, generate_clip
from allm.baselines.enf.extraction import extract_tracks
from allm.baselines.enf.matching import find_best_match
from allm.baselines.enf.phase import extract_phase_features
from allm.baselines.enf.presence import detect_hum
from allm.data.options import DEMO_DIRECTORY
from allm.errors import AudioError


@pytest.mark.parametrize("nominal_hz", [50, 60])
@pytest.mark.parametrize("amplitudes", [(0.001, 0.008, 0.002, 0.005), (0, 0.002, 0, 0.002), (0.5,), (0, 0.0015)])
def test_detect_hum_finds_nominal_frequency_and_harmonics(hum_factory, nominal_hz, amplitudes):
    waveform, _ = hum_factory(30, nominal_hz, amplitudes=amplitudes)
    presence = detect_hum(waveform)
    assert (presence.has_hum, presence.nominal_hz) == (True, nominal_hz)
    assert presence.detected_orders == [order for order, amplitude in enumerate(amplitudes, 1) if amplitude]


@pytest.mark.parametrize("pitch_hz", [98, 99, 100, 101, 103.8, 120])
@pytest.mark.parametrize("style", ["sine", "sustained", "vibrato", "plucked"])
def test_detect_hum_rejects_bass_note(pitch_hz, style):
    time_seconds = np.arange(20_000) / 1000
    vibrato_depth = 0.005 if style == "vibrato" else 0
    phase = 2 * np.pi * np.cumsum(pitch_hz * (1 + vibrato_depth * np.sin(31 * time_seconds))) / 1000
    harmonic_count = 1 if style == "sine" else 4
    note = sum(np.sin(order * phase) / order for order in range(1, harmonic_count + 1))
    if style == "plucked":
        note *= np.exp(-2 * (time_seconds % 0.8))
    noise = 0.01 * np.random.default_rng(0).standard_normal(len(note))
    assert not detect_hum((note + noise).astype(np.float32)).has_hum


def test_detect_hum_rejects_speech_and_finds_hum_under_speech(hum_factory):
    paths = sorted((DEMO_DIRECTORY / "test").glob("real-*"))[:12]
    speech = np.concatenate([read_waveform(Audio(path)) for path in paths])
    assert not detect_hum(speech).has_hum
    hum, _ = hum_factory(len(speech) / 1000)
    assert detect_hum(speech * (0.03 / speech.std()) + hum).has_hum


@pytest.mark.parametrize("seconds", [8, 20])
def test_detect_hum_rejects_sidebands_of_modulated_voice(seconds):
    for seed in range(10):
        voice = synthesize_speech(seconds, seed, sampling_rate=4000)
        assert not detect_hum(read_waveform(Audio((voice, 4000)))).has_hum


def test_read_waveform_rejects_recording_above_max_duration(monkeypatch):
    monkeypatch.setattr(baseband, "MAX_DURATION_HOURS", 0.001)
    with pytest.raises(AudioError, match="too long"):
        read_waveform(Audio((np.zeros(5000), 1000)))


@pytest.mark.parametrize("denoising_stages", [(), ("vmd", "rfa")])
def test_extract_tracks_matches_true_frequency_across_chunks(hum_factory, denoising_stages):
    waveform, true_hz = hum_factory(650, 60)
    tracks = extract_tracks(waveform, 60, [2, 4], denoising_stages=denoising_stages)
    frame_centers = np.rint(1000 * tracks.time_seconds).astype(int)
    expected_hz = np.array([true_hz[center - 8000 : center + 8000].mean() for center in frame_centers])
    assert np.abs(tracks.combined_hz - expected_hz).max() < 0.004
    assert np.abs(tracks.hz_by_order[2] - expected_hz).max() < 0.006


@pytest.mark.parametrize("offset", [-5, 0, 137, 303])
def test_find_best_match_returns_offset_correlation_and_misalignment(offset):
    rng = np.random.default_rng(0)
    grid_hz = 50 + 0.002 * np.cumsum(rng.standard_normal(500))
    reference = grid_hz[20:420]
    track = grid_hz[20 + offset : 120 + offset] + 0.0003 * rng.standard_normal(100)
    match = find_best_match(track, reference)
    aligned_reference = match.align_reference(track, reference)
    is_overlap = ~np.isnan(aligned_reference)
    track_overlap, reference_overlap = track[is_overlap], aligned_reference[is_overlap]
    assert match.offset_frames == offset
    assert match.correlation == pytest.approx(np.corrcoef(track_overlap, reference_overlap)[0, 1])
    assert match.misalignment == pytest.approx(
        sum((track_overlap - reference_overlap) ** 2) / sum(reference_overlap**2)
    )


def test_rfa_filter_matches_direct_sum_over_lags(hum_factory):
    waveform, _ = hum_factory(20, noise_std=0.1, amplitudes=(0.005,))
    is_in_passband = np.abs(np.fft.rfftfreq(len(waveform), 1e-3) - 50) < 1
    waveform = np.fft.irfft(np.fft.rfft(waveform) * is_in_passband)
    lags = np.arange(3751)
    omega = 2 * np.pi * 50 / 1000
    prefix_sums = np.cumsum(waveform, dtype=float)
    baseband_indices = np.arange(175, 525, 7)  # each coincides with a waveform sample at a whole cycle

    def compute_direct_sum(index):
        inner_sums = prefix_sums[index + lags] - prefix_sums[index - lags]
        outer_sums = prefix_sums[index + lags + 5] - prefix_sums[index - lags - 5]  # a quarter of a cycle wider
        return lags @ (np.sin(omega * lags) * inner_sums + np.cos(omega * lags) * outer_sums)

    signals = demodulate_harmonics(waveform[None], 50, [1])
    filtered = apply_rfa_filter(signals, np.zeros(signals.shape))[0, 0, baseband_indices]
    for shift in (0, 5):
        expected = [compute_direct_sum(index + shift) for index in baseband_indices * 1000 // 35]
        remodulated = filtered * np.exp(1j * omega * (shift + 0.5))  # the direct sum is centered half a sample later
        assert np.corrcoef(expected, remodulated.real)[0, 1] > 0.98


def test_decompose_modes_separates_two_tones():
    sample_indices = np.arange(1000)
    low_tone = np.cos(2 * np.pi * 0.1 * sample_indices)
    high_tone = 0.5 * np.cos(2 * np.pi * 0.3 * sample_indices)
    modes, centers = decompose_modes(np.fft.rfft(low_tone + high_tone), np.fft.rfftfreq(1000), 2)
    assert centers == pytest.approx([0.1, 0.3], abs=1e-3)
    assert np.abs(np.fft.irfft(modes) - [low_tone, high_tone]).max() < 0.01


@pytest.mark.parametrize(("edit_type", "splice_count"), SPLICE_COUNTS.items())
def test_generate_clip_preserves_length_and_reports_splice_times(edit_type, splice_count):
    ramp = np.arange(14_000, dtype=np.float32)
    # An insertion may happen to be contiguous with one of its neighbors.
    min_discontinuity_count = splice_count - 1 if edit_type == "insertion" else splice_count
    for seed in range(200):
        clip = generate_clip(ramp, edit_type, np.random.default_rng(seed), crossfade_samples=0)
        discontinuities = np.flatnonzero(np.diff(clip.waveform) != 1) + 1
        assert len(clip.waveform) == len(set(clip.waveform)) == 10_000
        assert len(clip.splice_seconds) == splice_count
        assert set(discontinuities / 1000) <= set(clip.splice_seconds)
        assert len(discontinuities) >= min_discontinuity_count
        assert np.diff([0, *clip.splice_seconds, 10]).min() >= 1 - 1e-9
        crossfaded_clip = generate_clip(ramp, edit_type, np.random.default_rng(seed), crossfade_samples=40)
        assert len(crossfaded_clip.waveform) == 10_000


def test_phase_features_are_finite_and_invariant_to_gain_and_batch(hum_factory):
    waveform, _ = hum_factory(10)
    partly_silent = np.pad(waveform[:3000], (0, 7000))
    waveforms = np.stack([waveform, 1e-4 * waveform, 0 * waveform, partly_silent, hum_factory(10, 60, 1)[0]])
    features = extract_phase_features(waveforms, np.array([50, 50, 50, 50, 60]))
    assert np.isfinite(features).all()
    assert features[:2] == pytest.approx(np.repeat(extract_phase_features(waveform[None], 50), 2, 0), abs=0.02)
