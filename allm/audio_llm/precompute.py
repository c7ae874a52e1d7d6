"""The work before gradient descent: filling the feature cache, and fitting the normalization and the kernel ridge."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import DatasetDict
from torch import Tensor
from transformers import TrainingArguments

from allm.audio_llm.features import CachedFeatureExtractor
from allm.audio_llm.folds import assign_folds
from allm.audio_llm.options import AudioLLMOptions
from allm.grounding.feature_sets import compute_reference_percentiles
from allm.metrics.detection import compute_eer
from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor
from allm.model.projector import build_kernel_ridge_inputs
from allm.storage.cache_budget import compute_cache_limit
from allm.training.datasets import WindowDataset
from allm.training.deepspeed import get_zero_stage
from allm.utils.distributed import SHARD_SIZE, thread_map, wait_for_all_processes
from allm.utils.logging import logger, track_progress

MAX_REFERENCE_WINDOWS = 2048  # real windows for the reference percentiles of the acoustic features
MAX_NORMALIZATION_WINDOWS_PER_CLASS = 16  # for the mean and standard deviation of the encoder features
MAX_KERNEL_RIDGE_VIEWS = 60_000  # about 10 kB each
ENCODER_BATCH_SIZE = 16
NO_AUGMENTATION = "clean"


@dataclass(frozen=True)
class PrecomputedFeatures:
    """The result of `precompute_features`.

    Attributes:
        extractor: Reads the cached features.
        train_windows: The training windows, before class balancing and augmentation.
        validation_windows: The validation windows.
        folds: The kernel ridge fold of each training window.
        report: Entries for `training.json`.
    """

    extractor: CachedFeatureExtractor
    train_windows: WindowDataset
    validation_windows: WindowDataset
    folds: np.ndarray
    report: dict[str, Any]


class WindowView(NamedTuple):
    """A window (`view_index` 0), or one of its precomputed augmentations."""

    window_index: int
    view_index: int
    augmentation_name: str
    waveform: np.ndarray
    artefacts: np.ndarray | None


class KernelRidgeSample(NamedTuple):
    """The training set of the kernel ridge regression: one row per view, in random order."""

    features: Tensor
    window_indices: np.ndarray
    augmentation_names: np.ndarray


def precompute_features(
    model: AllmModel, processor: AllmProcessor, data: DatasetDict, options: AudioLLMOptions, args: TrainingArguments
) -> PrecomputedFeatures:
    """Split the recordings into windows, cache their features, and fit everything that has a closed form.

    This sets the processor's reference percentiles, and the projector's normalization and kernel ridge regression.

    Args:
        model: The model, on its training device and in evaluation mode.
        processor: The model's processor.
        data: The `train` and `validation` rows.
        options: The detector's options.
        args: The source of the seed, the device and the distributed configuration.
    """
    start_time = time.perf_counter()
    train_windows = WindowDataset(data["train"], options.windowing, "train")
    validation_windows = WindowDataset(data["validation"], options.windowing, "validation")
    _log_training_size(model, train_windows)

    extractor = CachedFeatureExtractor(processor, options.cache_dir)
    view_count = len(train_windows) * (1 + options.augmentation.num_views) + len(validation_windows)
    # Under ZeRO-3 all processes must run the same layers, but with augmentation only some would miss the cache.
    is_cache_safe = get_zero_stage(args) < 3 or not options.augment
    if is_cache_safe and _has_space_for_encoder_cache(model, options, view_count, extractor.cache_root):
        extractor.enable_encoder_cache(model)

    folds = assign_folds(train_windows)
    rng = np.random.default_rng(args.seed)
    precomputer = FeaturePrecomputer(model, extractor, options, args)
    sample = precomputer.cache_training_windows(train_windows, rng)
    precomputer.cache_validation_windows(validation_windows)
    precomputer.fit_normalization(train_windows, rng)
    metrics = {}
    if sample:
        metrics["held_out_eer"] = _fit_kernel_ridge(model, sample, train_windows.is_real, folds, options)

    report = {
        "windows": {"train": len(train_windows), "validation": len(validation_windows)},
        "preparing_seconds": time.perf_counter() - start_time,
        **metrics,
    }
    return PrecomputedFeatures(extractor, train_windows, validation_windows, folds, report)


def sample_balanced_indices(is_real: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample at most `max_count` indices in random order, up to half of them from the minority class."""
    minority, majority = sorted(_shuffle_class_indices(is_real, rng), key=len)
    minority = minority[: max_count // 2]
    majority = majority[: max_count - len(minority)]
    return rng.permutation(np.concatenate([minority, majority]))


@dataclass
class FeaturePrecomputer:
    """Runs feature extraction over whole datasets."""

    model: AllmModel
    extractor: CachedFeatureExtractor
    options: AudioLLMOptions
    args: TrainingArguments

    def cache_training_windows(self, windows: WindowDataset, rng: np.random.Generator) -> KernelRidgeSample | None:
        """Cache the features of every window, and return a sample of views if the model has a kernel ridge."""
        has_kernel_ridge = self.model.projector.likeness is not None
        views_per_window = 1 + self.options.augmentation.num_views
        sample_size = MAX_KERNEL_RIDGE_VIEWS if has_kernel_ridge else 0
        flat_indices = sample_balanced_indices(np.repeat(windows.is_real, views_per_window), sample_size, rng)
        window_indices, view_indices = np.divmod(flat_indices, views_per_window)
        selection_mask = np.zeros((len(windows), views_per_window), bool)
        selection_mask[window_indices, view_indices] = True

        entries = {}
        for view, features in self._iter_selected_views(windows, selection_mask):
            entries[view.window_index, view.view_index] = view.augmentation_name, features
        if not has_kernel_ridge:
            return None
        sampled_entries = [entries[key] for key in zip(window_indices, view_indices, strict=True)]
        augmentation_names, rows = zip(*sampled_entries, strict=True)
        return KernelRidgeSample(torch.stack(rows), window_indices, np.array(augmentation_names))

    def cache_validation_windows(self, windows: WindowDataset) -> None:
        """Cache the features of every window, without augmentation."""
        empty_mask = np.zeros((len(windows), 1), bool)
        list(self._iter_selected_views(windows, empty_mask))

    def fit_normalization(self, windows: WindowDataset, rng: np.random.Generator) -> None:
        """Fit the reference percentiles and the projector's normalization, unless `--init_from` provided them."""

        def extract_window_features(index: int) -> dict[str, np.ndarray]:
            waveform, _ = windows[index]
            return self.extractor.extract_features(waveform)

        real_indices, fake_indices = _shuffle_class_indices(windows.is_real, rng)
        feature_values = list(thread_map(extract_window_features, real_indices[:MAX_REFERENCE_WINDOWS]))
        processor = self.extractor.processor
        processor.usual = compute_reference_percentiles(feature_values) | processor.usual

        if self.options.standardise and not self.options.init_from:
            count = MAX_NORMALIZATION_WINDOWS_PER_CLASS
            waveforms = [windows[index][0] for index in chain(real_indices[:count], fake_indices[:count])]
            self.model.projector.fit_normalization(torch.cat(self._encode_waveforms(waveforms)))

    def _iter_selected_views(
        self, windows: WindowDataset, selection_mask: np.ndarray
    ) -> Iterator[tuple[WindowView, Tensor]]:
        """Cache all windows, and yield the kernel ridge input where `selection_mask[window_index, view_index]` is true.

        Each process starts at a different offset, so with a shared cache it finds the other shards already computed.
        A barrier after each chunk keeps any process from waiting long enough to time out.
        """
        encoder_cache = self.extractor.encoder_cache
        if not (self.extractor.acoustic_caches or encoder_cache or selection_mask.any()):
            return
        offset = len(windows) * self.args.process_index // self.args.world_size
        window_indices = np.roll(range(len(windows)), -offset).tolist()
        chunks = batched(window_indices, SHARD_SIZE, strict=False)
        for chunk in track_progress(chunks, "Extracting features", math.ceil(len(windows) / SHARD_SIZE)):
            views = list(chain.from_iterable(thread_map(partial(self._build_views, windows, selection_mask), chunk)))
            if not encoder_cache:
                views = [view for view in views if selection_mask[view.window_index, view.view_index]]
            all_encoder_features = self._encode_waveforms([view.waveform for view in views])
            for view, encoder_features in zip(views, all_encoder_features, strict=True):
                if selection_mask[view.window_index, view.view_index]:
                    artefacts = None if view.artefacts is None else torch.from_numpy(view.artefacts)[None]
                    yield view, build_kernel_ridge_inputs([encoder_features], artefacts)[0]
            wait_for_all_processes()

    def _build_views(self, windows: WindowDataset, selection_mask: np.ndarray, window_index: int) -> list[WindowView]:
        """Return a window and its selected augmentations, and cache their acoustic features."""
        original_waveform, _ = windows[window_index]
        augmentation = self.options.augmentation
        augmentation_names = [NO_AUGMENTATION, *augmentation.select_view_augmentations(original_waveform)]
        view_indices = np.union1d(0, np.flatnonzero(selection_mask[window_index])).tolist()
        views = []
        for view_index in view_indices:
            name = augmentation_names[view_index]
            is_augmented = view_index > 0
            waveform = augmentation.create_view(original_waveform, name) if is_augmented else original_waveform
            # Only views that reach the LLM need openSMILE features, and few augmented ones do.
            skipped_set = "egemaps" if is_augmented else None
            feature_values = self.extractor.extract_features(waveform, write_cache=True, skipped_set=skipped_set)
            views.append(WindowView(window_index, view_index, name, waveform, feature_values.get("artefacts")))
        return views

    def _encode_waveforms(self, waveforms: list[np.ndarray]) -> list[Tensor]:
        batch_size = self.options.get_max_batch_size(self.args.device.type, ENCODER_BATCH_SIZE)
        encoder_features = []
        for batch in batched(waveforms, batch_size, strict=False):
            encoder_features += self.extractor.encode_audio(self.model, list(batch))
        return [torch.from_numpy(features) for features in encoder_features]


def _fit_kernel_ridge(
    model: AllmModel,
    sample: KernelRidgeSample,
    window_is_real: np.ndarray,
    window_folds: np.ndarray,
    options: AudioLLMOptions,
) -> dict[str, float]:
    """Fit the regression, and return its out-of-fold EER for each augmentation that has views of both classes."""
    kernel_ridge = model.projector.likeness
    assert kernel_ridge is not None
    device = model.device
    features = sample.features.to(device)
    is_real = window_is_real[sample.window_indices]
    folds = window_folds[sample.window_indices]
    sample_weight = np.ones(len(is_real))
    if options.balance_classes:
        class_frequencies = np.where(is_real, is_real.mean(), 1 - is_real.mean())
        sample_weight = 1 / (2 * class_frequencies)

    if not options.init_from:
        _, augmentation_ids = np.unique(sample.augmentation_names, return_inverse=True)
        strata = 2 * augmentation_ids + is_real
        kernel_ridge.select_centers(features, torch.from_numpy(strata).to(device))
        model.config.prototypes = len(kernel_ridge.prototypes)
    out_of_fold_scores = kernel_ridge.fit(
        features,
        torch.from_numpy(is_real).to(device),
        torch.from_numpy(sample_weight.astype(np.float32)).to(device),
        torch.from_numpy(folds).to(device),
    )
    scores = out_of_fold_scores.cpu().numpy()

    eer_by_augmentation = {}
    for name in (NO_AUGMENTATION, *options.augment):
        is_selected = sample.augmentation_names == name
        real_scores = scores[is_selected & is_real]
        fake_scores = scores[is_selected & ~is_real]
        if len(real_scores) and len(fake_scores):
            eer_by_augmentation[name] = compute_eer(real_scores, fake_scores)
    summary = ", ".join(f"{name} {eer:.1%}" for name, eer in eer_by_augmentation.items())
    logger.info("Kernel ridge regression alone, on held-out folds of the training split: EER %s.", summary)
    return eer_by_augmentation


def _shuffle_class_indices(is_real: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the real items and of the fake items, each in random order."""
    return rng.permutation(np.flatnonzero(is_real)), rng.permutation(np.flatnonzero(~is_real))


def _has_space_for_encoder_cache(model: AllmModel, options: AudioLLMOptions, view_count: int, cache_root: Path) -> bool:
    """Check the estimated size of the encoder cache against its limit, and warn if that disables the cache."""
    tokens_per_window = options.window_seconds * model.encoder.frames_per_second / model.config.frames_per_token
    bytes_per_token = model.projector.centre.nbytes
    cache_bytes = view_count * max(1, tokens_per_window) * bytes_per_token
    has_space = cache_bytes < compute_cache_limit(cache_root)
    if model.config.encoder_digest and not has_space:
        logger.warning(
            "The encoder's output would take %.0f GB, so it is computed in each epoch, not cached.", cache_bytes / 1e9
        )
    return has_space


def _log_training_size(model: AllmModel, windows: WindowDataset) -> None:
    trainable_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info(
        "Training %.1fM of %.1fM parameters in %s on %d real and %d fake windows.",
        trainable_count / 1e6,
        model.num_parameters() / 1e6,
        str(model.compute_dtype).removeprefix("torch."),
        windows.is_real.sum(),
        (~windows.is_real).sum(),
    )
