"""Model inputs for windows, computed once and then read from the feature cache."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature

from allm.audio.hum_removal import remove_hum
from allm.grounding.feature_sets import FEATURE_SETS, FeatureValues
from allm.model.frame_pooling import pool_frames
from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor
from allm.storage.feature_cache import FeatureCache, create_cache_root, get_code_dependencies
from allm.utils.distributed import thread_map


class CachedFeatureExtractor:
    """Extracts features through the on-disk cache. It holds no model, so data loader workers can copy it.

    Args:
        processor: The model's processor.
        cache_dir: The cache directory, or None for the default.
    """

    def __init__(self, processor: AllmProcessor, cache_dir: str | None) -> None:
        self.processor = processor
        self.cache_root = create_cache_root(cache_dir)
        self.acoustic_caches = {
            name: FeatureCache(self.cache_root, name, *FEATURE_SETS[name].cache_key_parts)
            for name in processor.feature_extractors
        }
        self.encoder_cache: FeatureCache | None = None

    def enable_encoder_cache(self, model: AllmModel) -> None:
        """Also cache the output of the model's encoder, if the encoder is frozen."""
        config = model.config
        if not config.encoder_digest:
            return
        key_parts = [*get_code_dependencies(model.encoder), pool_frames]
        if config.artefact_widths:
            key_parts.append(remove_hum)
        key_parts += [config.encoder_digest, config.frames_per_token, model.compute_dtype]
        self.encoder_cache = FeatureCache(self.cache_root, "encoder", *key_parts)

    def extract_features(
        self, waveform: np.ndarray, write_cache: bool = False, skipped_set: str | None = None
    ) -> FeatureValues:
        """Return the acoustic features of a window, from the cache if it has them.

        Args:
            waveform: The 16 kHz window.
            write_cache: Add newly computed features to the cache.
            skipped_set: The name of a feature set to omit.
        """
        feature_values = {}
        for name, extractor in self.processor.feature_extractors.items():
            if name == skipped_set:
                continue
            cache = self.acoustic_caches[name]
            values = cache.get(waveform)
            if values is None:
                values = extractor(waveform)
                if write_cache:
                    cache.put(waveform, values)
            feature_values[name] = values
        return feature_values

    @torch.no_grad()
    def encode_audio(self, model: AllmModel, waveforms: list[np.ndarray]) -> list[np.ndarray]:
        """Return `model.encode_audio` of each window, through the encoder cache if it is enabled."""

        def encode_batch(batch: list[np.ndarray]) -> list[np.ndarray]:
            tensors = [torch.from_numpy(waveform).to(model.device) for waveform in batch]
            return [features.cpu().numpy() for features in model.encode_audio(tensors)]

        if self.encoder_cache:
            return self.encoder_cache.get_or_compute(encode_batch, waveforms)
        return encode_batch(waveforms)

    def build_inputs(self, waveforms: list[np.ndarray], write_cache: bool = False) -> BatchFeature:
        """Return model inputs that hold encoder features if all of them are cached, and waveforms otherwise."""
        audio = waveforms
        if self.encoder_cache:
            cache_entries = [self.encoder_cache.get(waveform) for waveform in waveforms]
            encoder_features = [entry for entry in cache_entries if entry is not None]
            if len(encoder_features) == len(waveforms):
                audio = encoder_features
        feature_values = thread_map(partial(self.extract_features, write_cache=write_cache), waveforms)
        return self.processor.collate_batch(audio, list(feature_values))


@dataclass
class AudioCollator:
    """Collates `(waveform, is_real)` or `(waveform, is_real, fold)` items into model inputs with `labels`.

    Attributes:
        extractor: The source of the features.
        write_cache: Cache acoustic features. This is useless with online augmentation, where no waveform recurs.
    """

    extractor: CachedFeatureExtractor
    write_cache: bool = False

    def __call__(self, items: list[tuple[Any, ...]]) -> dict[str, Tensor]:
        waveforms, labels, *optional_columns = zip(*items, strict=True)
        batch = dict(self.extractor.build_inputs(list(waveforms), self.write_cache))
        batch["labels"] = torch.tensor(labels).long()
        if optional_columns:
            batch["folds"] = torch.tensor(optional_columns[0]).long()
        return batch
