"""A linear probe: logistic regression on the temporal mean and standard deviation of one layer of a frozen encoder.

The artefact features can be used in addition to the encoder, or instead of it.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
lazy from datasets import DatasetDict
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.metrics import roc_auc_score
lazy from sklearn.preprocessing import StandardScaler
lazy from transformers import TrainingArguments

from allm.baselines.frozen_encoder import create_output_cache, load_frozen_encoder, save_frozen_encoder
from allm.detector import WindowDetector
from allm.encoders import Encoder, EncoderSpec, load_encoder
from allm.encoders.registry import build_encoder
from allm.grounding.feature_sets import FEATURE_SETS
from allm.options import (
    Dtype,
    WindowOptions,
    cache_option,
    dtype_option,
    option,
    parse_layer_counts,
    to_list,
    validate_option,
)
from allm.storage.feature_cache import FeatureCache, create_cache_root
from allm.utils.devices import autocast, resolve_device, resolve_inference_dtype, resolve_training_dtype
from allm.utils.distributed import thread_map
from allm.utils.error_handling import wrap_model_read_errors
from allm.utils.logging import logger, track_progress
lazy from allm.metrics.detection import compute_eer
lazy from allm.training.datasets import AugmentedWindowDataset, WindowDataset

WEIGHTS_FILE_NAME = "probe.safetensors"
L2_PENALTIES = (1000.0, 100.0, 10.0, 1.0)
NUM_QUANTILES = 257
ARTEFACT_FEATURE_SET = FEATURE_SETS["artefacts"]


@dataclass
class ProbeOptions(WindowOptions):
    """Training options of `ProbeDetector`."""

    encoder: list[str] = option(
        ["facebook/wav2vec2-base-960h"], "One or more audio encoders, as Hub ids or directories; or `none`.", path=True
    )
    encoder_layers: list[str] = option(
        ["all"], "Search the first N layers, or `all`. Takes one value for all encoders, or one for each."
    )
    layer: int | None = option(
        None, "Use this layer instead of the one with the best validation AUC. 0 is the input of the first layer."
    )
    artefacts: bool = option(False, "Also use the artefact features. With --encoder none, they are the only input.")
    dtype: Dtype = dtype_option()
    cache_dir: str | None = cache_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.encoder = to_list(self.encoder)
        self.encoder_layers = to_list(self.encoder_layers)
        parse_layer_counts(self.encoder, self.encoder_layers)  # raises if the value is invalid
        if "none" in map(str.lower, self.encoder):
            validate_option(
                len(self.encoder) == 1,
                "encoder none cannot be combined with an encoder. To add the artefact features, use --artefacts",
            )
            validate_option(self.layer is None, "layer needs an encoder")
            self.encoder = ["none"]
            self.artefacts = True
        validate_option(self.layer is None or self.layer >= 0, "layer must be 0 or more")

    @property
    def encoder_specs(self) -> list[EncoderSpec]:
        """The encoders to load, truncated after `layer` if it is set. Empty for `--encoder none`."""
        layer_counts = parse_layer_counts(self.encoder, self.encoder_layers)
        if self.layer is not None:
            required_count = max(1, self.layer)
            layer_counts = [min(required_count, count or required_count) for count in layer_counts]
        return [
            EncoderSpec(name, count) for name, count in zip(self.encoder, layer_counts, strict=True) if name != "none"
        ]


class FittedProbe(NamedTuple):
    """A logistic regression on one layer."""

    metrics: dict[str, Any]  # `layer`, `penalty`, and the validation `auc` and `eer`
    tensors: dict[str, np.ndarray]  # `layer`, and the `weight` and `bias` that apply to unstandardized features


class StatisticsPooler:
    """Computes the temporal mean and standard deviation of every layer of an encoder."""

    def __init__(self, encoder: Encoder, device: torch.device, dtype: torch.dtype) -> None:
        self.encoder = encoder.to(device).eval().optimize_for_inference(dtype)
        self.device = device
        self.dtype = dtype
        self.batch_size = 8 if device.type == "cpu" else 32

    @torch.inference_mode()
    def __call__(self, waveforms: list[np.ndarray]) -> np.ndarray:
        """Return features of shape (batch, layers, 2 * hidden_size)."""
        inputs = [torch.from_numpy(waveform).to(self.device) for waveform in waveforms]
        with autocast(self.device, self.dtype):
            batch_hidden_states = self.encoder.get_hidden_states(inputs)
        features = []
        for hidden_states in batch_hidden_states:  # (layers, time, hidden_size)
            mean = hidden_states.mean(1, keepdim=True, dtype=torch.float32)
            std = (hidden_states - mean).square().mean(1).sqrt()
            features.append(torch.cat([mean[:, 0], std], 1))
        return torch.stack(features).cpu().numpy()

    def iter_features(self, waveforms: Iterator[np.ndarray], cache: FeatureCache | None) -> Iterator[np.ndarray]:
        """Yield the features of each waveform, computed in batches or read from `cache`."""
        while batch := list(islice(waveforms, self.batch_size)):
            yield from cache.get_or_compute(self, batch) if cache else self(batch)


class ProbeDetector(WindowDetector):
    """Scores each window with a logistic regression on pooled encoder features, artefact features, or both."""

    Options = ProbeOptions

    @classmethod
    def fit(cls, data: DatasetDict, options: ProbeOptions, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Fit a probe to each candidate layer, and save the one with the best validation AUC."""
        train_windows = WindowDataset(data["train"], options.windowing, "train")
        validation_windows = WindowDataset(data["validation"], options.windowing, "validation")
        if not args.should_save:  # checked only here, because constructing a WindowDataset involves every process
            return {}
        augmented_windows = AugmentedWindowDataset(train_windows, options, args.seed)
        train_is_real = train_windows.is_real[augmented_windows.window_indices]

        # A large corpus has gigabytes of features and one layer is fitted at a time, so they are stored on disk.
        with tempfile.TemporaryFile(dir=folder) as buffer_file:
            encoder_features, artefact_features = _extract_features(
                augmented_windows, validation_windows, options, args, buffer_file
            )
            train_artefacts = artefact_features[: len(augmented_windows)]
            quantiles = np.quantile(train_artefacts, np.linspace(0, 1, NUM_QUANTILES), axis=0).T.copy()
            artefact_ranks = compute_quantile_ranks(artefact_features, quantiles)
            candidate_layers = range(len(encoder_features)) if options.layer is None else [options.layer]
            probes = []
            for layer in candidate_layers:
                features = np.hstack([encoder_features[layer], artefact_ranks])
                probes.append(_fit_layer_probe(layer, features, train_is_real, validation_windows.is_real))

        best_probe = _select_best_probe(probes)
        best_layer = best_probe.metrics["layer"]
        if options.encoder_specs:
            logger.info("Selected layer %d.", best_layer)
            # Reloaded, because optimizing for inference rounded the weights of the first instance.
            family, encoder = load_encoder(*options.encoder_specs)
            encoder.truncate_layers(max(1, best_layer))
            save_frozen_encoder(folder, family, encoder)
        tensors = dict(best_probe.tensors)
        if options.artefacts:
            tensors["quantiles"] = quantiles
        save_file(tensors, folder / WEIGHTS_FILE_NAME)
        return {"layer": best_layer, "validation": [probe.metrics for probe in probes]}

    def restore(self, device: str, dtype: str) -> None:
        """Load the regression weights, and the encoder if there is one."""
        torch_device = resolve_device(device)
        torch_dtype = resolve_inference_dtype(dtype, self.options.dtype, torch_device)
        self.windowing = self.options.windowing
        self.batch_size = 32
        self.pooler: StatisticsPooler | None = None
        if self.options.encoder_specs:
            self.pooler = StatisticsPooler(load_frozen_encoder(self.folder, build_encoder), torch_device, torch_dtype)
            self.batch_size = self.pooler.batch_size
        with wrap_model_read_errors(self.folder):
            tensors = load_file(self.folder / WEIGHTS_FILE_NAME)
            self.layer = tensors["layer"].item()
            self.weight = tensors["weight"]
            self.bias = tensors["bias"].item()
            self.quantiles = tensors["quantiles"] if self.options.artefacts else None

    def score_windows(self, waveforms: list[np.ndarray]) -> list[float]:
        """Return the regression's log odds of real for each waveform."""
        feature_blocks = []
        if self.pooler:
            feature_blocks.append(self.pooler(waveforms)[:, self.layer])
        if self.quantiles is not None:
            artefact_features = np.stack(list(thread_map(ARTEFACT_FEATURE_SET.extract_features, waveforms)))
            feature_blocks.append(compute_quantile_ranks(artefact_features, self.quantiles))
        return (np.hstack(feature_blocks) @ self.weight + self.bias).tolist()


def compute_quantile_ranks(features: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Map each feature value to its rank in the training distribution, from 0 to 1. Ties get their mean rank.

    Args:
        features: Shape (windows, features).
        quantiles: Each feature's quantiles over the training windows, of shape (features, quantiles).
    """
    rank_sums = np.empty(features.shape, np.float32)
    for index, feature_quantiles in enumerate(quantiles):
        lower_ranks = feature_quantiles.searchsorted(features[:, index], "left")
        upper_ranks = feature_quantiles.searchsorted(features[:, index], "right")
        rank_sums[:, index] = lower_ranks + upper_ranks
    return rank_sums / (2 * quantiles.shape[1])


def _extract_features(
    train_windows: AugmentedWindowDataset,
    validation_windows: WindowDataset,
    options: ProbeOptions,
    args: TrainingArguments,
    buffer_file: IO[bytes],
) -> tuple[np.ndarray, np.ndarray]:
    """Extract the features of the training windows and then the validation windows, decoding each window once.

    Returns:
        The encoder features, of shape (layers, windows, 2 * hidden_size) and memory-mapped to `buffer_file`, and the
        artefact features, of shape (windows, features). The last axis of an unused input has size 0.
    """
    train_count = len(train_windows)
    window_count = train_count + len(validation_windows)
    extract_artefacts = _build_artefact_extractor(options)
    artefact_rows = []

    def load_window(index: int) -> tuple[np.ndarray, np.ndarray]:
        waveform, _ = train_windows[index] if index < train_count else validation_windows[index - train_count]
        return waveform, extract_artefacts(waveform)

    def iter_waveforms() -> Iterator[np.ndarray]:
        windows = thread_map(load_window, range(window_count))
        for waveform, artefact_row in track_progress(windows, "Extracting features", window_count):
            artefact_rows.append(artefact_row)
            yield waveform

    encoder_features = _extract_encoder_features(iter_waveforms(), window_count, options, args, buffer_file)
    return encoder_features, np.stack(artefact_rows)


def _build_artefact_extractor(options: ProbeOptions) -> Callable[[np.ndarray], np.ndarray]:
    """Build the function that returns a window's artefact features. It uses the same cache as the audio LLM."""
    if not options.artefacts:
        return lambda waveform: np.empty(0, np.float32)
    if options.augment:
        return ARTEFACT_FEATURE_SET.extract_features
    cache = FeatureCache(create_cache_root(options.cache_dir), "artefacts", *ARTEFACT_FEATURE_SET.cache_key_parts)

    def extract_batch(waveforms: list[np.ndarray]) -> Iterator[np.ndarray]:
        return map(ARTEFACT_FEATURE_SET.extract_features, waveforms)

    return lambda waveform: cache.get_or_compute(extract_batch, [waveform])[0]


def _extract_encoder_features(
    waveforms: Iterator[np.ndarray],
    window_count: int,
    options: ProbeOptions,
    args: TrainingArguments,
    buffer_file: IO[bytes],
) -> np.ndarray:
    """Consume `waveforms`, and return pooled features of shape (layers, windows, 2 * hidden_size).

    Without an encoder, the shape is (1, windows, 0).
    """
    if not options.encoder_specs:
        return np.empty((1, sum(1 for _ in waveforms), 0), np.float32)
    _, encoder = load_encoder(*options.encoder_specs)
    validate_option(
        (options.layer or 0) <= encoder.num_layers, f"layer must be at most {encoder.num_layers} for this encoder"
    )
    dtype = resolve_training_dtype(options.dtype, args)
    cache = None
    if not options.augment:
        cache = create_output_cache(options.cache_dir, "probe", encoder, StatisticsPooler, dtype)

    # On a full disk, a write through a memory map raises SIGBUS, so the space is allocated first.
    layer_count = encoder.num_layers + 1
    feature_size = 2 * encoder.width
    bytes_per_window = np.dtype(np.float32).itemsize * layer_count * feature_size
    buffer_file.writelines(repeat(bytes(bytes_per_window), window_count))
    buffer_file.flush()
    features = np.memmap(buffer_file, np.float32, "r+", shape=(layer_count, window_count, feature_size))
    pooler = StatisticsPooler(encoder, args.device, dtype)
    for index, window_features in enumerate(pooler.iter_features(waveforms, cache)):
        features[:, index] = window_features
    return features


def _fit_layer_probe(
    layer: int, features: np.ndarray, train_is_real: np.ndarray, validation_is_real: np.ndarray
) -> FittedProbe:
    """Fit a regression at each L2 penalty and return the best. `features` has the training rows first."""
    train_count = len(train_is_real)
    scaler = StandardScaler().fit(features[:train_count])
    train_features, validation_features = np.split(scaler.transform(features), [train_count])
    regression = LogisticRegression(max_iter=1000, warm_start=True)
    probes = []
    for penalty in L2_PENALTIES:
        regression.set_params(alpha=penalty).fit(train_features, train_is_real)
        scores = regression.decision_function(validation_features)
        metrics = {
            "layer": layer,
            "penalty": penalty,
            "auc": float(roc_auc_score(validation_is_real, scores)),
            "eer": compute_eer(scores[validation_is_real], scores[~validation_is_real]),
        }
        weight = regression.coef_[0] / scaler.scale_
        bias = regression.intercept_ - weight @ scaler.mean_
        probes.append(FittedProbe(metrics, {"layer": np.array([layer]), "weight": weight, "bias": bias}))
    best_probe = _select_best_probe(probes)
    auc, eer = best_probe.metrics["auc"], best_probe.metrics["eer"]
    logger.info("layer %d: validation AUC %.3f, EER %.1f%%", layer, auc, 100 * eer)
    return best_probe


def _select_best_probe(probes: list[FittedProbe]) -> FittedProbe:
    """Select by validation AUC, which has a lower variance than the EER."""
    return max(probes, key=lambda probe: probe.metrics["auc"])
