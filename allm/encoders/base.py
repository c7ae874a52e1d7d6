"""The base class of all encoders, and the shared implementation of transformer encoders."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from allm.errors import AllmError


@dataclass(frozen=True)
class EncoderSpec:
    """The options that select a pretrained encoder.

    Attributes:
        name: A Hub id or a local directory.
        num_layers: The number of leading layers to keep, or None to keep all.
        pad_whisper: Whether Whisper pads each input to 30 s.
        num_codebooks: The number of leading codebooks that a codec uses.
    """

    name: str
    num_layers: int | None = None
    pad_whisper: bool = False
    num_codebooks: int = 4

    def resolve_num_layers(self, num_available_layers: int) -> int:
        """Return the number of layers to keep of a model that has `num_available_layers`."""
        return min(self.num_layers or num_available_layers, num_available_layers)


class Encoder(nn.Module, ABC):
    """Maps 16 kHz waveforms to frame embeddings. The output for a waveform must not depend on the rest of the batch.

    Attributes:
        config_files: The candidate paths of the config in a pretrained model. The first that exists is used.
        settings: The JSON-serializable description of the architecture, which is saved with the model.
        width: The size of a frame embedding.
        frames_per_second: The output frame rate.
        num_layers: The number of layers that `--encoder_mode weighted` can combine.
        max_samples: The maximum input length, or None if there is no limit.
    """

    config_files: ClassVar[tuple[str, ...]] = ("config.json",)
    width: int
    frames_per_second = 50.0
    num_layers = 0
    max_samples: int | None = None

    def __init__(self, settings: dict[str, Any]) -> None:
        """Build the architecture from `settings`. The initial weights are arbitrary."""
        super().__init__()
        self.settings = settings

    @classmethod
    @abstractmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Return whether a pretrained model with this `config` belongs to this family."""

    @classmethod
    @abstractmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> Encoder:
        """Load the pretrained model `request.name`, whose config is `config`, in float32."""

    @abstractmethod
    def forward(self, waveforms: list[Tensor], mix: Tensor | None = None) -> list[Tensor]:
        """Encode a batch of waveforms.

        Args:
            waveforms: Tensors of shape (samples,), which may differ in length.
            mix: Layer weights of shape (num_layer_weights,), for the input of the first layer and the output of each
                layer. If None, the output of the last layer is returned.

        Returns:
            One tensor of shape (frames, width) per waveform.
        """

    @property
    def num_layer_weights(self) -> int:
        """The length of the `mix` argument of `forward`."""
        return self.num_layers + 1

    def get_hidden_states(self, waveforms: list[Tensor]) -> list[Tensor]:
        """Return a tensor of shape (num_layers + 1, frames, width) per waveform.

        Index `n` holds the output that `forward` would give after `truncate_layers(n)`.
        """
        return [frames[None] for frames in self(waveforms)]

    def truncate_layers(self, num_layers: int) -> None:
        """Keep only the first `num_layers` layers."""
        self.num_layers = min(num_layers, self.num_layers)

    def unfreeze(self) -> None:
        """Enable gradients for the parameters that fine-tuning updates."""
        self.requires_grad_(True)

    def optimize_for_inference(self, dtype: torch.dtype) -> Self:
        """Fold weight norm into the weights, and cast them to `dtype` once instead of in every autocast call."""
        for module in list(self.modules()):
            if parametrize.is_parametrized(module, "weight"):
                parametrize.remove_parametrizations(module, "weight")
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
                module.to(dtype)
        return self.eval().requires_grad_(False)

    def validate_mode(self, mode: str) -> None:
        """Raise `AllmError` if this encoder does not support the `--encoder_mode` value `mode`."""
        if mode == "weighted" and not self.num_layers:
            raise AllmError(
                "This encoder has no layers to weight, which --encoder_mode weighted requires. "
                "Use --encoder_mode frozen or finetune."
            )


class LayeredEncoder(Encoder):
    """An encoder that consists of an input embedding and a stack of transformer layers.

    `embed_inputs` processes one waveform at a time, because padding would change its normalization and boundary
    frames. The layers process the padded batch with an attention mask, which is exact.

    Attributes:
        num_layers_key: The key of the layer count in `settings["config"]`.
    """

    num_layers_key: ClassVar[str]

    @abstractmethod
    def embed_inputs(self, waveform: Tensor) -> Tensor:
        """Return the input of the first layer, of shape (frames, width)."""

    @abstractmethod
    def get_layers(self) -> nn.ModuleList:
        """Return the transformer layers."""

    def iter_hidden_states(self, hidden_states: Tensor, frame_mask: Tensor | None) -> Iterator[Tensor]:
        """Yield the output of each layer.

        Args:
            hidden_states: The input of the first layer, of shape (batch, frames, width).
            frame_mask: A (batch, frames) mask that is false at padding, or None if there is no padding.
        """
        attention_mask = None if frame_mask is None else frame_mask[:, None, None]
        for layer in self.get_layers():
            hidden_states = layer(hidden_states, attention_mask)
            yield hidden_states

    def apply_final_norm(self, hidden_states: Tensor) -> Tensor:
        """Apply the normalization that follows the last layer. The default is the identity."""
        return hidden_states

    def count_output_frames(self, waveform: Tensor, num_embedded_frames: int) -> int:
        """Return how many of the frames from `embed_inputs` cover `waveform`. The rest are dropped from the output."""
        return num_embedded_frames

    def forward(self, waveforms: list[Tensor], mix: Tensor | None = None) -> list[Tensor]:
        layer_outputs, frame_counts = self._encode_batch(waveforms)
        if mix is None:
            last_output = deque(layer_outputs, maxlen=1)[0]  # frees each earlier output as soon as possible
            batch_frames = self.apply_final_norm(last_output)
        else:
            # Layer outputs differ in scale by orders of magnitude, so each is normalized before it is weighted.
            normalized_outputs = (nn.functional.layer_norm(output, (self.width,)) for output in layer_outputs)
            weighted_outputs = map(torch.mul, mix, normalized_outputs, strict=False)
            batch_frames = reduce(torch.add, weighted_outputs)
        return [frames[:num_frames] for frames, num_frames in zip(batch_frames, frame_counts, strict=True)]

    def get_hidden_states(self, waveforms: list[Tensor]) -> list[Tensor]:
        layer_outputs, frame_counts = self._encode_batch(waveforms)
        batch_states = torch.stack([self.apply_final_norm(output) for output in layer_outputs], dim=1)
        return [states[:, :num_frames] for states, num_frames in zip(batch_states, frame_counts, strict=True)]

    def truncate_layers(self, num_layers: int) -> None:
        super().truncate_layers(num_layers)
        del self.get_layers()[self.num_layers :]
        self.settings["config"][self.num_layers_key] = self.num_layers

    def _encode_batch(self, waveforms: list[Tensor]) -> tuple[Iterator[Tensor], list[int]]:
        """Return an iterator over the padded embeddings and each layer's output, and each waveform's frame count."""
        embeddings = [self.embed_inputs(waveform).float() for waveform in waveforms]
        lengths = [len(embedding) for embedding in embeddings]
        hidden_states = pad_sequence(embeddings, batch_first=True)
        is_valid_frame = torch.arange(hidden_states.shape[1]) < torch.tensor(lengths)[:, None]
        frame_mask = None if is_valid_frame.all() else is_valid_frame.to(hidden_states.device)
        layer_outputs = chain([hidden_states], self.iter_hidden_states(hidden_states, frame_mask))
        return layer_outputs, list(map(self.count_output_frames, waveforms, lengths, strict=True))
