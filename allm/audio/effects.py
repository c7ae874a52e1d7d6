"""Channel and codec simulation for 16 kHz float32 waveforms.

All functions except `change_speed` and `trim_silence` preserve length and time alignment.
"""

import io
from typing import NamedTuple, cast

import av
import numpy as np
import soxr
lazy from scipy import signal

from allm.audio.constants import SAMPLING_RATE, VAD_FRAME_SAMPLES
from allm.audio.source import Audio
from allm.audio.waveform import limit_peak, split_frames

TRIM_THRESHOLD_DB = 40  # frames this far below the loudest frame count as silence


class CodecSpec(NamedTuple):
    """The FFmpeg settings of one codec."""

    encoder: str
    container: str
    sampling_rate: int = SAMPLING_RATE
    delay_samples: int = 0  # at 16 kHz: codec delay that the container does not signal to the decoder


CODECS = {
    "mp3": CodecSpec("libmp3lame", "mp3", delay_samples=1105),
    "opus": CodecSpec("libopus", "ogg"),
    "aac": CodecSpec("aac", "mp4"),
    "g711": CodecSpec("pcm_mulaw", "wav", sampling_rate=8000),
    "g722": CodecSpec("g722", "wav", delay_samples=22),
}


def apply_codec(waveform: np.ndarray, codec_name: str, bitrate_kbps: float | None = None) -> np.ndarray:
    """Encode and decode `waveform` with `CODECS[codec_name]`. G.711 and G.722 have a fixed bit rate."""
    codec = CODECS[codec_name]
    padded = np.pad(limit_peak(waveform), (0, VAD_FRAME_SAMPLES))
    samples = soxr.resample(padded, SAMPLING_RATE, codec.sampling_rate)
    container_options = {"write_xing": "0"} if codec_name == "mp3" else {}  # a Xing header would misstate the delay
    encoded_file = io.BytesIO()
    with av.open(encoded_file, "w", codec.container, container_options=container_options) as container:
        stream = cast(av.AudioStream, container.add_stream(codec.encoder, codec.sampling_rate, layout="mono"))
        if bitrate_kbps:
            stream.codec_context.bit_rate = round(1000 * bitrate_kbps)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = codec.sampling_rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode()])
    decoded = Audio(encoded_file.getvalue()).read(SAMPLING_RATE)
    return decoded[codec.delay_samples : codec.delay_samples + len(waveform)]


def apply_telephone_channel(waveform: np.ndarray) -> np.ndarray:
    """Band-pass filter `waveform` to 300 to 3,400 Hz, and apply G.711."""
    bandpass_filter = signal.firwin(257, (300, 3400), pass_zero=False, fs=SAMPLING_RATE)
    filtered = signal.oaconvolve(waveform, bandpass_filter, "same").astype(np.float32)
    return apply_codec(filtered, "g711")


def mix_at_snr(waveform: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Add `noise`, scaled to `snr_db` below the mean power of `waveform`."""
    noise_gain = np.sqrt(np.mean(waveform**2) / np.mean(noise**2)) / 10 ** (snr_db / 20)
    return (waveform + noise * noise_gain).astype(np.float32)


def add_noise(waveform: np.ndarray, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add white Gaussian noise at `snr_db`."""
    return mix_at_snr(waveform, rng.standard_normal(len(waveform), np.float32), snr_db)


def add_hum(
    waveform: np.ndarray, frequency_hz: float, snr_db: float, num_harmonics: int, rng: np.random.Generator
) -> np.ndarray:
    """Add mains hum at `snr_db`. Harmonic n has a random phase and 1/n of the fundamental's amplitude."""
    cycles = (np.arange(len(waveform)) * frequency_hz / SAMPLING_RATE % 1).astype(np.float32)
    phases = rng.random(num_harmonics, np.float32)
    harmonics = [np.sin(2 * np.pi * (order * cycles + phase)) / order for order, phase in enumerate(phases, 1)]
    return mix_at_snr(waveform, np.sum(harmonics, axis=0), snr_db)


def add_reverb(waveform: np.ndarray, rt60_seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Convolve with a synthetic room impulse response.

    The response is the direct path plus a noise tail of equal energy that decays by 60 dB in `rt60_seconds`.
    """
    tail_samples = round(rt60_seconds * SAMPLING_RATE)
    tail = rng.standard_normal(tail_samples) * np.logspace(0, -3, tail_samples)
    impulse_response = np.r_[1, tail / np.linalg.norm(tail)] / np.sqrt(2)
    return signal.oaconvolve(waveform, impulse_response)[: len(waveform)].astype(np.float32)


def apply_noise_gate(waveform: np.ndarray, muted_fraction: float) -> np.ndarray:
    """Set the `muted_fraction` of frames with the lowest power to zero, as the noise gate of a VoIP call does."""
    frame_power = split_frames(waveform).var(axis=1)
    is_gate_open = frame_power >= np.quantile(frame_power, muted_fraction)
    sample_mask = np.repeat(is_gate_open, VAD_FRAME_SAMPLES)
    return waveform * np.pad(sample_mask, (0, len(waveform) - len(sample_mask)), "edge")


def quantize_samples(waveform: np.ndarray, bit_depth: int, dither_rng: np.random.Generator | None = None) -> np.ndarray:
    """Round to the step size of `bit_depth`-bit PCM, with triangular dither if `dither_rng` is given."""
    step_size = 2.0 ** (1 - bit_depth)
    dither = dither_rng.triangular(-1, 0, 1, len(waveform)) if dither_rng else 0
    return (step_size * np.rint(waveform / step_size + dither)).astype(np.float32)


def change_speed(waveform: np.ndarray, factor: float) -> np.ndarray:
    """Multiply tempo and pitch by `factor`, and truncate the result to at most the input length."""
    return soxr.resample(waveform, SAMPLING_RATE * factor, SAMPLING_RATE)[: len(waveform)]


def change_gain(waveform: np.ndarray, gain_db: float) -> np.ndarray:
    """Apply `gain_db`, limiting the peak to full scale."""
    return limit_peak(waveform * np.float32(10 ** (gain_db / 20)))


def trim_silence(waveform: np.ndarray) -> np.ndarray:
    """Remove leading and trailing frames that are at least `TRIM_THRESHOLD_DB` below the loudest frame."""
    frame_power = split_frames(waveform).var(axis=1)
    threshold = frame_power.max(initial=0) / 10 ** (TRIM_THRESHOLD_DB / 10)
    active_frames = np.flatnonzero(frame_power > threshold)
    if not len(active_frames):
        return waveform
    return waveform[active_frames[0] * VAD_FRAME_SAMPLES : (active_frames[-1] + 1) * VAD_FRAME_SAMPLES]
