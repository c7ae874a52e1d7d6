"""Greedy generation of a reply with transformers' `generate`, streamed or accelerated by a draft."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, StoppingCriteria, TextIteratorStreamer

from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor

MAX_REPLY_TOKENS = 320


class EventStoppingCriteria(StoppingCriteria):
    """Stops generation once `event` is set."""

    def __init__(self, event: Event) -> None:
        self.event = event

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        return torch.full((len(input_ids),), self.event.is_set(), device=input_ids.device)


def stream_reply(model: AllmModel, processor: AllmProcessor, inputs: BatchFeature) -> Iterator[str]:
    """Yield the text of the reply to one prompt as it is generated. Closing the iterator stops generation."""
    streamer = TextIteratorStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    stop_event = Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(
            model.generate,
            **inputs,
            max_new_tokens=MAX_REPLY_TOKENS,
            streamer=streamer,
            stopping_criteria=[EventStoppingCriteria(stop_event)],
        )
        future.add_done_callback(lambda future: future.exception() and streamer.end())
        try:
            yield from streamer
        finally:
            stop_event.set()
        future.result()


@torch.no_grad()
def generate_with_draft(model: AllmModel, processor: AllmProcessor, inputs: BatchFeature, draft: str) -> str:
    """Return the greedy reply to one prompt, by speculative decoding with `draft` as the guess.

    One forward pass finds how much of `draft` the model would generate itself, and generation continues from there.
    The reply does not depend on `draft`.
    """
    tokenizer = processor.tokenizer
    eos_token_id = model.config.eos_token_id
    prompt_ids = inputs["input_ids"]
    draft_ids = prompt_ids.new_tensor([tokenizer.encode(draft, add_special_tokens=False)])
    audio_inputs = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    draft_length = draft_ids.shape[1]
    input_ids = torch.cat([prompt_ids, draft_ids], dim=1)
    output = model(input_ids=input_ids, **audio_inputs, logits_to_keep=draft_length + 1, use_cache=True)
    predicted_ids = output.logits.argmax(dim=-1)
    accepted_count = int((predicted_ids[:, :-1] == draft_ids).cumprod(dim=1).sum())
    sequence = torch.cat([prompt_ids, predicted_ids[:, : accepted_count + 1]], dim=1)
    if sequence[0, -1] != eos_token_id and accepted_count + 1 < MAX_REPLY_TOKENS:
        if accepted_count < draft_length:
            output.cache.crop(accepted_count - draft_length)
        sequence = model.generate(
            input_ids=sequence,
            attention_mask=torch.ones_like(sequence),
            cache=output.cache,
            max_new_tokens=MAX_REPLY_TOKENS - accepted_count - 1,
        )
    return tokenizer.decode(sequence[0, prompt_ids.shape[1] :], skip_special_tokens=True)
