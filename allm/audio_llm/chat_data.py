"""The audio and the conversations that the chat adapter trains on."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from allm.audio.windowing import Windowing, read_first_window
from allm.audio_llm.features import CachedFeatureExtractor
from allm.audio_llm.precompute import ENCODER_BATCH_SIZE, sample_balanced_indices
from allm.chat.session import RATIONALE_QUESTION, get_context_length
from allm.chat.synthetic import Message, build_conversation, build_user_message, sample_findings
from allm.chat.tasks.channel import apply_random_channel
from allm.data.parsing import find_columns
from allm.data.rows import get_column, get_row_audio
from allm.errors import AllmError
from allm.explain.features import list_acoustic_features
from allm.explain.findings import Findings
from allm.explain.groups import group_features
from allm.explain.statements import format_answer_tag
from allm.grounding.feature_sets import FeatureValues
from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor
from allm.utils.logging import track_progress

MIN_WINDOWS_PER_GENERATOR = 8


class ChatExample(NamedTuple):
    """A conversation as the LLM receives it, and its waveform or encoder features."""

    messages: list[Message]
    audio: np.ndarray


class ChannelWindow(NamedTuple):
    """A training window: its encoder features after a random `channel`, and its acoustic features before it."""

    encoder_features: np.ndarray
    feature_values: FeatureValues
    channel: str


class UserConversation(NamedTuple):
    """A row of the training data, and its messages with text content."""

    row: Mapping[str, Any]
    messages: list[Message]


def list_user_conversations(
    conversation_rows: Dataset | None, rationale_rows: Dataset | None
) -> list[UserConversation]:
    """Return the rows' `messages`, and a conversation for each value of a `rationale` column."""
    conversations = [UserConversation(row, json.loads(row["messages"])) for row in conversation_rows or ()]
    for row in rationale_rows or ():
        if row["rationale"]:
            answer_tag = format_answer_tag(row["label"])
            answer = f"{row['rationale'].removesuffix(answer_tag).strip()} {answer_tag}"
            messages = [{"role": "user", "content": RATIONALE_QUESTION}, {"role": "assistant", "content": answer}]
            conversations.append(UserConversation(row, messages))
    return conversations


@dataclass
class ChatDataBuilder:
    """Encodes windows and builds examples for one model."""

    model: AllmModel
    extractor: CachedFeatureExtractor
    windowing: Windowing
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.processor = self.extractor.processor
        self.features = list_acoustic_features(self.processor)
        self.groups = group_features(self.features)
        self.channel_windows: list[ChannelWindow] = []

    def encode_waveforms(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the encoder features of each window, through the cache."""
        batches = batched(waveforms, ENCODER_BATCH_SIZE, strict=False)
        return [features for batch in batches for features in self.extractor.encode_audio(self.model, list(batch))]

    def add_channel_windows(self, rows: Dataset, count: int) -> None:
        """Fill `channel_windows` with the first window of `count` class-balanced rows, repeating rows if necessary."""
        is_real = np.array(get_column(rows, "label")) == "real"
        indices = np.resize(sample_balanced_indices(is_real, count, self.rng), min(count, 4 * len(rows)))
        waveforms = (waveform for _, waveform in self._iter_first_windows(rows, indices))
        for batch in batched(
            track_progress(waveforms, "Simulating channels", len(indices)), ENCODER_BATCH_SIZE, strict=False
        ):
            augmented_waveforms, channels = zip(
                *(apply_random_channel(waveform, self.rng) for waveform in batch), strict=True
            )
            feature_values = [self.extractor.extract_features(waveform, write_cache=True) for waveform in batch]
            encoder_features = self.encode_waveforms(augmented_waveforms)
            self.channel_windows += map(ChannelWindow, encoder_features, feature_values, channels, strict=True)

    def encode_generator_windows(
        self, rows: Dataset, max_count: int
    ) -> tuple[list[str], np.ndarray, np.ndarray] | None:
        """Return the generators of the fake rows, and the mean encoder features and one-hot target of each row.

        The result is None unless the data names at least two generators with enough rows.
        """
        column = find_columns(rows.column_names).get("generator") or "kind"
        if column not in rows.column_names:
            return None
        generators = get_column(rows, column)
        is_fake = np.array(get_column(rows, "label")) == "fake"
        indices = self.rng.permutation(np.flatnonzero(is_fake))[:max_count]
        counts = Counter(generators[index] for index in indices)
        names = sorted(name for name, count in counts.items() if name and count >= MIN_WINDOWS_PER_GENERATOR)
        if len(names) < 2:
            return None
        mean_features, targets = [], []
        for batch in batched(self._iter_first_windows(rows, indices), ENCODER_BATCH_SIZE, strict=False):
            batch_indices, waveforms = zip(*batch, strict=True)
            mean_features += [features.mean(axis=0) for features in self.encode_waveforms(waveforms)]
            targets += [[generators[index] == name for name in names] for index in batch_indices]
        return names, np.stack(mean_features), np.array(targets, np.float32)

    def sample_builtin_example(self) -> ChatExample:
        """Return a conversation of built-in tasks about a random channel window."""
        window = self._sample_channel_window()
        findings = self._sample_findings(window.feature_values)
        messages = build_conversation(findings, window.channel, self.rng)
        while len(messages) > 2 and count_tokens(self.processor, messages) > get_context_length(self.model):
            messages = messages[:-2]
        return ChatExample(messages, window.encoder_features)

    def build_user_example(self, conversation: UserConversation, encode: bool = True) -> ChatExample:
        """Add the audio, and findings if the model has a detector, to a conversation from the training data.

        Args:
            conversation: The row and its messages.
            encode: Return encoder features. Otherwise return the waveform, so that the encoder can be trained.
        """
        row = conversation.row
        waveform = read_first_window(get_row_audio(row), self.windowing)
        if waveform is None:
            raise AllmError(
                f"Row {row['id']} has a conversation, but its audio is silent or too short. Remove the row."
            )
        findings = None
        if self.model.config.has_detector:
            findings = self._sample_findings(self.extractor.extract_features(waveform, write_cache=True), row["label"])
        return ChatExample(
            add_context(conversation.messages, findings), self.encode_waveforms([waveform])[0] if encode else waveform
        )

    def _sample_channel_window(self) -> ChannelWindow:
        return self.channel_windows[self.rng.integers(len(self.channel_windows))]

    def _sample_findings(self, feature_values: FeatureValues, verdict: str | None = None) -> Findings:
        grounding_text = self.processor.render_grounding(feature_values)
        return sample_findings(feature_values, self.features, self.groups, grounding_text, self.rng, verdict)

    def _iter_first_windows(self, rows: Dataset, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for index in indices.tolist():
            waveform = read_first_window(get_row_audio(rows[index]), self.windowing)
            if waveform is not None:
                yield index, waveform


def count_tokens(processor: AllmProcessor, messages: list[Message]) -> int:
    """Return the length of a conversation, counting one token for its audio."""
    return len(processor.tokenizer.encode(processor.apply_chat_template(messages)))


def add_context(messages: list[Message], findings: Findings | None) -> list[Message]:
    """Put the audio and the findings into the first user message, as a conversation does at inference."""
    first_index = next(index for index, message in enumerate(messages) if message["role"] == "user")
    return [
        build_user_message(message["content"], findings, index == first_index) if message["role"] == "user" else message
        for index, message in enumerate(messages)
    ]
