"""The audio tower of Qwen2.5-Omni. Its output frames are already in the embedding space of that model's LLM."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import WhisperFeatureExtractor

# Lazy because the registry imports every family to identify a model, and this module is slow to import.
lazy from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniAudioEncoder

from allm.encoders.base import Encoder, EncoderSpec
from allm.encoders.whisper import compute_log_mel
from allm.nn.attention import ATTENTION_IMPLEMENTATION
from allm.utils.pretrained import load_pretrained_strict, serialize_config


def get_thinker_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the config of the thinker (audio tower and LLM), or None if `config` is not of Qwen2.5-Omni."""
    match config.get("model_type"):
        case "qwen2_5_omni":
            return config.get("thinker_config")
        case "qwen2_5_omni_thinker":
            return config
        case _:
            return None


class QwenOmniEncoder(Encoder):
    """The audio tower, loaded from a full Qwen2.5-Omni checkpoint or from a thinker checkpoint."""

    frames_per_second = 25.0

    def __init__(self, settings: dict[str, Any], model: Qwen2_5OmniAudioEncoder | None = None) -> None:
        super().__init__(settings)
        self.model = model or Qwen2_5OmniAudioEncoder(Qwen2_5OmniAudioEncoder.config_class(**settings["config"]))
        self.model.config._attn_implementation = ATTENTION_IMPLEMENTATION
        self.width = self.model.config.output_dim
        self.feature_extractor = WhisperFeatureExtractor(feature_size=self.model.config.num_mel_bins)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return get_thinker_config(config) is not None

    @classmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> QwenOmniEncoder:
        thinker_config = get_thinker_config(config) or {}
        audio_config = Qwen2_5OmniAudioEncoder.config_class(**thinker_config["audio_config"])
        audio_config.encoder_layers = request.resolve_num_layers(audio_config.encoder_layers)
        model = load_pretrained_strict(
            Qwen2_5OmniAudioEncoder,
            request.name,
            config=audio_config,
            key_mapping={r"^(thinker\.)?(model\.)?audio_tower\.": ""},
            dtype=torch.float32,
        )
        return cls({"config": serialize_config(model.config)}, model)

    def forward(self, waveforms: list[Tensor], mix: Tensor | None = None) -> list[Tensor]:
        log_mels = [self._compute_log_mel(waveform) for waveform in waveforms]
        input_lengths = torch.tensor([log_mel.shape[1] for log_mel in log_mels], device=waveforms[0].device)
        packed_frames = self.model(torch.cat(log_mels, dim=1), feature_lens=input_lengths).last_hidden_state
        _, output_lengths = self.model._get_feat_extract_output_lengths(input_lengths)
        return list(packed_frames.split(output_lengths.tolist()))

    def unfreeze(self) -> None:
        super().unfreeze()
        self.model.audio_bos_eos_token.requires_grad_(False)  # `forward` does not use it

    def _compute_log_mel(self, waveform: Tensor) -> Tensor:
        """Return log-mel features of shape (mel_bins, frames). The end is zero-padded, as Qwen's processor does."""
        num_frames = math.ceil(len(waveform) / self.feature_extractor.hop_length)
        padded = nn.functional.pad(waveform, (0, self.feature_extractor.n_fft))
        return compute_log_mel(padded, self.feature_extractor)[:, :num_frames]
