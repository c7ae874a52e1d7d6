"""Measure the speed and memory of the classical detectors, against stock implementations where they exist.

    python -m allm.eval.bench.baselines [--data D] [--whole_hour]

Weights are random, which does not affect the timing. The clips last 4 s. A run takes about 90 s.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import soxr
import torch
from safetensors.torch import save_file
from transformers import ClapAudioConfig

import allm
from allm.audio.constants import SAMPLING_RATE
from allm.audio.spectral import compute_features
from allm.baselines.coherence.classifier import RULE_FILE_NAME
from allm.baselines.coherence.embedders import MSCLAP_CONFIG, MsClapEmbedder
from allm.baselines.coherence.features import MAX_SEGMENT_WINDOWS, CoherenceFeatureExtractor
from allm.baselines.coherence.options import CoherenceOptions
from allm.baselines.frozen_encoder import save_frozen_encoder
from allm.baselines.spectral.detector import CnnLstmDetector, MfaanDetector
from allm.baselines.spectral.networks import WEIGHTS_FILE_NAME
from allm.eval.bench import jobs
from allm.eval.bench.inputs import InputSize, SpeechGenerator
from allm.eval.bench.runner import Row, create_parser, measure_allm, measure_call, measure_job, print_rows, run_main
from allm.storage.config import DetectorConfig
from allm.utils.devices import resolve_dtype
from allm.utils.pretrained import serialize_config

CLIP_COUNT = 128
WINDOW_COUNT = 8
ROUND_COUNT = 3
CPU = torch.device("cpu")
STFT_ARGUMENTS: dict[str, Any] = {"n_fft": 512, "hop_length": 160, "win_length": 400, "window": "hamming"}


def measure_features(speech: SpeechGenerator) -> Iterator[Row]:
    """Compare the speed and the values of batched MFCC and chroma features with librosa's."""
    waveforms = np.stack([speech.generate_clip(index) for index in range(CLIP_COUNT)])
    compute_batched = partial(compute_features, torch.from_numpy(waveforms), ["mfcc", "chroma"])
    compute_mfcc = partial(librosa.feature.mfcc, sr=SAMPLING_RATE, n_mfcc=40, n_mels=40, **STFT_ARGUMENTS)
    compute_chroma = partial(librosa.feature.chroma_stft, sr=SAMPLING_RATE, tuning=0.0, **STFT_ARGUMENTS)

    def compute_with_librosa() -> np.ndarray:
        return np.stack([np.vstack([compute_mfcc(y=waveform), compute_chroma(y=waveform)]) for waveform in waveforms])

    rates = _measure_rates(CLIP_COUNT, compute_batched, compute_with_librosa)
    yield _format_comparison("MFCC and chroma, clips/s; reference: librosa", *rates)
    expected = compute_with_librosa()
    errors = np.abs(compute_batched().numpy() - expected)
    for name, channels in {"MFCC": slice(40), "chroma": slice(40, None)}.items():
        relative_errors = errors[:, channels].max((1, 2)) / np.ptp(expected[:, channels], (1, 2))
        yield f"{name}: maximum difference from librosa, relative to its range", f"{relative_errors.max():.1e}"


def measure_scoring(speech: SpeechGenerator, directory: Path) -> Iterator[Row]:
    """Time the spectral detectors from file to score."""
    paths = speech.write_files(InputSize(CLIP_COUNT))
    for detector_type, detector_class in (("cnn-lstm", CnnLstmDetector), ("mfaan", MfaanDetector)):
        options: Any = detector_class.Options()
        model_directory = _create_model_directory(directory, detector_type, asdict(options))
        save_file(detector_class.build_network(options).state_dict(), model_directory / WEIGHTS_FILE_NAME)
        (rate,) = _measure_rates(CLIP_COUNT, partial(allm.load(model_directory, device="cpu").detect, paths))
        yield f"{detector_type}, from file to score, clips/s", f"{rate:.0f}"


def measure_embedding(speech: SpeechGenerator) -> Iterator[Row]:
    """Compare MS-CLAP on 2 s windows with transformers' HTSAT in float32, called once per window."""
    clips = [speech.generate_clip(index)[: 2 * SAMPLING_RATE] for index in range(WINDOW_COUNT)]
    windows = np.stack([soxr.resample(clip, SAMPLING_RATE, MsClapEmbedder.sampling_rate) for clip in clips])
    reference_embedder = _build_random_embedder().eval()

    @torch.inference_mode()
    def embed_with_reference() -> list[torch.Tensor]:
        return [reference_embedder(window[None]) for window in torch.from_numpy(windows)]

    def embed_in_batches(extractor: CoherenceFeatureExtractor) -> list[np.ndarray]:
        batches = np.array_split(windows, WINDOW_COUNT // extractor.batch_size)
        return [extractor.embed_windows(batch) for batch in batches]

    for dtype in dict.fromkeys([resolve_dtype("auto", CPU), torch.float32]):
        extractor = CoherenceFeatureExtractor(_build_random_embedder(), CoherenceOptions(), CPU, dtype)
        rates = _measure_rates(WINDOW_COUNT, partial(embed_in_batches, extractor), embed_with_reference)
        yield _format_comparison(f"MS-CLAP in {str(dtype).removeprefix('torch.')}, windows/s", *rates)


def measure_memory(speech: SpeechGenerator, directory: Path, embed_all_windows: bool) -> Iterator[Row]:
    """Measure the coherence detector's peak memory on one hour of audio."""
    model_directory = _create_model_directory(directory, "coherence", asdict(CoherenceOptions(rule="percentile")))
    save_frozen_encoder(model_directory, "msclap", _build_random_embedder())
    rule = {"stretch_windows": MAX_SEGMENT_WINDOWS, "threshold": 0.5}
    (model_directory / RULE_FILE_NAME).write_text(json.dumps(rule))
    (path,) = speech.write_files(InputSize(minutes=60))
    if embed_all_windows:
        measurement = measure_allm("detect", model_directory, path, "--device", "cpu")
    else:
        measurement = measure_job(jobs.score_with_reused_embeddings, model_directory, path)
    yield "coherence with MS-CLAP on an hour of audio, peak GB", f"{measurement.peak_gb:.2f}"


def _measure_rates(item_count: int, *functions: Callable[[], object]) -> list[float]:
    """Return each function's median items per second over `ROUND_COUNT` interleaved rounds, after a warm-up round."""
    seconds = np.empty((1 + ROUND_COUNT, len(functions)))
    for round_index, function_index in np.ndindex(seconds.shape):
        seconds[round_index, function_index] = measure_call(functions[function_index]).seconds
    return (item_count / np.median(seconds[1:], axis=0)).tolist()


def _format_comparison(title: str, rate: float, reference_rate: float) -> Row:
    return title, f"{rate:.1f}", f"{reference_rate:.1f}", f"{rate / reference_rate:.1f}x"


def _create_model_directory(parent_directory: Path, detector_type: str, options: dict[str, Any]) -> Path:
    model_directory = parent_directory / detector_type
    model_directory.mkdir()
    DetectorConfig(detector_type, options).save(model_directory)
    return model_directory


def _build_random_embedder() -> MsClapEmbedder:
    embedder = MsClapEmbedder({"config": serialize_config(ClapAudioConfig(**MSCLAP_CONFIG))})
    embedder.filters.uniform_()
    return embedder


def main(argv: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--whole_hour", action="store_true", help="embed every window of the hour: about 5 minutes")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as directory:
        speech = SpeechGenerator(Path(directory, "speech"), args)
        scoring_rows = measure_scoring(speech, Path(directory))
        memory_rows = measure_memory(speech, Path(directory), args.whole_hour)
        rows = chain(measure_features(speech), scoring_rows, measure_embedding(speech), memory_rows)
        print_rows(["metric", "allm", "reference", "ratio"], rows)


if __name__ == "__main__":
    run_main(main)
