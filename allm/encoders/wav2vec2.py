"""wav2vec2 and XLS-R, `facebook/wav2vec2-*`. LayerDrop, SpecAugment and attention dropout are not applied.

The convolutional feature encoder matches that of transformers, but uses a channels-last layout, which avoids copies.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Wav2Vec2Model

from allm.audio.constants import SAMPLING_RATE
from allm.encoders.base import EncoderSpec, LayeredEncoder
from allm.nn.attention import ATTENTION_IMPLEMENTATION
from allm.utils.pretrained import load_model_json, load_pretrained_strict, serialize_config


class Wav2Vec2Encoder(LayeredEncoder):
    """The feature encoder and transformer of wav2vec2."""

    model_class: ClassVar[type[PreTrainedModel]] = Wav2Vec2Model
    num_layers_key = "num_hidden_layers"

    def __init__(self, settings: dict[str, Any], model: PreTrainedModel | None = None) -> None:
        super().__init__(settings)
        self.model = model or self.model_class(self.model_class.config_class(**settings["config"]))
        if self.model._supports_sdpa:
            self.model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        self.model.feature_extractor.requires_grad_(False)
        # `embed_inputs` pads explicitly, which halves the time of this convolution on a CPU.
        self.model.encoder.pos_conv_embed.conv.padding = (0,)
        self.width = self.model.config.hidden_size
        self.num_layers = len(self.get_layers())
        self.frames_per_second = SAMPLING_RATE / self.model.config.inputs_to_logits_ratio

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == cls.model_class.config_class.model_type

    @classmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> Wav2Vec2Encoder:
        model = load_pretrained_strict(
            cls.model_class,
            request.name,
            num_hidden_layers=request.resolve_num_layers(config["num_hidden_layers"]),
            mask_time_prob=0.0,
            mask_feature_prob=0.0,
            attention_dropout=0.0,
            add_adapter=False,
            dtype=torch.float32,
        )
        do_normalize = load_model_json(request.name, "preprocessor_config.json").get("do_normalize", True)
        return cls({"config": serialize_config(model.config), "normalise": do_normalize}, model)

    def embed_inputs(self, waveform: Tensor) -> Tensor:
        if self.settings["normalise"]:
            waveform = (waveform - waveform.mean()) / (waveform.var(correction=0) + 1e-7).sqrt()
        hidden_states, _ = self.model.feature_projection(self._extract_conv_features(waveform)[None])
        padding = self.model.config.num_conv_pos_embeddings // 2
        padded = nn.functional.pad(hidden_states, (0, 0, padding, padding))
        hidden_states = hidden_states.float() + self.model.encoder.pos_conv_embed(padded)
        if not self.model.config.do_stable_layer_norm:
            hidden_states = self.model.encoder.layer_norm(hidden_states)
        return self.model.encoder.dropout(hidden_states)[0]

    def get_layers(self) -> nn.ModuleList:
        return self.model.encoder.layers

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        if self.model.config.do_stable_layer_norm:
            return self.model.encoder.layer_norm(hidden_states)
        return hidden_states

    def unfreeze(self) -> None:
        """Enable gradients except in the convolutional feature encoder, as wav2vec2's fine-tuning recipe does."""
        super().unfreeze()
        self.model.feature_extractor.requires_grad_(False)

    def _extract_conv_features(self, waveform: Tensor) -> Tensor:
        """Return the output of the convolutional feature encoder, of shape (frames, channels)."""
        hidden_states = waveform
        for index, layer in enumerate(self.model.feature_extractor.conv_layers):
            if index == 0:
                hidden_states = _apply_input_convolution(layer.conv, layer.layer_norm, hidden_states)
            else:
                hidden_states = _apply_channels_last_convolution(layer.conv, hidden_states)
            if self.model.config.feat_extract_norm == "layer":
                hidden_states = layer.layer_norm(hidden_states)
            hidden_states = layer.activation(hidden_states)
        return hidden_states


def _apply_input_convolution(conv: nn.Conv1d, norm: nn.Module, waveform: Tensor) -> Tensor:
    """Compute the first convolution as one matrix product, with output shape (steps, channels).

    If `norm` is a group norm, it is folded into the weights: the variance of each channel over time follows from the
    covariance of the patches. Any other `norm` is left to the caller.
    """
    weight = conv.weight[:, 0]
    bias = conv.bias
    patches = waveform.unfold(0, conv.kernel_size[0], conv.stride[0])
    if isinstance(norm, nn.GroupNorm):
        # float64 avoids catastrophic cancellation in the variance of high-pass channels.
        patches = patches.double()
        weight = weight.double()
        patches = patches - patches.mean(dim=0)
        covariance = patches.T @ patches / len(patches)
        variance = (weight @ covariance * weight).sum(dim=1)
        scale = norm.weight * (variance + norm.eps).rsqrt()
        weight = weight * scale[:, None]
        bias = norm.bias
    return nn.functional.linear(patches.float().contiguous(), weight.float(), bias)


def _apply_channels_last_convolution(conv: nn.Conv1d, hidden_states: Tensor) -> Tensor:
    """Apply `conv` to (steps, channels) input through `conv2d`, since `conv1d` has no channels-last kernels."""
    inputs = hidden_states[None, None].permute(0, 3, 1, 2)
    outputs = nn.functional.conv2d(inputs, conv.weight[:, :, None], conv.bias, (1, *conv.stride))
    return outputs[0, :, 0].T
