"""The simulated channel that is applied to both classes of the demo set, and a check for label leakage through it.

Used by make_demo_set.py. A `Waveform` is mono float64 at `SAMPLING_RATE`, with full scale at 1.
"""

import io
from pathlib import Path

import av
import numpy as np
import soxr
from numpy.typing import NDArray
from scipy import ndimage, signal, stats

Waveform = NDArray[np.float64]

SAMPLING_RATE = 16_000
FRAME_SAMPLES = SAMPLING_RATE // 100
SILENCE_THRESHOLD_DB = -30  # relative to the loudest frame
SPEECH_DBFS = -26
NOISE_DBFS = -62  # masks the different noise floors of the studio recordings and of Piper
OPUS_BITS_PER_SECOND = 30_000
BANDPASS_FILTER = signal.firwin(1025, [70, 7000], pass_zero=False, fs=SAMPLING_RATE)


def decode_audio(file: str | io.BytesIO, container_format: str | None) -> Waveform:
    """Decode the first channel of `file`, and resample it to `SAMPLING_RATE`."""
    with av.open(file, "r", format=container_format) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    waveform = samples / 32768 if samples.dtype == np.int16 else samples.astype(np.float64)
    return soxr.resample(waveform, frames[0].sample_rate, SAMPLING_RATE)


def encode_audio(waveform: Waveform, container_format: str, codec: str, codec_options: dict[str, str]) -> bytes:
    """Quantize `waveform` to 16 bits, and encode it reproducibly."""
    pcm = np.round(np.clip(waveform, -1, 1) * 32767).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(pcm[None], format="s16", layout="mono")
    frame.sample_rate = SAMPLING_RATE
    frame.pts = 0
    buffer = io.BytesIO()
    # Without bitexact, the Ogg muxer generates a random serial number for each file.
    with av.open(buffer, "w", format=container_format, options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(codec, rate=SAMPLING_RATE, layout="mono", options=codec_options)
        assert isinstance(stream, av.AudioStream)
        container.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def read_audio(path: Path) -> Waveform:
    """Decode an audio file, which may be headerless G.722."""
    return decode_audio(str(path), "g722" if path.suffix == ".g722" else None)


def write_opus(path: Path, waveform: Waveform) -> None:
    """Encode at a constant bit rate, so that the file size depends only on the duration."""
    path.write_bytes(encode_audio(waveform, "ogg", "libopus", {"b": str(OPUS_BITS_PER_SECOND), "vbr": "off"}))


def compute_rms(waveform: Waveform) -> float:
    """Return the root mean square of `waveform`."""
    return float(np.sqrt(np.mean(waveform**2)))


def normalize_level(waveform: Waveform) -> Waveform:
    """Scale `waveform` to an RMS level of `SPEECH_DBFS`."""
    return waveform * 10 ** (SPEECH_DBFS / 20) / compute_rms(waveform)


def apply_g722_codec(waveform: Waveform) -> Waveform:
    """Normalize the level of `waveform`, then encode and decode it with G.722."""
    encoded_bytes = encode_audio(normalize_level(waveform), "g722", "g722", {})
    return decode_audio(io.BytesIO(encoded_bytes), "g722")[: len(waveform)]


def compute_frame_levels_db(waveform: Waveform) -> NDArray[np.float64]:
    """Return the level in dBFS of each complete 10 ms frame."""
    frame_count = len(waveform) // FRAME_SAMPLES
    frames = waveform[: frame_count * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    return 10 * np.log10(np.mean(frames**2, axis=1) + 1e-12)


def find_speech_bounds(waveform: Waveform) -> tuple[int, int]:
    """Return the sample indices at which speech starts and ends."""
    levels_db = compute_frame_levels_db(waveform)
    active_frames = np.flatnonzero(levels_db > levels_db.max() + SILENCE_THRESHOLD_DB)
    return int(active_frames[0]) * FRAME_SAMPLES, int(active_frames[-1] + 1) * FRAME_SAMPLES


def trim_silence(waveform: Waveform) -> Waveform:
    """Remove leading and trailing silence."""
    start, end = find_speech_bounds(waveform)
    return waveform[start:end]


def compute_spectral_envelope_db(waveform: Waveform) -> NDArray[np.float64]:
    """Return the long-term spectrum from 0 Hz to Nyquist, smoothed to approximate the room and microphone response."""
    _, power = signal.welch(normalize_level(waveform), SAMPLING_RATE, nperseg=512, detrend=False)
    return 10 * np.log10(ndimage.gaussian_filter1d(power, sigma=8))


def equalize_spectrum(waveform: Waveform, target_envelope_db: NDArray[np.float64]) -> Waveform:
    """Filter `waveform` so that its spectral envelope matches `target_envelope_db`."""
    gains = 10 ** ((target_envelope_db - compute_spectral_envelope_db(waveform)) / 20)
    filter_taps = signal.firwin2(129, np.linspace(0, 1, len(gains)), gains)
    return signal.fftconvolve(waveform, filter_taps, mode="same")


def apply_channel(waveforms: list[Waveform], max_seconds: float, rng: np.random.Generator) -> list[Waveform]:
    """Match the length, spectral envelope, bandwidth, level, padding and noise floor of a real and a fake waveform.

    Both outputs also pass through G.722 a second time.
    """
    padding = rng.integers(2 * FRAME_SAMPLES, 15 * FRAME_SAMPLES, size=2)
    gain = 10 ** (rng.uniform(-4, 4) / 20)
    max_sample_count = int(max_seconds * SAMPLING_RATE - padding.sum())
    sample_count = min(max_sample_count, *map(len, waveforms))
    fade_window = signal.windows.tukey(sample_count, 4 * FRAME_SAMPLES / sample_count)
    faded_waveforms = [waveform[:sample_count] * fade_window for waveform in waveforms]

    # Piper's voices have more high-frequency energy than the prompts. With the mean envelope as the target, both
    # classes are filtered by the same amount.
    target_envelope_db = np.mean([compute_spectral_envelope_db(waveform) for waveform in faded_waveforms], axis=0)
    outputs = []
    for waveform in faded_waveforms:
        equalized = equalize_spectrum(np.pad(waveform, padding), target_envelope_db)
        band_limited = normalize_level(signal.fftconvolve(equalized, BANDPASS_FILTER, mode="same"))
        noise = rng.normal(scale=10 ** (NOISE_DBFS / 20), size=len(band_limited))
        outputs.append(gain * apply_g722_codec(band_limited + noise))
    return outputs


def compute_shortcut_features(path: Path) -> dict[str, float]:
    """Return the features of a generated clip that should be independent of its label."""
    waveform = read_audio(path)
    speech_start, speech_end = find_speech_bounds(waveform)
    rms = compute_rms(waveform)
    frequencies_hz, power = signal.welch(waveform, SAMPLING_RATE, nperseg=2048, detrend=False)
    return {
        "duration": len(waveform),
        "leading silence": speech_start,
        "trailing silence": len(waveform) - speech_end,
        "level": 20 * np.log10(rms),
        "crest factor": np.abs(waveform).max() / rms,
        "noise floor": np.percentile(compute_frame_levels_db(waveform), 2),
        "bandwidth (99%)": frequencies_hz[np.searchsorted(np.cumsum(power), 0.99 * power.sum())],
        "power above 7.2 kHz": power[frequencies_hz > 7200].sum(),
        "power below 50 Hz": power[frequencies_hz < 50].sum(),
        "file size": path.stat().st_size,
    }


def report_shortcuts(dataset_directory: Path, rows: list[dict[str, str]]) -> None:
    """Print the AUC of each shortcut feature, over all pairs and by generator. An AUC of 0.5 is chance level.

    `rows` must alternate between real and fake clips.
    """
    clip_features = [compute_shortcut_features(dataset_directory / row["path"]) for row in rows]
    generators = np.array([row["generator"] for row in rows[1::2]])
    pair_masks = {"all": np.full(len(generators), True)}
    for generator in np.unique(generators):
        pair_masks[generator] = generators == generator

    print(f"{'AUC':20}" + "".join(f"{group_name:>13}" for group_name in pair_masks))
    for feature_name in clip_features[0]:
        values = np.array([features[feature_name] for features in clip_features])
        real_values = values[0::2]
        fake_values = values[1::2]
        aucs = []
        for mask in pair_masks.values():
            u_statistic = stats.mannwhitneyu(fake_values[mask], real_values[mask]).statistic
            aucs.append(u_statistic / mask.sum() ** 2)
        print(f"{feature_name:20}" + "".join(f"{auc:13.2f}" for auc in aucs))
