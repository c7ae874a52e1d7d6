"""The concatenation of several encoders, for `--encoder A B`."""

from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from allm.encoders.base import Encoder, EncoderSpec

CONCAT_FAMILY = "joined"  # saved as `encoder_family`


class ConcatEncoder(Encoder):
    """Concatenates the members' frames along the feature axis, at the highest frame rate among the members.

    The frames of a member with a lower frame rate are repeated. Each member has its own slice of the layer weights.
    In `get_hidden_states` and `truncate_layers`, a member with too few layers contributes its last layer.
    """

    def __init__(self, members: Sequence[tuple[str, Encoder]]) -> None:
        """Combine `members`, each a `(family, encoder)` pair."""
        member_settings = [{"family": family, "settings": encoder.settings} for family, encoder in members]
        super().__init__({"members": member_settings})
        encoders = [encoder for _, encoder in members]
        self.members = cast(Sequence[Encoder], nn.ModuleList(encoders))
        self.width = sum(encoder.width for encoder in encoders)
        self.num_layers = max(encoder.num_layers for encoder in encoders)
        self.frames_per_second = max(encoder.frames_per_second for encoder in encoders)
        self.max_samples = min((encoder.max_samples for encoder in encoders if encoder.max_samples), default=None)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return False

    @classmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> Encoder:
        raise TypeError("ConcatEncoder has no pretrained checkpoint. Pass one EncoderSpec per member to load_encoder.")

    @property
    def num_layer_weights(self) -> int:
        return sum(member.num_layer_weights for member in self.members)

    def forward(self, waveforms: list[Tensor], mix: Tensor | None = None) -> list[Tensor]:
        if mix is None:
            return self._concatenate_outputs([member(waveforms) for member in self.members])
        member_weights = mix.split([member.num_layer_weights for member in self.members])
        member_outputs = []
        for member, layer_weights in zip(self.members, member_weights, strict=True):
            member_outputs.append(member(waveforms, layer_weights / layer_weights.sum()))
        return self._concatenate_outputs(member_outputs)

    def get_hidden_states(self, waveforms: list[Tensor]) -> list[Tensor]:
        member_outputs = []
        for member in self.members:
            layer_indices = torch.arange(self.num_layers + 1).clamp(max=member.num_layers)
            member_outputs.append([states[layer_indices] for states in member.get_hidden_states(waveforms)])
        return self._concatenate_outputs(member_outputs)

    def truncate_layers(self, num_layers: int) -> None:
        super().truncate_layers(num_layers)
        for member in self.members:
            member.truncate_layers(num_layers)

    def unfreeze(self) -> None:
        for member in self.members:
            member.unfreeze()

    def optimize_for_inference(self, dtype: torch.dtype) -> Self:
        for member in self.members:
            member.optimize_for_inference(dtype)
        return self.eval()

    def _concatenate_outputs(self, member_outputs: list[list[Tensor]]) -> list[Tensor]:
        """Combine `member_outputs[member_index][waveform_index]` into one tensor per waveform."""
        return [self._concatenate_frames(member_frames) for member_frames in zip(*member_outputs, strict=True)]

    def _concatenate_frames(self, member_frames: tuple[Tensor, ...]) -> Tensor:
        """Align and concatenate each member's (..., frames, width) output, truncating to the shortest duration."""
        rate_ratios = [member.frames_per_second / self.frames_per_second for member in self.members]
        frames_and_ratios = list(zip(member_frames, rate_ratios, strict=True))
        num_frames = min(int(frames.shape[-2] / ratio) for frames, ratio in frames_and_ratios)
        frame_centers = torch.arange(num_frames, device=member_frames[0].device) + 0.5
        aligned_frames = [frames[..., (frame_centers * ratio).long(), :] for frames, ratio in frames_and_ratios]
        return torch.cat(aligned_frames, -1)
