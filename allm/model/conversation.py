"""The language modeling pass over a conversation whose audio placeholders are filled with audio tokens."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import PreTrainedModel

from allm.errors import AllmError
from allm.model.chat import get_common_prefix_length
from allm.nn.packing import run_packed_forward

IGNORE_INDEX = -100


def embed_conversations(
    llm: PreTrainedModel, input_ids: Tensor, audio_token_id: int, audio_tokens: list[Tensor] | None
) -> Tensor:
    """Return the float32 embeddings of `input_ids`, with each row's audio tokens at its placeholders.

    The processor estimates the number of placeholders from the duration. If the encoder returns another number of
    tokens, they are resampled.

    Raises:
        AllmError: If a row has placeholders and no audio.
    """
    is_audio = input_ids == audio_token_id
    embeddings = llm.get_input_embeddings()(input_ids.masked_fill(is_audio, 0)).float()
    if audio_tokens is None:
        if is_audio.any():
            raise AllmError(
                "input_ids contains audio placeholders, but neither input_values nor input_features is set."
            )
        return embeddings
    resampled_tokens = [
        tokens[torch.linspace(0, len(tokens) - 1, count, device=tokens.device).round().long()]
        for tokens, count in zip(audio_tokens, is_audio.sum(dim=1).tolist(), strict=True)
    ]
    return embeddings.masked_scatter(is_audio[..., None], torch.cat(resampled_tokens).float())


def extend_logits(logits: Tensor, vocab_size: int) -> Tensor:
    """Add impossible entries up to `vocab_size`. Logits processors index by `input_ids`, placeholders included."""
    missing_count = vocab_size - logits.shape[-1]
    return pad(logits, (0, missing_count), value=-torch.inf) if missing_count > 0 else logits


def compute_token_losses(
    llm: PreTrainedModel,
    embeddings: Tensor,
    input_ids: Tensor,
    attention_mask: Tensor,
    labels: Tensor,
    audio_token_id: int,
) -> Tensor:
    """Return the (batch, length) cross-entropy of each labeled token, and 0 elsewhere.

    This packs the rows without padding, computes their common prefix once, and applies the output head only at
    labeled positions.
    """
    is_token = attention_mask.bool()
    rows = [row[mask] for row, mask in zip(embeddings, is_token, strict=True)]
    token_ids = [row[mask].tolist() for row, mask in zip(input_ids, is_token, strict=True)]
    prefixes: list[list[int]] = [ids[: ids.index(audio_token_id)] if audio_token_id in ids else [] for ids in token_ids]
    shared_lengths = [get_common_prefix_length(prefixes[0], prefix) for prefix in prefixes]
    hidden_states = run_packed_forward(llm.base_model, rows, shared_lengths, max(map(len, rows)))

    is_labeled = (labels != IGNORE_INDEX) & is_token
    # The rows of `hidden_states` are right-aligned, and a token is predicted from the position before it.
    predictor_states = [
        states[-len(row) : -1][row_is_labeled[mask][1:]]
        for states, row, row_is_labeled, mask in zip(hidden_states, rows, is_labeled, is_token, strict=True)
    ]
    logits = llm.get_output_embeddings()(torch.cat(predictor_states))
    losses = cross_entropy(logits.float(), labels[is_labeled], reduction="none")
    return losses.new_zeros(labels.shape).masked_scatter(is_labeled, losses)
