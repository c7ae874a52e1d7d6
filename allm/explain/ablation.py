"""Scoring of a window with some of its inputs replaced by typical values."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from transformers import BatchFeature

from allm.explain.features import AcousticFeature, ablate_features, list_acoustic_features
from allm.grounding.feature_sets import FeatureValues
from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor
from allm.nn.upcast import upcast_linear_layers
from allm.scoring.calibration import Calibration
from allm.utils.distributed import thread_map

MIN_EFFECT = 0.1  # the smallest effect that is cited, in calibrated score
VERDICT_SIGNS = {"real": 1, "fake": -1}


class EncodedWindow(NamedTuple):
    """The (num_tokens, feature_dim) encoder features and the acoustic features of one window."""

    encoder_features: np.ndarray
    feature_values: FeatureValues


class Attribution(NamedTuple):
    """A feature, its value, and its effect: the calibrated score minus the score with the feature ablated."""

    feature: AcousticFeature
    value: float
    effect: float


class AblationScorer:
    """Scores modified windows in float32. It does not modify `model`.

    Args:
        model: The audio LLM.
        processor: The model's processor.
        calibration: Converts raw scores to the scale on which effects are reported.
        batch_size: The maximum number of windows per forward pass.
    """

    def __init__(self, model: AllmModel, processor: AllmProcessor, calibration: Calibration, batch_size: int) -> None:
        self.model = model
        self.processor = processor
        self.calibration = calibration
        self.batch_size = batch_size
        self.float32_model = _upcast_model(model)  # bfloat16 rounding alone can move a score by `MIN_EFFECT`
        self.features = list_acoustic_features(processor)

    @torch.no_grad()
    def encode_windows(self, waveforms: Sequence[np.ndarray]) -> list[EncodedWindow]:
        """Extract the encoder features and the acoustic features of 16 kHz windows."""
        all_feature_values = list(thread_map(self.processor.extract_features, waveforms))
        windows = []
        for waveform, feature_values in zip(waveforms, all_feature_values, strict=True):
            (encoder_features,) = self.model.encode_audio([torch.from_numpy(waveform).to(self.model.device)])
            windows.append(EncodedWindow(encoder_features.cpu().numpy(), feature_values))
        return windows

    @torch.no_grad()
    def score_windows(self, windows: Sequence[EncodedWindow]) -> list[float]:
        """Return the calibrated score of each window."""
        batches = batched(windows, self.batch_size, strict=False)
        raw_scores = torch.cat([self.float32_model(**self.collate_windows(batch)).scores for batch in batches])
        return (self.calibration.scale * raw_scores + self.calibration.offset).tolist()

    def score_ablations(
        self, window: EncodedWindow, feature_groups: Sequence[Sequence[AcousticFeature]]
    ) -> list[float]:
        """Return the calibrated score of `window` with each of `feature_groups` ablated in turn."""
        return self.score_windows([self.ablate_window(window, features) for features in feature_groups])

    def ablate_window(
        self, window: EncodedWindow, features: Sequence[AcousticFeature], ablate_embedding: bool = False
    ) -> EncodedWindow:
        """Set `features` to their medians in real speech, and optionally the encoder output to its training mean."""
        encoder_features = window.encoder_features
        if ablate_embedding:
            encoder_features = np.tile(self.model.projector.centre.cpu().numpy(), (len(encoder_features), 1))
        return EncodedWindow(encoder_features, ablate_features(window.feature_values, features))

    def collate_windows(self, windows: Sequence[EncodedWindow]) -> BatchFeature:
        """Return the model's scoring inputs, on its device."""
        encoder_features = [window.encoder_features for window in windows]
        feature_values = [window.feature_values for window in windows]
        return self.processor.collate_batch(encoder_features, feature_values).to(self.model.device)


def _upcast_model(model: AllmModel) -> AllmModel:
    """Return a weight-sharing copy whose LLM computes in float32, so that a score does not depend on its batch."""
    excluded_modules = [model.encoder, model.projector]
    if model.llm:
        excluded_modules.append(model.llm.get_output_embeddings())
    float32_model = upcast_linear_layers(model, excluded_modules)
    float32_model.compute_dtype = torch.float32
    return float32_model
