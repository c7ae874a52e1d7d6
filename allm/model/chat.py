"""Rendering and parsing of conversations in transformers' chat format."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from allm.audio import AudioLike
from allm.errors import AllmError

AUDIO_KEYS = ("audio", "path", "url", "audio_url")  # the keys under which a content part may hold its recording
REPLY_MARKER = "\ufdd0"  # a Unicode noncharacter


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[dict[str, Any]],
    audio_placeholder: str,
    mark_replies: bool = False,
    **template_kwargs: Any,
) -> str:
    """Apply the LLM's chat template, with `audio_placeholder` for each recording.

    Args:
        tokenizer: The LLM's tokenizer.
        messages: The conversation. Control tokens in it are escaped.
        audio_placeholder: The text that stands for a recording.
        mark_replies: Enclose each assistant message in `REPLY_MARKER`.
        **template_kwargs: Arguments of the tokenizer's `apply_chat_template`.
    """
    turns = []
    for message in messages:
        texts = [escape_control_tokens(tokenizer, text) for text in _split_text_at_audio(message)]
        content = audio_placeholder.join(texts)
        if mark_replies and message["role"] == "assistant":
            content = REPLY_MARKER + content + REPLY_MARKER
        turns.append({"role": message["role"], "content": content})
    return apply_template_without_thinking(tokenizer, turns, **template_kwargs)


def apply_template_without_thinking(
    tokenizer: PreTrainedTokenizerBase, turns: list[dict[str, str]], **template_kwargs: Any
) -> str:
    """Render `turns` so that a generation prompt is followed by the answer, and not by a reasoning block."""
    text = tokenizer.apply_chat_template(turns, tokenize=False, **{"enable_thinking": False, **template_kwargs})
    # The templates of thinking-only models, such as Qwen3-Thinking-2507, ignore `enable_thinking`.
    if template_kwargs.get("add_generation_prompt") and text.rstrip().endswith("<think>"):
        return text.rstrip() + "\n\n</think>\n\n"
    return text


def escape_control_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    """Insert a space after the first character of each control token, so that it is tokenized as text."""
    control_tokens = [re.escape(token) for token in tokenizer.get_added_vocab() if token.strip()]
    return re.sub("|".join(control_tokens), _escape_control_token, text.replace(REPLY_MARKER, ""))


def tokenize_with_labels(tokenizer: PreTrainedTokenizerBase, marked_text: str) -> tuple[list[int], list[bool]]:
    """Tokenize the output of `render_chat(mark_replies=True)`.

    Returns:
        The token IDs, and for each whether it is part of an assistant message or is the token that ends one.
    """
    parts = marked_text.split(REPLY_MARKER)
    encoding = tokenizer("".join(parts), add_special_tokens=False, return_offsets_mapping=True)
    part_ends = list(accumulate(map(len, parts)))
    reply_spans = list(zip(part_ends[0:-1:2], part_ends[1::2], strict=True))
    is_reply = [
        any(token_end > reply_start and token_start <= reply_end for reply_start, reply_end in reply_spans)
        for token_start, token_end in encoding.offset_mapping
    ]
    return encoding.input_ids, is_reply


def get_last_audio(messages: list[dict[str, Any]]) -> AudioLike | np.ndarray:
    """Return the last recording in a conversation.

    Raises:
        AllmError: If no message contains audio.
    """
    recordings = []
    for message in messages:
        for part in _get_content_parts(message):
            if part["type"] == "audio":
                recordings += [part[key] for key in AUDIO_KEYS if part.get(key) is not None]
    if not recordings:
        raise AllmError(
            'The conversation contains no audio. Add {"type": "audio", "audio": FILE} to a message\'s content.'
        )
    return recordings[-1]


def find_user_turns(tokenizer: PreTrainedTokenizerBase, text: str) -> list[tuple[int, int]]:
    """Return the character span of each user message in a rendered conversation. It is empty for other text."""
    # Infer the delimiters of a user turn from a conversation whose contents are a sentinel character.
    probe_turns = [{"role": role, "content": "\0"} for role in ("user", "assistant", "user")]
    probe = tokenizer.apply_chat_template(probe_turns, tokenize=False)
    before_first, after_first, before_last, after_last = probe.split("\0")
    opener_length = get_common_prefix_length(before_first[::-1], before_last[::-1])
    opener = before_first[len(before_first) - opener_length :]
    closer = after_first[: get_common_prefix_length(after_first, after_last)]
    # The opener can begin with the end of the previous turn, which the closer also matches.
    pattern = re.escape(opener.removeprefix(closer)) + f"(.*?)(?={re.escape(closer)})"
    return [match.span(1) for match in re.finditer(pattern, text, re.DOTALL)]


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading elements that two strings or token lists have in common."""
    for index, (first_element, second_element) in enumerate(zip(first, second, strict=False)):
        if first_element != second_element:
            return index
    return min(len(first), len(second))


def _escape_control_token(match: re.Match[str]) -> str:
    token = match[0]
    return f"{token[0]} {token[1:]}"


def _split_text_at_audio(message: dict[str, Any]) -> list[str]:
    """Return the text before, between and after the recordings of a message."""
    texts = [""]
    for part in _get_content_parts(message):
        if part["type"] == "audio":
            texts.append("")
        elif texts[-1]:
            texts[-1] += "\n" + part["text"]
        else:
            texts[-1] += part["text"]
    return texts


def _get_content_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in parts:
        if part.get("type") not in ("text", "audio"):
            raise AllmError(f"A message has content of type {part.get('type')!r}. Use only 'text' and 'audio'.")
    return parts
