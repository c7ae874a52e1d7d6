"""Attention for encoders and LLMs: torch's fused kernel, except for bfloat16 on CPU.

On CPU, the fused kernel uses bfloat16 instructions only if the processor has AMX. Explicit matrix products use them
wherever they exist and are about twice as fast, except in single-token decoding.

Importing this module registers the implementation with transformers as `ATTENTION_IMPLEMENTATION`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION_IMPLEMENTATION = "allm"

# The scores of one query block fit in the CPU cache, and causal attention skips the keys after the block.
QUERY_BLOCK_SIZE = 128

# bfloat16 amplifies a change in the last bit, so no reduction may depend on the length of other sequences in the batch.
# The key mean therefore uses only the first keys: later ones may be padding, or follow a prefix that prompts share.
NUM_CENTERING_KEYS = 16
# Keys are padded to a multiple of the SIMD width, because softmax sums the remainder in a different order.
KEY_ALIGNMENT = 16


def compute_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Compute scaled dot-product attention, with the interface of transformers' `sdpa` implementation.

    Args:
        module: The calling attention layer. Its `is_causal` attribute applies if `attention_mask` is None.
        query: Shape (batch, num_heads, num_queries, head_dim).
        key: Shape (batch, num_key_heads, num_keys, head_dim).
        value: Same shape as `key`.
        attention_mask: Boolean mask that broadcasts to (batch, 1, num_queries, num_keys), or None.
        **kwargs: Arguments of `sdpa_attention_forward`, such as `scaling`, `dropout` and `is_causal`.

    Returns:
        The output, of shape (batch, num_queries, num_heads, head_dim), and None for the attention weights.
    """
    _, _, num_queries, head_dim = query.shape
    is_cpu_bfloat16 = value.is_cpu and value.dtype == torch.bfloat16
    if not is_cpu_bfloat16 or num_queries <= 1 or kwargs.get("dropout") or kwargs.get("softcap"):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    is_causal = attention_mask is None and kwargs.get("is_causal", getattr(module, "is_causal", True))
    scaling = kwargs.get("scaling") or head_dim**-0.5
    return _compute_blockwise_attention(query * scaling, key, value, attention_mask, is_causal), None


def _compute_blockwise_attention(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, is_causal: bool
) -> Tensor:
    """Compute attention with explicit matrix products, one query block at a time. `query` is already scaled."""
    batch_size, num_heads, num_queries, _ = query.shape
    _, num_key_heads, num_keys, _ = key.shape
    query = query.to(value.dtype).unflatten(1, (num_key_heads, -1))

    # Softmax is invariant to a vector added to every key. Subtracting the mean keeps scores small enough for bfloat16.
    key = key - key[:, :, :NUM_CENTERING_KEYS].mean(dim=2, keepdim=True)
    padding = (0, 0, 0, -num_keys % KEY_ALIGNMENT)
    key = pad(key.to(value.dtype), padding).contiguous()
    value = pad(value, padding).contiguous()

    block_size = min(num_queries, QUERY_BLOCK_SIZE)
    min_score = torch.finfo(value.dtype).min
    causal_bias = value.new_full((block_size, block_size + KEY_ALIGNMENT), min_score).triu(1)
    mask_bias = None
    if attention_mask is not None:
        mask_bias = value.new_zeros(attention_mask.shape).masked_fill_(~attention_mask, min_score)
        mask_bias = mask_bias.expand(-1, -1, num_queries, -1)

    outputs = []
    for start in range(0, num_queries, block_size):
        query_block = query[:, :, :, start : start + block_size]  # (batch, num_key_heads, group, queries, head_dim)
        block_length = query_block.shape[3]
        aligned_length = block_length + -block_length % KEY_ALIGNMENT
        key_end = start + aligned_length if is_causal else key.shape[2]
        scores = query_block.flatten(2, 3) @ key[:, :, :key_end].mT
        scores = scores.unflatten(2, (-1, block_length))
        if is_causal:
            scores[..., start:] += causal_bias[:block_length, :aligned_length]
        else:
            scores[..., num_keys:] = min_score
        if mask_bias is not None:
            scores[..., :num_keys] += mask_bias[:, :, None, start : start + block_size]
        output = scores.softmax(dim=-1).flatten(2, 3) @ value[:, :, :key_end]
        outputs.append(output.view(batch_size, num_heads, block_length, -1).transpose(1, 2))
    return torch.cat(outputs, dim=1)


AttentionInterface.register(ATTENTION_IMPLEMENTATION, compute_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, sdpa_mask)
