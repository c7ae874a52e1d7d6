"""The `cnn-lstm` and `mfaan` detectors."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors.torch import load_file
lazy from datasets import DatasetDict
lazy from transformers import TrainingArguments

from allm.baselines.spectral.features import extract_features
from allm.baselines.spectral.networks import WEIGHTS_FILE_NAME, SpectralNetwork, build_cnn_lstm, build_mfaan
from allm.baselines.spectral.options import CnnLstmOptions, MfaanOptions, SpectralOptions
from allm.detector import WindowDetector
from allm.utils.devices import resolve_device, resolve_inference_dtype
from allm.utils.error_handling import wrap_model_read_errors
lazy from allm.baselines.spectral.training import train_network


class SpectralDetector(WindowDetector):
    """Scores each window with a `SpectralNetwork`. A subclass defines `Options` and `build_network`."""

    training_defaults: ClassVar[dict[str, Any]] = {
        "num_train_epochs": 15,
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 16,
    }

    @classmethod
    @abstractmethod
    def build_network(cls, options: Any) -> SpectralNetwork:
        """Build the network with random weights, from an instance of `cls.Options`."""

    @classmethod
    def fit(cls, data: DatasetDict, options: SpectralOptions, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Train a new network, and save its weights to `folder`."""
        return train_network(cls.build_network(options), data, options, args, folder)

    def restore(self, device: str, dtype: str) -> None:
        """Build the network and load its saved weights."""
        self.model = self.build_network(self.options)
        self.device = resolve_device(device)
        self.model.autocast_dtype = resolve_inference_dtype(dtype, self.options.dtype, self.device)
        with wrap_model_read_errors(self.folder):
            self.model.load_state_dict(load_file(self.folder / WEIGHTS_FILE_NAME))
        self.model.to(self.device).eval()
        self.windowing = self.options.windowing
        self.batch_size = 8 if self.device.type == "cpu" else 64

    @torch.inference_mode()
    def score_windows(self, waveforms: list[np.ndarray]) -> list[float]:
        """Return the network's log odds of real for each waveform."""
        features = extract_features(waveforms, self.options).to(self.device)
        return self.model(features)["scores"].tolist()


class CnnLstmDetector(SpectralDetector):
    """The CNN-LSTM of Asuai et al. (2025): 2-D convolutions, followed by an LSTM over time."""

    Options = CnnLstmOptions

    @classmethod
    def build_network(cls, options: CnnLstmOptions) -> SpectralNetwork:
        """Build a CNN-LSTM with random weights."""
        return build_cnn_lstm(options)


class MfaanDetector(SpectralDetector):
    """The Multi-Feature Audio Authenticity Network: one 1-D convolutional branch per feature, and a dense head."""

    Options = MfaanOptions

    @classmethod
    def build_network(cls, options: MfaanOptions) -> SpectralNetwork:
        """Build an MFAAN with random weights."""
        return build_mfaan(options)
