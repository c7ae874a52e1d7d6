"""Optimized inference for HTSAT, the Swin transformer in MS-CLAP and LAION-CLAP.

At every call, the transformers block shifts and partitions its input, builds the attention mask and looks up the
relative position bias. Here the shift and partition are one gather, the mask and bias are precomputed, and attention
uses a fused kernel.
"""

import torch
from torch import Tensor, nn
from transformers.models.clap.modeling_clap import ClapAudioLayer, ClapAudioModel, window_partition


class FusedSwinBlock(nn.Module):
    """An inference-only equivalent of `layer`, with parameters in `dtype`."""

    partition_indices: Tensor
    inverse_indices: Tensor
    attention_bias: Tensor  # (1 or windows, heads, tokens, tokens)

    def __init__(self, layer: ClapAudioLayer, dtype: torch.dtype) -> None:
        super().__init__()
        height, width = layer.input_resolution
        layer.set_shift_and_window_size((height, width))
        shift_size = int(layer.shift_size)
        attention = layer.attention.self

        token_indices = torch.arange(height * width).view(1, height, width, 1)
        shifted_indices = token_indices.roll((-shift_size, -shift_size), (1, 2))
        self.register_buffer("partition_indices", window_partition(shifted_indices, layer.window_size).flatten())
        self.register_buffer("inverse_indices", self.partition_indices.argsort())

        bias = attention.relative_position_bias_table[attention.relative_position_index].permute(2, 0, 1)[None]
        if shift_size:
            bias = bias + layer.get_attn_mask(height, width, bias.dtype, bias.device)[:, None]
        self.register_buffer("attention_bias", bias.detach().to(dtype).contiguous())

        projections = (attention.query, attention.key, attention.value)
        qkv_weight = torch.cat([projection.weight for projection in projections])
        qkv_bias = torch.cat([projection.bias for projection in projections])
        self.qkv_projection = nn.Linear(attention.all_head_size, 3 * attention.all_head_size)
        self.qkv_projection.load_state_dict({"weight": qkv_weight, "bias": qkv_bias})
        self.attention_norm = layer.layernorm_before
        self.output_projection = layer.attention.output.dense
        self.feed_forward = nn.Sequential(layer.layernorm_after, layer.intermediate, layer.output)
        self.to(dtype)

    def forward(self, hidden_states: Tensor, *_: object) -> tuple[Tensor]:
        """Transform `hidden_states` of shape (batch, height * width, hidden_size), as `ClapAudioLayer` does."""
        batch_size, _token_count, hidden_size = hidden_states.shape
        num_windows, num_heads, window_tokens = self.attention_bias.shape[:3]
        partitioned_states = self.attention_norm(hidden_states).index_select(1, self.partition_indices)
        qkv = self.qkv_projection(partitioned_states).view(-1, window_tokens, 3, num_heads, hidden_size // num_heads)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        bias = self.attention_bias if num_windows == 1 else self.attention_bias.repeat(batch_size, 1, 1, 1)
        attention_output = nn.functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)
        attention_output = attention_output.reshape(hidden_states.shape).index_select(1, self.inverse_indices)
        hidden_states = hidden_states + self.output_projection(attention_output)
        return (hidden_states + self.feed_forward(hidden_states),)


def optimize_htsat(model: ClapAudioModel, dtype: torch.dtype) -> None:
    """Replace the blocks of `model`, which must be on CPU. It then requires autocast, and can no longer be saved."""
    for stage in model.audio_encoder.layers:
        stage.blocks = nn.ModuleList(FusedSwinBlock(block, dtype) for block in stage.blocks)
        stage.to(dtype)
