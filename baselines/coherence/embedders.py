"""Models that compute one embedding per window: MS-CLAP, LAION-CLAP, or any `allm.encoders` encoder.

Submodule and buffer names are keys in the saved weights.
"""

import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from transformers import ClapAudioConfig, ClapAudioModel, ClapAudioModelWithProjection, ClapFeatureExtractor

from allm.audio.constants import SAMPLING_RATE
from allm.audio.spectral import compute_power_spectrogram, power_to_db
from allm.baselines.coherence.htsat import optimize_htsat
from allm.encoders import Encoder, EncoderSpec, load_encoder
from allm.encoders.registry import build_encoder
from allm.utils.paths import expand_path
from allm.utils.pretrained import (
    check_missing_keys,
    load_model_json,
    load_pretrained_strict,
    serialize_config,
    wrap_download_errors,
)

MSCLAP_REPOSITORY = "microsoft/msclap"
MSCLAP_FILE_NAME = "CLAP_weights_2023.pth"
MSCLAP_CONFIG = {"patch_embeds_hidden_size": 96, "depths": [2, 2, 6, 2], "num_attention_heads": [4, 8, 16, 32]}
# Regex substitutions, applied in order, from the published checkpoint's keys to those of `MsClapEmbedder`.
MSCLAP_KEY_SUBSTITUTIONS = {
    r"^base\.htsat\.logmel_extractor\.melW": "filters",
    r"^base\.htsat\.": "model.audio_encoder.",
    r"^projection\.": "",
    r"\.bn0\.": ".batch_norm.",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.attn\.proj\.": ".attention.output.dense.",
    r"\.attn\.": ".attention.self.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}


class Embedder(nn.Module, ABC):
    """Maps waveforms of shape (batch, samples) at `sampling_rate` to (batch, embedding_size).

    Args:
        settings: The JSON-serializable configuration, which is saved with the detector.
    """

    sampling_rate = 48_000
    cpu_batch_size = 2  # with a larger batch, HTSAT's activations exceed the CPU cache

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings

    @abstractmethod
    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        """Convert the module in place to run under autocast with `dtype`. It can no longer be saved."""


class MsClapEmbedder(Embedder):
    """The audio encoder of MS-CLAP 2023. It was trained at 44.1 kHz, but gets 48 kHz input, as in the paper."""

    INPUT_SAMPLES = 7 * 48_000
    FFT_SIZE = 1024
    HOP_SAMPLES = 320
    CROP_FRAMES = 689
    CROP_START_FRAMES = (0, 344)

    filters: Tensor  # the mel filterbank, (frequency bins, mel bands)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.model = ClapAudioModel(ClapAudioConfig(**settings["config"]))
        self.register_buffer("filters", torch.zeros(513, 64))
        self.linear1 = nn.Linear(self.model.config.hidden_size, 1024, bias=False)
        self.linear2 = nn.Linear(1024, 1024, bias=False)
        self.layer_norm = nn.LayerNorm(1024)

    @classmethod
    def from_checkpoint(cls, path: Path) -> MsClapEmbedder:
        """Load the published `.pth` file, without executing pickled code."""
        state_dict = _convert_msclap_state_dict(torch.load(path, "cpu", weights_only=True)["model"])
        embedder = cls({"config": serialize_config(ClapAudioConfig(**MSCLAP_CONFIG))})
        check_missing_keys(path, embedder.state_dict().keys() - state_dict.keys())
        embedder.load_state_dict(state_dict, strict=False)  # the checkpoint also has an unused audio tagging head
        return embedder

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        optimize_htsat(self.model, dtype)

    def forward(self, waveforms: Tensor) -> Tensor:
        repeat_count = math.ceil(self.INPUT_SAMPLES / waveforms.shape[1])
        waveforms = waveforms.repeat(1, repeat_count)[:, : self.INPUT_SAMPLES]
        log_mel = _compute_log_mel(waveforms, self.FFT_SIZE, self.HOP_SAMPLES, self.filters)
        crops = torch.cat([log_mel[:, :, start : start + self.CROP_FRAMES] for start in self.CROP_START_FRAMES])
        crop_embeddings = self.model(crops).pooler_output.float()
        pooled = crop_embeddings.unflatten(0, (len(self.CROP_START_FRAMES), -1)).mean(0)
        with torch.autocast(waveforms.device.type, enabled=False):
            projected = self.linear1(pooled)
            return self.layer_norm(projected + self.linear2(nn.functional.gelu(projected)))


class LaionClapEmbedder(Embedder):
    """`laion/clap-htsat-*` or `laion/larger_clap_*`, with the short-clip preprocessing of `ClapFeatureExtractor`."""

    filters: Tensor  # the mel filterbank, (frequency bins, mel bands)

    def __init__(self, settings: dict[str, Any], model: ClapAudioModelWithProjection | None = None) -> None:
        super().__init__(settings)
        self.model = model or ClapAudioModelWithProjection(ClapAudioConfig(**settings["config"]))
        extractor = ClapFeatureExtractor(**settings["extractor"])
        self.feature_extractor = extractor
        self.sampling_rate = extractor.sampling_rate
        self.num_input_channels = 4 if self.model.config.enable_fusion else 1
        filters = extractor.mel_filters if extractor.truncation == "fusion" else extractor.mel_filters_slaney
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)

    @classmethod
    def from_pretrained(cls, name: str) -> LaionClapEmbedder:
        """Load the audio tower from a Hub id or a directory."""
        model = load_pretrained_strict(ClapAudioModelWithProjection, name, dtype=torch.float32)
        extractor_config = ClapFeatureExtractor.from_pretrained(name).to_dict()
        return cls({"config": serialize_config(model.config), "extractor": extractor_config}, model)

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        optimize_htsat(self.model.audio_model, dtype)

    def forward(self, waveforms: Tensor) -> Tensor:
        extractor = self.feature_extractor
        waveforms = self._pad_waveforms(waveforms)
        log_mel = _compute_log_mel(waveforms, extractor.fft_window_size, extractor.hop_length, self.filters)
        input_features = log_mel.expand(-1, self.num_input_channels, -1, -1)
        # `ClapFeatureExtractor` sets `is_longer` for one random clip per batch, which would make embeddings depend on
        # the batch.
        is_longer = torch.zeros(len(waveforms), 1, dtype=torch.bool)
        pooled = self.model.audio_model(input_features, is_longer).pooler_output
        with torch.autocast(waveforms.device.type, enabled=False):
            return self.model.audio_projection(pooled.float())

    def _pad_waveforms(self, waveforms: Tensor) -> Tensor:
        """Extend `waveforms` to the model's input length, according to the feature extractor's `padding` mode."""
        input_samples = self.feature_extractor.nb_max_samples
        length_ratio = input_samples / waveforms.shape[1]
        repeat_counts = {"repeat": math.ceil(length_ratio), "repeatpad": math.floor(length_ratio)}
        waveforms = waveforms.repeat(1, repeat_counts.get(self.feature_extractor.padding, 1))[:, :input_samples]
        return nn.functional.pad(waveforms, (0, input_samples - waveforms.shape[1]))


class MeanPoolingEmbedder(Embedder):
    """The temporal mean of an encoder's output frames."""

    sampling_rate = SAMPLING_RATE
    cpu_batch_size = 16

    def __init__(self, settings: dict[str, Any], encoder: Encoder | None = None) -> None:
        super().__init__(settings)
        self.encoder = encoder or build_encoder(settings["family"], settings["settings"])

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        self.encoder.optimize_for_inference(dtype)

    def forward(self, waveforms: Tensor) -> Tensor:
        return torch.stack(self.encoder(list(waveforms))).float().mean(1)


EMBEDDER_CLASSES: dict[str, type[Embedder]] = {
    "msclap": MsClapEmbedder,
    "laion-clap": LaionClapEmbedder,
    "encoder": MeanPoolingEmbedder,
}


def build_embedder(family: str, settings: dict[str, Any]) -> Embedder:
    """Build an embedder with random weights. `family` is a key of `EMBEDDER_CLASSES`."""
    return EMBEDDER_CLASSES[family](settings)


def load_embedder(spec: EncoderSpec) -> tuple[str, Embedder]:
    """Load a pretrained embedder, and return its key in `EMBEDDER_CLASSES` with it."""
    path = expand_path(spec.name)
    with wrap_download_errors("--encoder", spec.name):
        for checkpoint_path in (path, path / MSCLAP_FILE_NAME):
            if checkpoint_path.is_file():
                return "msclap", MsClapEmbedder.from_checkpoint(checkpoint_path)
        if spec.name == MSCLAP_REPOSITORY:
            checkpoint_path = Path(hf_hub_download(MSCLAP_REPOSITORY, MSCLAP_FILE_NAME))
            return "msclap", MsClapEmbedder.from_checkpoint(checkpoint_path)
        if load_model_json(spec.name, "config.json").get("model_type") in ("clap", "clap_audio_model"):
            return "laion-clap", LaionClapEmbedder.from_pretrained(spec.name)
    encoder_family, encoder = load_encoder(spec)
    return "encoder", MeanPoolingEmbedder({"family": encoder_family, "settings": encoder.settings}, encoder)


def _convert_msclap_state_dict(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the audio encoder's tensors, and split each fused QKV projection into three."""
    state_dict = {}
    for checkpoint_key, tensor in checkpoint.items():
        if not checkpoint_key.startswith("audio_encoder."):
            continue
        key = checkpoint_key.removeprefix("audio_encoder.")
        for pattern, replacement in MSCLAP_KEY_SUBSTITUTIONS.items():
            key = re.sub(pattern, replacement, key)
        if ".qkv." in key:
            for projection_name, chunk in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                state_dict[key.replace("qkv", projection_name)] = chunk
        else:
            state_dict[key] = tensor
    return state_dict


def _compute_log_mel(waveforms: Tensor, fft_size: int, hop_samples: int, mel_filters: Tensor) -> Tensor:
    """Compute float32 mel spectrograms in decibels, with shape (batch, 1, frames, mel bands)."""
    with torch.autocast(waveforms.device.type, enabled=False):
        power = compute_power_spectrogram(waveforms, fft_size, hop_samples, torch.hann_window(fft_size), "reflect")
        return power_to_db(power @ mel_filters)[:, None]
