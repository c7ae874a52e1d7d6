"""Functions that `runner.measure_job` calls in a new process. Their arguments are strings, and their results are JSON.

All heavy imports are lazy, so that each job's peak memory includes only what it uses.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

lazy import numpy as np
lazy import soundfile
lazy import torch
lazy import transformers

import allm
from allm.errors import AllmError
from allm.eval.bench.runner import load_model, measure_call
from allm.utils.runtime import configure_process
lazy from allm.audio import Audio
lazy from allm.audio.vad import get_skip_reason
lazy from allm.audio.windowing import Windowing
lazy from allm.audio_llm.detector import AudioLLMDetector
lazy from allm.baselines.coherence.detector import CoherenceDetector
lazy from allm.detector import Detector
lazy from allm.eval.bench.serve import CLIENT_COUNT, post_clip, start_server
lazy from allm.grounding.feature_sets import FEATURE_SETS

EMBEDDED_BATCH_COUNT = 8

type Timing = tuple[str, float, float]  # name, seconds, peak GB


def time_python_api(model: str, *paths: str) -> list[Timing]:
    """Time `detect` on a list of paths, or else `allm.load` and `detect` on each input type."""
    loading = measure_call(allm.load, model)
    detector = loading.result
    if len(paths) > 1:
        return [_time_detection("detect(list)", detector, list(paths))]
    return [
        ("allm.load", loading.seconds, loading.peak_gb),
        _time_detection("detect(path)", detector, [paths[0]]),
        _time_detection("detect(bytes)", detector, [Path(paths[0]).read_bytes()]),
        _time_detection("detect(array)", detector, [soundfile.read(paths[0], dtype="float32")]),
    ]


def time_dtypes(model: str, *paths: str) -> list[Timing]:
    """Time `detect` on a CPU in the default dtype and in float32, twice each, after a warm-up."""
    detectors = {dtype: allm.load(model, device="cpu", dtype=dtype) for dtype in ("auto", "float32")}
    detectors["auto"].detect(list(paths))
    order = ("auto", "float32", "float32", "auto")
    return [_time_detection(f"no bf16: dtype {dtype}", detectors[dtype], list(paths)) for dtype in order]


def time_data_loader(*paths: str) -> list[Timing]:
    """Time each step that a data loader worker performs."""

    def decode_windows() -> list[np.ndarray]:
        windows = [window for path in paths for window in Windowing(4.0)(Audio.of(path))]
        return [window.waveform for window in windows if not get_skip_reason(window.waveform)]

    next(Windowing(4.0)(Audio.of(paths[0])))  # resolves the lazy imports
    waveforms, seconds, peak_gb = measure_call(decode_windows)
    timings = [("decoding and windowing", seconds, peak_gb)]
    for name, feature_set in FEATURE_SETS.items():
        feature_set.extract_features(waveforms[0])  # warm-up
        _, seconds, peak_gb = measure_call(list, map(feature_set.extract_features, waveforms))
        timings.append(("openSMILE" if name == "egemaps" else name, seconds, peak_gb))
    return timings


def score_through_server(model: str, *paths: str) -> None:
    """Start `allm serve`, and post every file to it from `CLIENT_COUNT` threads."""
    with start_server(model) as server, ThreadPoolExecutor(CLIENT_COUNT) as executor:
        responses = executor.map(partial(post_clip, server.url), map(Path, paths))
        validate_scores([response or {"score": None, "error": "the request failed"} for response in responses])


def measure_scoring_throughput(model: str, *paths: str) -> dict[str, float]:
    """Return an audio LLM's clips per second after a warm-up batch, and the length of its prompt."""
    detector = load_model(model, AudioLLMDetector)
    detector.detect(list(paths[: detector.batch_size]))
    results, seconds, _ = measure_call(detector.detect, list(paths[detector.batch_size :]))
    inputs = detector.processor(paths[0])
    (audio_features,) = detector.model.encode_audio([inputs.audio[0].to(detector.model.device)])
    return {
        "clips_per_s": sum(result.score is not None for result in results) / seconds,
        "prompt_tokens": inputs.input_ids.shape[1] - 1 + len(audio_features),
    }


def score_with_reused_embeddings(model: str, path: str) -> None:
    """Score a recording with the coherence detector, but run its encoder on only `EMBEDDED_BATCH_COUNT` batches.

    Those reach the encoder's peak memory. Decoding, embedding storage and the statistics run in full.
    """
    detector = cast(CoherenceDetector, allm.load(model, device="cpu"))
    embed_windows = detector.feature_extractor.embed_windows
    embeddings: list[np.ndarray] = []

    def embed_first_batches(waveforms: np.ndarray) -> np.ndarray:
        if len(embeddings) < EMBEDDED_BATCH_COUNT:
            embeddings.append(embed_windows(waveforms))
        return embeddings[-1][: len(waveforms)] + waveforms[:, :1]

    detector.feature_extractor.embed_windows = embed_first_batches  # type: ignore[method-assign]
    validate_scores([detector.detect(path).to_dict()])


def write_classifier(directory: str, *paths: str) -> None:
    """Save a small random wav2vec2 classifier, whose nearest-centroid head separates even from odd `paths`."""
    dimensions = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    config = transformers.Wav2Vec2Config(conv_dim=(64,) * 7, id2label={0: "real", 1: "fake"}, **dimensions)
    transformers.set_seed(0)
    model = transformers.Wav2Vec2ForSequenceClassification(config).eval()
    feature_extractor = transformers.Wav2Vec2FeatureExtractor()
    inputs = feature_extractor([soundfile.read(path)[0] for path in paths], return_tensors="pt")
    with torch.no_grad():
        pooled = model.projector(model.wav2vec2(**inputs).last_hidden_state).mean(dim=1)
        model.classifier.weight.copy_(pooled.unflatten(0, (-1, 2)).mean(dim=0))
        model.classifier.bias.copy_(-model.classifier.weight.square().sum(dim=1) / 2)
    model.save_pretrained(directory)
    feature_extractor.save_pretrained(directory)


def write_random_llm(directory: str) -> None:
    """Save an LLM with the dimensions of Qwen2.5-0.5B and random weights."""
    dimensions = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
    config = transformers.Qwen2Config(vocab_size=151_936, num_key_value_heads=2, tie_word_embeddings=True, **dimensions)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(directory)


def validate_scores(results: Sequence[Mapping[str, Any]]) -> None:
    """Raise `AllmError` if more than 1 in 500 `results` has no score, since rejected inputs bias the timing."""
    unscored = [result for result in results if result["score"] is None]
    if len(unscored) > len(results) // 500:
        raise AllmError(f"{len(unscored)} inputs got no score ({unscored[0]['error'] or unscored[0]['reason']}).")


def _time_detection(name: str, detector: Detector, inputs: list[Any]) -> Timing:
    results, seconds, peak_gb = measure_call(detector.detect, inputs)
    validate_scores([result.to_dict() for result in results])
    return name, seconds, peak_gb


if __name__ == "__main__":
    _, job_name, *job_arguments = sys.argv
    if job_name != time_python_api.__name__:  # a library call runs without the commands' process settings
        configure_process()
    print(json.dumps(globals()[job_name](*job_arguments)))
