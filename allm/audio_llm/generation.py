"""`generate` for a model that belongs to a detector: the findings enter the prompt before transformers generates."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, PreTrainedTokenizerBase
from transformers.generation import GenerateDecoderOnlyOutput

from allm.audio.constants import SAMPLING_RATE
from allm.audio_llm.detector import AudioLLMDetector
from allm.chat.generation import MAX_REPLY_TOKENS
from allm.chat.session import LLMConversation
from allm.errors import AllmError
from allm.explain.statements import format_answer_tag
from allm.model.chat import escape_control_tokens, find_user_turns
from allm.model.modeling import CHAT_ADAPTER, AllmModel
from allm.model.processing import AUDIO_TOKEN, AllmProcessor
from allm.nn.lora import copy_with_merged_lora


class ForcedTokensProcessor(LogitsProcessor):
    """Forces given replies, by row of the batch before its expansion for beams and samples."""

    def __init__(self, replies: Sequence[list[int] | None], prompt_length: int) -> None:
        self.replies = replies
        self.prompt_length = prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        position = input_ids.shape[1] - self.prompt_length
        for row_scores, reply in zip(scores.unflatten(0, (len(self.replies), -1)), self.replies, strict=True):
            if reply:
                row_scores.fill_(-torch.inf)
                row_scores[:, reply[min(position, len(reply) - 1)]] = 0
        return scores


def generate_with_findings(
    detector: AudioLLMDetector, waveforms: list[Tensor], input_ids: Tensor, attention_mask: Tensor, **kwargs: Any
) -> Any:
    """Return `input_ids` followed by the unverified reply about each recording.

    Args:
        detector: Wraps the model that generates.
        waveforms: One 16 kHz recording of any length for each row of `input_ids`.
        input_ids: The rendered conversations.
        attention_mask: Their padding mask.
        **kwargs: Arguments of transformers' `generate`.
    """
    processor = detector.processor
    conversations = [detector.conversation(_to_recording(waveform)) for waveform in waveforms]
    llm_conversations = [item if isinstance(item, LLMConversation) else None for item in conversations]
    fallback = next(filter(None, llm_conversations), None)
    if fallback is None:
        return format_fixed_replies(
            processor.tokenizer, [item.fixed_reply for item in conversations], input_ids, **kwargs
        )

    texts, audio, forced_replies = [], [], []
    for conversation, llm_conversation, row, mask in zip(
        conversations, llm_conversations, input_ids, attention_mask, strict=True
    ):
        text = processor.tokenizer.decode(row[mask.bool()], clean_up_tokenization_spaces=False)
        texts.append(_insert_context(processor, text, llm_conversation or fallback))
        audio.append((llm_conversation or fallback).encoder_features)
        forced_replies.append(
            None if llm_conversation else _tokenize_reply(processor.tokenizer, conversation.fixed_reply)
        )
    inputs = processor.build_chat_inputs(texts, audio).to(input_ids.device)
    prompt_length = inputs["input_ids"].shape[1]
    if any(forced_replies):
        kwargs["logits_processor"] = [
            *kwargs.get("logits_processor", ()),
            ForcedTokensProcessor(forced_replies, prompt_length),
        ]
    kwargs["max_new_tokens"] = _get_max_new_tokens(input_ids, kwargs) or MAX_REPLY_TOKENS
    kwargs.pop("max_length", None)

    output = GenerationMixin.generate(_get_generating_model(detector), **inputs, **kwargs)
    sequences = output if isinstance(output, Tensor) else output.sequences
    prompts = input_ids.repeat_interleave(len(sequences) // len(input_ids), dim=0)
    sequences = torch.cat([prompts, sequences[:, prompt_length:]], dim=1)
    if isinstance(output, Tensor):
        return sequences
    output.sequences = sequences
    return output


def generate_verdicts(detector: AudioLLMDetector, waveforms: list[Tensor], input_ids: Tensor, **kwargs: Any) -> Any:
    """Return the scoring prompts `input_ids`, followed by the calibrated verdicts in answer tags."""
    results = detector.detect([_to_recording(waveform) for waveform in waveforms])
    replies = [format_answer_tag(result.verdict) for result in results]
    return format_fixed_replies(detector.processor.tokenizer, replies, input_ids, **kwargs)


def format_fixed_replies(
    tokenizer: PreTrainedTokenizerBase, replies: list[str], input_ids: Tensor, **kwargs: Any
) -> Any:
    """Return `replies` as `generate` would. Only `streamer`, the length limits and `return_dict_in_generate` apply."""
    streamer = kwargs.pop("streamer", None)
    max_new_tokens = _get_max_new_tokens(input_ids, kwargs)
    config = copy.deepcopy(kwargs.pop("generation_config", None)) or GenerationConfig()
    unknown_kwargs = config.update(**kwargs).keys() - {"logits_processor", "stopping_criteria"}
    if unknown_kwargs:
        raise AllmError(f"generate does not accept {', '.join(sorted(unknown_kwargs))}.")
    rows = [input_ids.new_tensor(_tokenize_reply(tokenizer, reply)[:max_new_tokens]) for reply in replies]
    reply_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=tokenizer.eos_token_id)
    if streamer:
        for token_ids in (input_ids, *reply_ids.T):
            streamer.put(token_ids.cpu())
        streamer.end()
    sequences = torch.cat([input_ids, reply_ids], dim=1).repeat_interleave(config.num_return_sequences or 1, dim=0)
    return GenerateDecoderOnlyOutput(sequences=sequences) if config.return_dict_in_generate else sequences


def _insert_context(processor: AllmProcessor, text: str, conversation: LLMConversation) -> str:
    """Start the first user message with the audio and the findings, and append feature values to each question."""
    start_mark, end_mark = map(re.escape, processor.audio_marks)
    text = re.sub(f"{start_mark}(?:{re.escape(AUDIO_TOKEN)})+{end_mark}", "", text)
    findings = conversation.findings
    spans = find_user_turns(processor.tokenizer, text) or [(0, len(text))]
    for start, end in reversed(spans):
        if findings:
            text = text[:end] + findings.render_lookup(text[start:end]) + text[end:]
    context = escape_control_tokens(processor.tokenizer, findings.render_context()) if findings else "\n"
    first_start = spans[0][0]
    return text[:first_start] + processor.audio_placeholder + context + text[first_start:]


def _get_generating_model(detector: AudioLLMDetector) -> AllmModel:
    """Return a model with the chat adapter merged, since separate adapter layers would slow every token."""
    if detector.model.merged_adapter:
        return detector.chat_model
    merged_model = copy.copy(detector.model)
    merged_model._modules = {**detector.model._modules, "llm": copy_with_merged_lora(detector.model.llm, CHAT_ADAPTER)}
    merged_model.merged_adapter = CHAT_ADAPTER
    return merged_model


def _get_max_new_tokens(input_ids: Tensor, kwargs: dict[str, Any]) -> int | None:
    config = kwargs.get("generation_config") or GenerationConfig()
    max_length = kwargs.get("max_length") or config.max_length
    return (
        kwargs.get("max_new_tokens")
        or config.max_new_tokens
        or (max_length and max(1, max_length - input_ids.shape[1]))
    )


def _tokenize_reply(tokenizer: PreTrainedTokenizerBase, reply: str) -> list[int]:
    return [*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]


def _to_recording(waveform: Tensor) -> tuple[Any, int]:
    return waveform.float().cpu().numpy(), SAMPLING_RATE
