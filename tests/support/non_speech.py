"""Seeded synthesizers of sounds that contain no speech."""

import numpy as np
from scipy import signal

SAMPLING_RATE = 16_000


def filter_noise(rng, times, band_hz, order=2):
    sections = signal.butter(order, band_hz, "bandpass", fs=SAMPLING_RATE, output="sos")
    return signal.sosfilt(sections, rng.standard_normal(len(times)))


def sum_tones(times, frequencies_hz):
    return sum(np.sin(2 * np.pi * frequency_hz * times) for frequency_hz in frequencies_hz)


def sum_harmonics(f0_hz, harmonic_count):
    phase = 2 * np.pi * np.cumsum(f0_hz) / SAMPLING_RATE
    return sum(np.sin(order * phase) / order for order in range(1, harmonic_count + 1))


def sample_note_hz(rng, lowest_note=40, highest_note=84):
    return 440 * 2 ** ((rng.integers(lowest_note, highest_note) - 69) / 12)


def synthesize_piano(rng, times):
    waveform = np.zeros(len(times))
    for onset in range(0, len(times), round(rng.uniform(0.2, 0.7) * SAMPLING_RATE)):
        note_times = times[: min(len(times) - onset, SAMPLING_RATE * 3 // 2)]
        for _ in range(rng.integers(1, 4)):
            note_hz = sample_note_hz(rng)
            for order in range(1, 8):
                partial = sum_tones(note_times, [order * note_hz * np.sqrt(1 + 4e-4 * order**2)])
                waveform[onset : onset + len(partial)] += partial * np.exp(-(2 + order) * note_times) / order
    return waveform


def synthesize_strings(rng, times):
    melody_hz = np.array([sample_note_hz(rng, 55, 80) for _ in range(int(times[-1] * 2) + 1)])
    vibrato = 1 + 0.006 * sum_tones(times, [rng.uniform(5, 7)])
    return sum_harmonics(melody_hz[(times * 2).astype(int)] * vibrato, 8)


def synthesize_drums(rng, times):
    beat_times = times % rng.uniform(0.25, 0.6)
    kick = sum_tones(beat_times, [rng.uniform(50, 110)]) * np.exp(-12 * beat_times)
    return kick + filter_noise(rng, times, (800, 7000)) * np.exp(-30 * beat_times)


def synthesize_wind(rng, times):
    gusts = np.exp(0.5 * sum_tones(times, rng.uniform(0.1, 1.5, 3)))
    return gusts * filter_noise(rng, times, (rng.uniform(20, 200), rng.uniform(300, 1200)))


def synthesize_ringback(rng, times):
    frequencies_hz, on_seconds, period_seconds = [((440, 480), 2, 6), ((425,), 1, 5), ((400, 450), 0.4, 0.6)][
        rng.integers(3)
    ]
    return sum_tones(times, frequencies_hz) * (times % period_seconds < on_seconds)


def synthesize_dtmf(rng, times):
    key_indices = (times * 4).astype(int)
    low_hz = rng.choice([697, 770, 852, 941], key_indices[-1] + 1)[key_indices]
    high_hz = rng.choice([1209, 1336, 1477], key_indices[-1] + 1)[key_indices]
    return sum_tones(times, [low_hz, high_hz]) * (times * 4 % 1 < 0.6)


def synthesize_siren(rng, times):
    return sum_harmonics(rng.uniform(600, 1000) * (1 + 0.3 * sum_tones(times, [rng.uniform(0.2, 3)])), 4)


def synthesize_engine(rng, times):
    f0_hz = rng.uniform(25, 120) * (1 + 0.05 * sum_tones(times, [rng.uniform(0.05, 0.4)]))
    return sum_harmonics(f0_hz, 20) + filter_noise(rng, times, (50, 2000))


def synthesize_tone(rng, times):
    return sum_tones(times, [sample_note_hz(rng, 36, 100)])


def synthesize_noise(rng, times):
    return signal.lfilter([1], [1, -rng.choice([0, 0.9, 0.995])], rng.standard_normal(len(times)))


SYNTHESIZERS = {
    "piano": synthesize_piano,
    "strings": synthesize_strings,
    "drums": synthesize_drums,
    "wind": synthesize_wind,
    "ringback": synthesize_ringback,
    "dtmf": synthesize_dtmf,
    "siren": synthesize_siren,
    "engine": synthesize_engine,
    "tone": synthesize_tone,
    "noise": synthesize_noise,
}


def synthesize_non_speech(name, seconds=4.0, seed=0):
    """Synthesize the sound `name` in `SYNTHESIZERS`, at a random level and over a noise floor of random level."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * SAMPLING_RATE)) / SAMPLING_RATE
    waveform = SYNTHESIZERS[name](rng, times)
    waveform = waveform / np.abs(waveform).max() + 10 ** rng.uniform(-4, -2) * rng.standard_normal(len(times))
    return (rng.uniform(0.05, 0.9) * waveform).astype(np.float32)
