"""The work of `allm eval --explain` on one clip: its rationale, its held-out questions and its own conversation."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from allm.audio import Audio
from allm.audio_llm.chat_data import add_context
from allm.audio_llm.detector import AudioLLMDetector
from allm.chat.generation import MAX_REPLY_TOKENS, generate_with_draft
from allm.chat.session import Conversation, LLMConversation, get_context_length
from allm.chat.tasks.channel import apply_random_channel
from allm.data.rows import Trial
from allm.errors import AllmError, AudioError
from allm.eval.held_out_questions import assign_questions, iter_graded_replies
from allm.eval.rationale_checks import check_explanation
from allm.eval.reply_metrics import compare_answers
from allm.explain.ablation import EncodedWindow
from allm.explain.verification import Verifier
from allm.results import Result
from allm.scoring.postprocessing import get_decisive_segment

type Reply = dict[str, Any]  # a row of the replies file


class ClipExplainer:
    """Generates and grades all text about a clip, from one computation of its findings.

    Args:
        detector: The evaluated model.
        clip_ids: The ids of all clips, over which the held-out questions are distributed.
        seed: Random seed of the questions, the channels and the rationale checks.
    """

    def __init__(self, detector: AudioLLMDetector, clip_ids: Sequence[str], seed: int) -> None:
        self.detector = detector
        self.explainer = detector.build_explainer()
        self.questions_by_clip = assign_questions(clip_ids, seed)
        self.seed = seed

    def __call__(self, trial: Trial, audio: Audio, result: Result) -> tuple[dict[str, Any] | None, list[Reply]]:
        """Return the checked explanation, which is None if `result` has no score, and the graded replies."""
        audio = result.select_stream(audio)
        conversation = self._start_conversation(audio, result)
        explanation = None
        replies: list[Reply] = []
        if isinstance(conversation, LLMConversation) and (findings := conversation.findings):
            turn = conversation.generate_rationale()
            window = EncodedWindow(conversation.encoder_features, findings.feature_values)
            evidence = self.explainer.serialize_evidence(window, findings)
            explanation = {"rationale": turn.reply, "rationale_source": turn.source, **evidence}
            is_verified = Verifier(findings).is_reply_verified(turn.raw_reply or "", turn.question)
            replies.append(
                {"type": "rationale", "question": turn.question, "reply": turn.raw_reply, "verified": is_verified}
            )
            rng = np.random.default_rng([self.seed, xxhash.xxh3_64_intdigest(ascii(trial.id).encode())])
            encode_random_channel = partial(self._encode_random_channel, audio, result, rng)
            questions = self.questions_by_clip.get(trial.id, [])
            replies += iter_graded_replies(conversation, questions, encode_random_channel, rng)
        elif result.score is not None:
            explanation = self.detector.explain(audio, result, None)

        if explanation:
            explanation |= check_explanation(self.explainer, audio, result, explanation, self.seed)
        if trial.row.get("messages"):
            replies += _iter_message_replies(conversation, trial)
        return explanation, replies

    def _start_conversation(self, audio: Audio, result: Result) -> Conversation | None:
        if not self.detector.model.chat_projector:
            return None
        try:
            return self.detector.conversation(audio, result)
        except AudioError:
            return None

    @torch.no_grad()
    def _encode_random_channel(self, audio: Audio, result: Result, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        segment = get_decisive_segment(result)
        waveform = self.explainer.windowing.read_window(audio, segment.start, segment.end)
        waveform, channel = apply_random_channel(waveform, rng)
        model = self.detector.model
        (features,) = model.encode_audio([torch.from_numpy(waveform).to(model.device)])
        return features.cpu().numpy(), channel


def _iter_message_replies(conversation: Conversation | None, trial: Trial) -> Iterator[Reply]:
    """Generate each assistant turn of the row's `messages`, given the row's own earlier turns.

    If the LLM cannot discuss the clip, each reply is None and scores 0.

    Raises:
        AllmError: If a prompt exceeds the LLM's context.
    """
    messages = json.loads(trial.row["messages"])
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        reply = None
        if isinstance(conversation, LLMConversation):
            model, processor = conversation.model, conversation.processor
            prompt = add_context(messages[:index], conversation.findings)
            text = processor.apply_chat_template(prompt, add_generation_prompt=True)
            inputs = processor.build_chat_inputs([text], [conversation.encoder_features]).to(model.device)
            if inputs["input_ids"].shape[1] + MAX_REPLY_TOKENS > get_context_length(model):
                raise AllmError(
                    f"Row {trial.id}, turn {index + 1}: the conversation exceeds the LLM's context of "
                    f"{get_context_length(model):,} tokens. Shorten or split it."
                )
            reply = generate_with_draft(model, processor, inputs, draft=message["content"])
        yield {
            "type": "messages",
            "turn": index + 1,
            "question": messages[index - 1]["content"],
            "reply": reply,
            "expected": message["content"],
            **compare_answers(reply or "", message["content"]),
        }
