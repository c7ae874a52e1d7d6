"""EAT (Chen et al., IJCAI 2024), `worstchan/EAT-*`: a vision transformer on patches of a log-mel filterbank.

The published implementation requires `trust_remote_code`, so the network is reimplemented with the checkpoint's
parameter names. A waveform is padded to a multiple of the patch size, not to the 10 s used in pre-training.
"""

import warnings
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import cached_file

from allm.audio.constants import SAMPLING_RATE
from allm.encoders.base import EncoderSpec, LayeredEncoder
from allm.nn.attention import compute_attention
from allm.utils.pretrained import check_missing_keys

NUM_MEL_BINS = 128
PATCH_SIZE = 16
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
FFT_SIZE = 512
PREEMPHASIS = 0.97
AUDIOSET_MEAN = -4.268
AUDIOSET_STD = 4.569
LAYER_NORM_EPSILON = 1e-6
DEFAULT_HEAD_DIM = 64
POSITION_EMBEDDINGS_KEY = "fixed_positional_encoder.positions"


class EatBlock(GradientCheckpointingLayer):
    """A post-norm transformer block."""

    is_causal = False

    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(hidden_size, 3 * hidden_size), "proj": nn.Linear(hidden_size, hidden_size)}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(hidden_size, 4 * hidden_size), "fc2": nn.Linear(4 * hidden_size, hidden_size)}
        )
        self.norm1 = nn.LayerNorm(hidden_size, LAYER_NORM_EPSILON)
        self.norm2 = nn.LayerNorm(hidden_size, LAYER_NORM_EPSILON)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
        projections = self.attn["qkv"](hidden_states).unflatten(2, (3, self.num_heads, -1))
        query, key, value = projections.permute(2, 0, 3, 1, 4)  # each (batch, heads, frames, head_dim)
        attention_output = compute_attention(self, query, key, value, attention_mask)[0].flatten(2)
        hidden_states = self.norm1(hidden_states + self.attn["proj"](attention_output))
        mlp_output = self.mlp["fc2"](nn.functional.gelu(self.mlp["fc1"](hidden_states)))
        return self.norm2(hidden_states + mlp_output)


class EatEncoder(LayeredEncoder):
    """EAT's encoder. Its output frames are the class token followed by the patches."""

    num_layers_key = "depth"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        config = settings["config"]
        self.width = config["width"]
        self.num_layers = config["depth"]
        num_positions = config["positions"]
        patches_per_column = NUM_MEL_BINS // PATCH_SIZE
        self.max_samples = num_positions // patches_per_column * PATCH_SIZE * HOP_SAMPLES

        self.local_encoder = nn.ModuleDict({"proj": nn.Conv2d(1, self.width, PATCH_SIZE, PATCH_SIZE)})
        self.extra_tokens = nn.Parameter(torch.zeros(1, 1, self.width))
        self.fixed_positional_encoder = nn.Module()
        self.fixed_positional_encoder.register_buffer("positions", torch.zeros(1, num_positions, self.width))
        self.pre_norm = nn.LayerNorm(self.width, LAYER_NORM_EPSILON)
        self.blocks = nn.ModuleList(EatBlock(self.width, config["heads"]) for _ in range(self.num_layers))
        # transformers warns that the lowest filters are empty. Kaldi's are empty too.
        with warnings.catch_warnings(action="ignore"):
            self.mel_filters = mel_filter_bank(
                num_frequency_bins=FFT_SIZE // 2 + 1,
                num_mel_filters=NUM_MEL_BINS,
                min_frequency=20,
                max_frequency=SAMPLING_RATE / 2,
                sampling_rate=SAMPLING_RATE,
                norm=None,
                mel_scale="kaldi",
                triangularize_in_mel_space=True,
            )

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "eat"

    @classmethod
    def pretrained(cls, request: EncoderSpec, config: dict[str, Any]) -> EatEncoder:
        checkpoint = load_file(cached_file(request.name, "model.safetensors"))
        state_dict = {key.removeprefix("model."): tensor for key, tensor in checkpoint.items()}
        check_missing_keys(request.name, {POSITION_EMBEDDINGS_KEY} - state_dict.keys())
        _, num_positions, hidden_size = state_dict[POSITION_EMBEDDINGS_KEY].shape
        block_indices = {key.split(".")[1] for key in state_dict if key.startswith("blocks.")}
        architecture = {
            "width": hidden_size,
            "depth": request.resolve_num_layers(config.get("depth") or len(block_indices)),
            "heads": config.get("num_heads") or hidden_size // DEFAULT_HEAD_DIM,
            "positions": num_positions,
        }
        encoder = cls({"config": architecture})
        check_missing_keys(request.name, encoder.load_state_dict(state_dict, strict=False).missing_keys)
        return encoder

    def embed_inputs(self, waveform: Tensor) -> Tensor:
        patches = self.local_encoder["proj"](self._compute_log_mel(waveform)[None]).flatten(1).T
        position_embeddings = self.fixed_positional_encoder.get_buffer("positions")[0, : len(patches)]
        patches = patches.float() + position_embeddings
        return self.pre_norm(torch.cat([self.extra_tokens[0], patches]))

    def get_layers(self) -> nn.ModuleList:
        return self.blocks

    def _compute_log_mel(self, waveform: Tensor) -> Tensor:
        """Return Kaldi's log-mel features (frames, NUM_MEL_BINS), padded to a multiple of PATCH_SIZE and normalized."""
        frames = waveform.float().unfold(0, WINDOW_SAMPLES, HOP_SAMPLES)
        frames = frames - frames.mean(dim=1, keepdim=True)
        frames = frames - PREEMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
        window = torch.hann_window(WINDOW_SAMPLES, periodic=False, device=waveform.device)
        power = torch.fft.rfft(frames * window, FFT_SIZE).abs() ** 2
        with torch.autocast(waveform.device.type, enabled=False):
            mel_power = power @ torch.from_numpy(self.mel_filters).to(power)
            log_mel = mel_power.clamp(min=torch.finfo(power.dtype).eps).log()
        padded = nn.functional.pad(log_mel, (0, 0, 0, -len(log_mel) % PATCH_SIZE))
        return (padded - AUDIOSET_MEAN) / (2 * AUDIOSET_STD)
