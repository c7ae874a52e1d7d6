"""Whisper's encoder, `openai/whisper-*`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder as TransformersWhisperEncoder

from allm.encoders.base import EncoderSpec, LayeredEncoder
from allm.nn.attention import ATTENTION_IMPLEMENTATION
from allm.utils.pretrained import load_pretrained_strict, serialize_config

SAMPLES_PER_FRAME = 320


def compute_log_mel(waveform: Tensor, feature_extractor: WhisperFeatureExtractor) -> Tensor:
    """Return the (mel_bins, frames) output of `feature_extractor`, computed on the device of `waveform`."""
    fft_size = feature_extractor.n_fft
    with torch.autocast(waveform.device.type, enabled=False):
        window = torch.hann_window(fft_size, device=waveform.device)
        stft = torch.stft(waveform.float(), fft_size, feature_extractor.hop_length, window=window, return_complex=True)
        stft = stft[:, :-1]
        mel_filters = torch.from_numpy(feature_extractor.mel_filters.T).to(window)
        mel_power = mel_filters @ (stft.real**2 + stft.imag**2)
        log_mel = mel_power.clamp(min=1e-10).log10()
    return (log_mel.maximum(log_mel.max() - 8) + 4) / 4


class WhisperEncoder(LayeredEncoder):
    """Whisper's encoder. Unlike that of transformers, it pads the input to 30 s only if `settings["padded"]`."""

    num_layers_key = "encoder_layers"
    max_samples: int

    def __init__(self, settings: dict[str, Any], model: TransformersWhisperEncoder | None = None) -> None:
        super().__init__(settings)
        if model is None:
            config = WhisperConfig(**settings["config"], attn_implementation=ATTENTION_IMPLEMENTATION)
            model = TransformersWhisperEncoder(config)
        self.model = model
        self.width = model.config.d_model
        self.num_layers = len(model.layers)
        self.max_samples = model.config.max_source_positions * SAMPLES_PER_FRAME
        self.feature_extractor = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "whisper"

    @classmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> WhisperEncoder:
        model = load_pretrained_strict(
            TransformersWhisperEncoder,
            request.name,
            key_mapping={r"^(model\.)?encoder\.": ""},
            encoder_layers=request.resolve_num_layers(config["encoder_layers"]),
            dtype=torch.float32,
            attn_implementation=ATTENTION_IMPLEMENTATION,
        )
        return cls({"config": serialize_config(model.config), "padded": request.pad_whisper}, model)

    def embed_inputs(self, waveform: Tensor) -> Tensor:
        padded_length = self.max_samples if self.settings["padded"] else _count_frames(waveform) * SAMPLES_PER_FRAME
        padded = nn.functional.pad(waveform, (0, padded_length - len(waveform)))
        log_mel = compute_log_mel(padded, self.feature_extractor)
        hidden_states = nn.functional.gelu(self.model.conv1(log_mel[None]))
        hidden_states = nn.functional.gelu(self.model.conv2(hidden_states))[0].T
        position_ids = torch.arange(len(hidden_states), device=waveform.device)
        return hidden_states + self.model.embed_positions(position_ids)

    def get_layers(self) -> nn.ModuleList:
        return self.model.layers

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        return self.model.layer_norm(hidden_states)

    def count_output_frames(self, waveform: Tensor, num_embedded_frames: int) -> int:
        return _count_frames(waveform)

    def unfreeze(self) -> None:
        super().unfreeze()
        self.model.embed_positions.requires_grad_(False)


def _count_frames(waveform: Tensor) -> int:
    return math.ceil(len(waveform) / SAMPLES_PER_FRAME)
