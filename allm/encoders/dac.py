"""The Descript Audio Codec, `descript/dac_*`. Audio is resampled for the 24 and 44 kHz models."""

import math
from typing import Any

import soxr
import torch
from torch import Tensor, nn
from transformers import DacConfig, DacModel

from allm.audio.constants import SAMPLING_RATE
from allm.encoders.base import EncoderSpec
from allm.encoders.codec import CodecEncoder, validate_num_codebooks
from allm.utils.pretrained import load_pretrained_strict, serialize_config


class DacEncoder(CodecEncoder):
    """DAC's convolutional encoder and residual vector quantizer."""

    def __init__(self, settings: dict[str, Any], model: DacModel | None = None) -> None:
        super().__init__(settings)
        model = model or DacModel(DacConfig(**settings["config"]))
        self.network = model.encoder
        self.quantizers = model.quantizer.quantizers
        self.width = model.config.hidden_size
        self.sampling_rate = model.config.sampling_rate
        self.hop_samples = model.config.hop_length
        self.frames_per_second = self.sampling_rate / self.hop_samples

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "dac"

    @classmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> DacEncoder:
        validate_num_codebooks(request, config["n_codebooks"])
        model = load_pretrained_strict(DacModel, request.name, n_codebooks=request.num_codebooks, dtype=torch.float32)
        # The published configs have a `hop_length` of 512, whatever their stride. It is corrected here and not in
        # `__init__`, because a saved model's scores depend on the value that it was trained with.
        model.config.hop_length = math.prod(model.config.downsampling_ratios)
        return cls({"config": serialize_config(model.config)}, model)

    def encode_waveform(self, waveform: Tensor) -> Tensor:
        if self.sampling_rate != SAMPLING_RATE:
            resampled = soxr.resample(waveform.cpu().numpy(), SAMPLING_RATE, self.sampling_rate)
            waveform = torch.from_numpy(resampled).to(waveform.device)
        padded = nn.functional.pad(waveform, (0, -len(waveform) % self.hop_samples))
        latents = self.network(padded[None, None])
        quantized = torch.zeros_like(latents)
        for quantizer in self.quantizers:
            quantized = quantized + quantizer(latents - quantized)[0]
        return quantized[0].T

    def unfreeze(self) -> None:
        self.network.requires_grad_(True)
