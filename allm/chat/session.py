"""A conversation about one recording, whose replies are verified against the detector's findings."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from transformers import BatchFeature

from allm.chat.generation import MAX_REPLY_TOKENS, generate_with_draft, stream_reply
from allm.chat.synthetic import Message, build_user_message
from allm.errors import AllmError
from allm.explain.findings import Findings
from allm.explain.statements import format_answer_tag, state_rationale, state_verdict
from allm.explain.verification import Verifier, split_sentences
from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor
from allm.results import Result
from allm.utils.logging import logger

MAX_QUESTION_CHARACTERS = 4000
TRUNCATION_WARNING = "The conversation exceeds the LLM's context, so the model no longer receives its oldest turns."
RATIONALE_QUESTION = "Is this voice real? Why?"


@dataclass(frozen=True)
class Turn:
    """One question and its reply.

    Attributes:
        question: The user's text.
        reply: The text that was shown.
        source: `llm` if `reply` is exactly what the LLM generated, and `template` if any sentence was replaced.
        raw_reply: The generated text before verification. None if the LLM did not run.
    """

    question: str
    reply: str
    source: str = "llm"
    raw_reply: str | None = None


class Conversation:
    """Replies to every question with the same text. It serves recordings and models that the LLM cannot discuss.

    Attributes:
        result: The detector's result, which is fixed before any question is read.
        turns: The questions and replies so far. Assign to it to continue an earlier conversation.
    """

    def __init__(self, result: Result, fixed_reply: str = "") -> None:
        self.result = result
        self.fixed_reply = fixed_reply
        self.turns: list[Turn] = []

    def ask(self, question: str, raw: bool = False) -> Generator[str]:
        """Yield the sentences of the reply as they are generated, and then append the turn to `turns`.

        Args:
            question: The user's text. An empty one asks for the rationale.
            raw: Skip verification.

        Raises:
            AllmError: If the question is too long.
        """
        question = question.strip() or RATIONALE_QUESTION
        if len(question) > MAX_QUESTION_CHARACTERS:
            raise AllmError(f"The question has {len(question):,} characters. The limit is {MAX_QUESTION_CHARACTERS:,}.")
        yield from self._generate_reply(question, raw)

    def _generate_reply(self, question: str, raw: bool) -> Iterator[str]:
        yield from split_sentences([self.fixed_reply])
        self.turns.append(Turn(question, self.fixed_reply, "template"))


class LLMConversation(Conversation):
    """Passes the audio tokens, the findings and all turns through the LLM.

    Args:
        model: A model whose chat adapter is usable.
        processor: The model's processor.
        result: The detector's result.
        encoder_features: The `encode_audio` output of the window that the LLM receives.
        findings: None for a model without a detector, whose replies cannot be verified.
    """

    def __init__(
        self,
        model: AllmModel,
        processor: AllmProcessor,
        result: Result,
        encoder_features: np.ndarray,
        findings: Findings | None,
    ) -> None:
        super().__init__(result)
        self.model = model
        self.processor = processor
        self.encoder_features = encoder_features
        self.findings = findings

    def generate_rationale(self) -> Turn:
        """Ask for the rationale. Any statement of the template rationale that the reply omits is added."""
        assert self.findings is not None
        expected_sentences = state_rationale(self.findings)
        raw_reply = self.generate_raw_reply(RATIONALE_QUESTION, draft=" ".join(expected_sentences))
        raw_sentences = list(split_sentences([raw_reply]))
        sentences = list(self._verify_sentences(raw_sentences, RATIONALE_QUESTION))
        verifier = Verifier(self.findings)
        verified_reply = " ".join(sentences)
        *expected_statements, answer_tag = expected_sentences
        missing = [text for text in expected_statements if not verifier.contains_statement(verified_reply, text)]
        is_in_template_wording = set(sentences) <= set(verifier.statements)
        if missing and is_in_template_wording:
            sentences = expected_sentences
        else:
            sentences = [*(sentence for sentence in sentences if sentence != answer_tag), *missing, answer_tag]
        source = "llm" if sentences == raw_sentences else "template"
        return Turn(RATIONALE_QUESTION, " ".join(sentences), source, raw_reply)

    def generate_raw_reply(self, question: str, draft: str) -> str:
        """Return the unverified reply to `question`, without recording the turn. A correct `draft` makes it faster."""
        return generate_with_draft(self.model, self.processor, self.build_inputs(question), draft)

    def build_inputs(self, question: str) -> BatchFeature:
        """Return the inputs of `generate`, without the oldest turns if they exceed the LLM's context.

        Raises:
            AllmError: If the question alone exceeds the context.
        """
        max_tokens = get_context_length(self.model) - MAX_REPLY_TOKENS
        for first_turn in range(len(self.turns) + 1):
            messages: list[Message] = []
            for turn in self.turns[first_turn:]:
                messages.append(build_user_message(turn.question, self.findings, is_first=not messages))
                messages.append({"role": "assistant", "content": turn.reply})
            messages.append(build_user_message(question, self.findings, is_first=not messages))
            text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = self.processor.build_chat_inputs([text], [self.encoder_features])
            if inputs["input_ids"].shape[1] <= max_tokens:
                if first_turn and TRUNCATION_WARNING not in self.result.warnings:
                    logger.warning(TRUNCATION_WARNING)
                    self.result = replace(self.result, warnings=[*self.result.warnings, TRUNCATION_WARNING])
                return inputs.to(self.model.device)
        raise AllmError(f"The prompt exceeds the {max_tokens:,} tokens that the LLM accepts. Shorten the question.")

    def _generate_reply(self, question: str, raw: bool) -> Iterator[str]:
        raw_sentences: list[str] = []

        def iter_raw_sentences() -> Iterator[str]:
            for sentence in split_sentences(stream_reply(self.model, self.processor, self.build_inputs(question))):
                raw_sentences.append(sentence)
                yield sentence

        sentences = []
        for sentence in iter_raw_sentences() if raw else self._verify_sentences(iter_raw_sentences(), question):
            sentences.append(sentence)
            yield sentence
        source = "llm" if sentences == raw_sentences else "template"
        self.turns.append(Turn(question, " ".join(sentences), source, " ".join(raw_sentences)))

    def _verify_sentences(self, sentences: Iterable[str], question: str) -> Iterator[str]:
        """Replace each sentence that fails verification, and omit repetitions."""
        if self.findings is None:
            yield from sentences
            return
        verifier = Verifier(self.findings)
        shown_sentences = set()
        for sentence in sentences:
            if not verifier.is_verified(sentence, question):
                is_tag = "answer>" in sentence
                sentence = format_answer_tag(self.findings.verdict) if is_tag else verifier.find_replacement(sentence)
            if sentence not in shown_sentences:
                shown_sentences.add(sentence)
                yield sentence
        if not shown_sentences:
            yield state_verdict(self.findings)


def get_context_length(model: AllmModel) -> int:
    """Return the maximum number of tokens that the LLM accepts."""
    return model.llm.config.max_position_embeddings
