"""Sequence packing with prefix sharing for decoder-only LLMs.

The prompts of a batch are concatenated into one sequence without padding, and their common prefix is included once.
Only attention regroups the tokens by prompt. No state outlives a call, so no prefix cache can become stale, and
gradients through the shared prefix are exact, with or without activation checkpointing.

Importing this module registers the attention function with transformers as `PACKED_ATTENTION_IMPLEMENTATION`.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from allm.nn.attention import compute_attention

PACKED_ATTENTION_IMPLEMENTATION = "allm_packed"


@dataclass
class PackedStage:
    """The layout of one forward pass, which covers a contiguous range of positions in every prompt.

    Two-dimensional tensors have shape (num_prompts, max_length) and are right-padded.

    Attributes:
        query_indices: Indices into this stage's tokens.
        query_positions: The position of each query in its prompt.
        key_indices: Indices into the previous stage's tokens followed by this stage's.
        output_indices: For each packed token, its index in the flattened queries.
        previous: The stage that covers the preceding positions.
        key_value_cache: Keys and values by attention layer, for the next stage. None in the last stage.
    """

    query_indices: Tensor
    query_positions: Tensor
    key_indices: Tensor
    output_indices: Tensor
    previous: PackedStage | None
    key_value_cache: dict[nn.Module, tuple[Tensor, Tensor]] | None


def run_packed_forward(
    decoder: nn.Module,
    prompts: list[Tensor],
    shared_prefix_lengths: int | list[int],
    num_output_positions: int,
    constant_prefix_lengths: list[int] | None = None,
) -> Tensor:
    """Run `decoder` on a packed batch and return the last hidden states at the end of each prompt.

    Args:
        decoder: The LLM's base model, with `PACKED_ATTENTION_IMPLEMENTATION` as its attention.
        prompts: Input embeddings, each of shape (num_tokens, hidden_size).
        shared_prefix_lengths: How many leading tokens each prompt has in common with the first prompt.
        num_output_positions: How many trailing positions to return. A shorter prompt repeats its first position.
        constant_prefix_lengths: How many leading tokens of each prompt depend on no trainable parameter. They run in
            a separate forward pass without gradients.

    Returns:
        Hidden states of shape (num_prompts, num_output_positions, hidden_size).
    """
    device = prompts[0].device
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    boundaries = [torch.zeros_like(lengths), lengths]
    if constant_prefix_lengths and min(constant_prefix_lengths):
        boundaries.insert(1, torch.tensor(constant_prefix_lengths))

    all_positions = torch.arange(int(lengths.max()))
    is_unshared = all_positions >= torch.tensor(shared_prefix_lengths).expand(len(prompts))[:, None]
    is_unshared[0] = True  # the first prompt contributes the shared prefix
    packed_indices = torch.zeros_like(is_unshared, dtype=torch.long)  # of each position, among the tokens of all stages
    stage = None
    num_packed_tokens = 0
    for starts, ends in pairwise(boundaries):
        is_last_stage = ends is lengths
        in_stage = is_unshared & (all_positions >= starts[:, None]) & (all_positions < ends[:, None])
        stage_offset = num_packed_tokens
        num_packed_tokens += int(in_stage.sum())
        packed_indices[in_stage] = torch.arange(stage_offset, num_packed_tokens)
        packed_indices = packed_indices.where(is_unshared, packed_indices[0])

        prompt_indices, position_ids = in_stage.nonzero(as_tuple=True)
        max_length = int((ends - starts).max())
        last_positions = ends[:, None] - 1
        query_positions = (starts[:, None] + all_positions[:max_length]).minimum(last_positions)
        key_positions = all_positions[: int(ends.max())].minimum(last_positions)
        stage = PackedStage(
            query_indices=(packed_indices.gather(1, query_positions) - stage_offset).to(device),
            query_positions=query_positions.to(device),
            key_indices=packed_indices.gather(1, key_positions).to(device),
            output_indices=(prompt_indices * max_length + position_ids - starts[prompt_indices]).to(device),
            previous=stage,
            key_value_cache=None if is_last_stage else {},
        )
        prompt_slices = _slice_prompts(prompts, in_stage)
        with torch.set_grad_enabled(is_last_stage and torch.is_grad_enabled()):
            hidden_states = decoder(
                inputs_embeds=torch.cat(prompt_slices)[None],
                position_ids=position_ids[None].to(device),
                # transformers builds no mask of its own if it is given a four-dimensional one.
                attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
                use_cache=False,
                stage=stage,
            ).last_hidden_state[0]

    output_positions = (lengths[:, None] + torch.arange(-num_output_positions, 0)).clamp(min=0)
    output_indices = packed_indices.gather(1, output_positions) - stage_offset
    return hidden_states[output_indices.to(device)]


@torch.no_grad()
def is_packing_supported(llm: PreTrainedModel) -> bool:
    """Check that packed prompts do not affect each other, as they do in recurrent and convolutional hybrids."""
    embeddings = llm.get_input_embeddings()(torch.arange(1, 10, device=llm.device))
    first_neighbor, second_neighbor, prompt = embeddings.split(3)
    first_output = run_packed_forward(llm.base_model, [first_neighbor, prompt], 0, 3)[1]
    second_output = run_packed_forward(llm.base_model, [second_neighbor, prompt], 0, 3)[1]
    return bool(torch.allclose(first_output.float(), second_output.float(), rtol=1e-5, atol=1e-6))


def _slice_prompts(prompts: list[Tensor], mask: Tensor) -> list[Tensor]:
    """Return the contiguous range of each prompt that the corresponding row of `mask` selects."""
    starts = mask.int().argmax(dim=1).tolist()
    lengths = mask.sum(dim=1).tolist()
    return [prompt[start : start + length] for prompt, start, length in zip(prompts, starts, lengths, strict=True)]


def _compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    stage: PackedStage | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Compute attention within each prompt, for tensors of shape (1, num_heads, num_tokens, head_dim).

    Without `stage`, as in text generation, this is ordinary attention.
    """
    if stage is None:
        return compute_attention(module, query, key, value, attention_mask, **kwargs)
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if stage.key_value_cache is not None:
        stage.key_value_cache[module] = key, value
    if stage.previous and stage.previous.key_value_cache:
        previous_key, previous_value = stage.previous.key_value_cache[module]
        key = torch.cat([previous_key, key])
        value = torch.cat([previous_value, value])
    mask = _build_stage_mask(stage, kwargs.get("sliding_window"))
    query = _unpack_tokens(query, stage.query_indices)
    key = _unpack_tokens(key, stage.key_indices)
    value = _unpack_tokens(value, stage.key_indices)
    output, _ = compute_attention(module, query, key, value, mask, **kwargs)
    return output.flatten(0, 1).index_select(0, stage.output_indices)[None], None


def _build_stage_mask(stage: PackedStage, sliding_window: int | None) -> Tensor | None:
    """Return the attention mask of `stage`, or None if implicit causal masking is sufficient."""
    num_keys = stage.key_indices.shape[1]
    exceeds_window = sliding_window and sliding_window < num_keys
    if not stage.previous and not exceeds_window:
        return None
    distances = stage.query_positions[:, None, :, None] - torch.arange(num_keys, device=stage.key_indices.device)
    if sliding_window:
        return (distances >= 0) & (distances < sliding_window)
    return distances >= 0


def _unpack_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Gather (num_tokens, num_heads, head_dim) into (num_prompts, num_heads, max_length, head_dim)."""
    return tokens.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


AttentionInterface.register(PACKED_ATTENTION_IMPLEMENTATION, _compute_packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION_IMPLEMENTATION, sdpa_mask)
