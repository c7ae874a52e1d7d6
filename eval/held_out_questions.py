"""The held-out questions of the built-in tasks: their assignment to clips, and the grading of a model's replies."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from allm.chat.questions import Question, fill_question, load_wordings
from allm.chat.session import LLMConversation, Turn
from allm.chat.tasks import TASKS
from allm.chat.tasks.base import GroundTruth
from allm.explain.verification import Verifier

MAX_QUESTIONS_PER_CLIP = 4


class HeldOutQuestion(NamedTuple):
    """A wording that training never uses.

    Attributes:
        task: The task that grades the reply.
        wording: The text, which may have a feature placeholder.
        previous_task: For a follow-up, the task of the question before it.
    """

    task: str
    wording: str
    previous_task: str | None = None


def assign_questions(clip_ids: Sequence[str], seed: int) -> dict[str, list[HeldOutQuestion]]:
    """Assign each held-out question to one random clip.

    If that exceeds `MAX_QUESTIONS_PER_CLIP`, every task's questions and follow-ups are sampled at the same rate.
    """
    rng = np.random.default_rng(seed)
    wordings = load_wordings("held_out")
    strata: dict[tuple[str, bool], list[HeldOutQuestion]] = defaultdict(list)
    for task, task_wordings in wordings["questions"].items():
        strata[task, False] = [HeldOutQuestion(task, wording) for wording in task_wordings]
    for item in wordings["follow_ups"]:
        strata[item["task"], True].append(HeldOutQuestion(item["task"], item["question"], item["after"]))

    quantiles: dict[Any, float] = {}
    for questions in strata.values():
        quantiles |= zip(questions, (rng.permutation(len(questions)) + rng.random()) / len(questions), strict=True)
    selected_questions = sorted(quantiles, key=quantiles.__getitem__)[: MAX_QUESTIONS_PER_CLIP * len(clip_ids)]

    questions_by_clip = defaultdict(list)
    clip_indices = rng.permutation(len(clip_ids))[: len(selected_questions)]
    for question, clip_index in zip(selected_questions, cycle(clip_indices), strict=False):
        questions_by_clip[clip_ids[clip_index]].append(question)
    return dict(questions_by_clip)


def iter_graded_replies(
    conversation: LLMConversation,
    questions: Sequence[HeldOutQuestion],
    encode_random_channel: Callable[[], tuple[np.ndarray, str]],
    rng: np.random.Generator,
) -> Iterator[dict[str, Any]]:
    """Ask each of `questions` in a new conversation, and yield its unverified reply with the grades.

    Questions about features are omitted for a model that has none.

    Args:
        conversation: Provides the model, the audio and the findings. It is not modified.
        questions: The questions of this clip.
        encode_random_channel: Returns the encoder features of the window after a random channel, and that channel.
        rng: Selects features, and the question before a follow-up.
    """
    findings = conversation.findings
    assert findings is not None
    for task, wording, previous_task in questions:
        if "feature_value" in (task, previous_task) and not findings.features:
            continue
        session = copy.copy(conversation)
        session.turns = []
        channel = "clean"  # only the channel task reads it
        if "channel" in (task, previous_task):
            session.encoder_features, channel = encode_random_channel()

        previous = None
        if previous_task:
            previous_wording = str(rng.choice(load_wordings("held_out")["questions"][previous_task]))
            previous = fill_question(previous_wording, previous_task, findings.features, rng)
            previous_reply = _ask_question(session, previous, GroundTruth(findings, channel, previous.feature))
            session.turns.append(Turn(previous.text, previous_reply["reply"]))
        question = fill_question(wording, task, findings.features, rng, previous)
        yield {
            "type": "follow_up" if previous else "question",
            "history": [{"question": turn.question, "reply": turn.reply} for turn in session.turns],
            **_ask_question(session, question, GroundTruth(findings, channel, question.feature)),
        }


def _ask_question(conversation: LLMConversation, question: Question, truth: GroundTruth) -> dict[str, Any]:
    task = TASKS[question.task]
    expected_reply = task.build_answer(truth)
    reply = conversation.generate_raw_reply(question.text, draft=expected_reply)
    return {
        "task": question.task,
        "question": question.text,
        "reply": reply,
        "expected": expected_reply,
        "correct": task.grade_reply(reply, truth),
        "verified": Verifier(truth.findings).is_reply_verified(reply, question.text),
    }
