"""SpeechTokenizer (Zhang et al., ICLR 2024), `fnlp/SpeechTokenizer`: EnCodec's encoder with a bidirectional LSTM."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EncodecConfig
from transformers.models.encodec.modeling_encodec import EncodecConv1d, EncodecEncoder
from transformers.utils import cached_file

from allm.audio.constants import SAMPLING_RATE
from allm.encoders.base import EncoderSpec
from allm.encoders.codec import CodecEncoder, validate_num_codebooks
from allm.utils.pretrained import check_missing_keys, load_model_json

ARCHITECTURE_KEYS = ("n_filters", "strides", "dimension", "lstm_layers", "codebook_size")
CHECKPOINT_KEY_MAPPING = {  # substring replacements, applied in order
    "encoder.model.": "network.layers.",
    "conv.conv.": "conv.",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
    "quantizer.vq.layers.": "books.",
    "._codebook.embed": "",
}


class BidirectionalLstm(nn.Module):
    """A bidirectional LSTM with a residual connection: (batch, hidden_size, frames) to twice `hidden_size`."""

    def __init__(self, hidden_size: int, num_layers: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(hidden_size, hidden_size, num_layers, bidirectional=True)

    def forward(self, hidden_states: Tensor) -> Tensor:
        lstm_output, _ = self.lstm(hidden_states.permute(2, 0, 1))
        return lstm_output.permute(1, 2, 0) + hidden_states.repeat(1, 2, 1)


class SpeechTokenizerEncoder(CodecEncoder):
    """SpeechTokenizer's encoder and residual vector quantizer."""

    config_files = ("config.json", "speechtokenizer_hubert_avg/config.json")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        num_filters = settings["n_filters"]
        strides = settings["strides"]
        self.width = settings["dimension"]
        self.frames_per_second = SAMPLING_RATE / math.prod(strides)
        config = EncodecConfig(
            num_filters=num_filters, hidden_size=self.width, upsampling_ratios=strides, use_causal_conv=False
        )
        lstm_size = num_filters * 2 ** len(strides)
        with torch.device("cpu"):
            self.network = EncodecEncoder(config)
            self.network.layers[-3] = BidirectionalLstm(lstm_size, settings["lstm_layers"])
            self.network.layers[-1] = EncodecConv1d(config, 2 * lstm_size, self.width, config.last_kernel_size)
        _convert_buffers_to_attributes(self.network)
        self.books = nn.ParameterList(
            torch.zeros(settings["codebook_size"], self.width) for _ in range(settings["codebooks"])
        )

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return {*ARCHITECTURE_KEYS, "n_q"} <= config.keys()

    @classmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> SpeechTokenizerEncoder:
        validate_num_codebooks(request, config["n_q"])
        architecture = {key: config[key] for key in ARCHITECTURE_KEYS}
        encoder = cls({**architecture, "codebooks": request.num_codebooks})
        config_file = next(filename for filename in cls.config_files if load_model_json(request.name, filename))
        checkpoint_path = cached_file(request.name, config_file.replace("config.json", "SpeechTokenizer.pt"))
        checkpoint = torch.load(checkpoint_path, "cpu", weights_only=True)
        state_dict = {_rename_checkpoint_key(key): tensor for key, tensor in checkpoint.items()}
        check_missing_keys(request.name, encoder.load_state_dict(state_dict, strict=False).missing_keys)
        return encoder

    def encode_waveform(self, waveform: Tensor) -> Tensor:
        latents = self.network(waveform[None, None])[0].T
        quantized = torch.zeros_like(latents)
        for codebook in self.books:
            nearest_indices = torch.cdist(latents.detach() - quantized, codebook).argmin(dim=1)
            quantized = quantized + codebook[nearest_indices]
        return quantized + (latents - latents.detach())  # straight-through estimator

    def unfreeze(self) -> None:
        self.network.requires_grad_(True)


def _convert_buffers_to_attributes(network: nn.Module) -> None:
    """Unregister the buffers of `network`. They hold integer strides and paddings, which loading would make floats."""
    for module in network.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            delattr(module, name)
            setattr(module, name, buffer.clone())


def _rename_checkpoint_key(key: str) -> str:
    for checkpoint_substring, module_substring in CHECKPOINT_KEY_MAPPING.items():
        key = key.replace(checkpoint_substring, module_substring)
    return key
