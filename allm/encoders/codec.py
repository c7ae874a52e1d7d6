"""The base class of neural codecs used as encoders. A frame is the sum of its vectors in the first codebooks."""

from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from allm.encoders.base import Encoder, EncoderSpec
from allm.errors import AllmError


class CodecEncoder(Encoder):
    """Encodes one waveform at a time in float32, since padding or rounding would change the nearest codebook vectors.

    Fine-tuning uses the straight-through estimator for the quantizer, and keeps the codebooks frozen.
    """

    @abstractmethod
    def encode_waveform(self, waveform: Tensor) -> Tensor:
        """Return the quantized latents of `waveform`, of shape (frames, width)."""

    def forward(self, waveforms: list[Tensor], mix: Tensor | None = None) -> list[Tensor]:
        with torch.autocast(waveforms[0].device.type, enabled=False):
            return [self.encode_waveform(waveform.float()) for waveform in waveforms]

    def optimize_for_inference(self, dtype: torch.dtype) -> Self:
        return super().optimize_for_inference(torch.float32)


def validate_num_codebooks(spec: EncoderSpec, num_available_codebooks: int) -> None:
    """Raise `AllmError` if `spec` requests more than `num_available_codebooks`."""
    if spec.num_codebooks > num_available_codebooks:
        raise AllmError(
            f"{spec.name} has {num_available_codebooks} codebooks, but --codebooks is {spec.num_codebooks}. "
            "Lower --codebooks."
        )
