"""Training conversations for the built-in tasks.

Feature values and channels are those of real windows. Verdicts, times and attributions are sampled independently of the
audio, so the LLM learns to report the findings in its context and never to form a verdict of its own.
"""

import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from allm.chat.questions import Question, sample_question
from allm.chat.tasks import TASKS
from allm.chat.tasks.base import GroundTruth
from allm.explain.ablation import VERDICT_SIGNS
from allm.explain.features import AcousticFeature
from allm.explain.findings import Findings
from allm.explain.groups import FeatureGroup
from allm.grounding.feature_sets import FeatureValues
from allm.results import Result, Segment
from allm.scoring.postprocessing import replace_segments

type Message = dict[str, Any]

CONSONANTS, VOWELS = "bdfghlmnprstvwx", "aeiou"
MAX_TURNS = 9
FOLLOW_UP_PROBABILITY = 0.25
# Questions that must be declined are the most diverse, and a rationale is the longest answer.
TASK_WEIGHTS = {"unknown": 2.0, "verdict": 1.5, "channel": 1.3}
FIRST_TURN_RATIONALE_PROBABILITY = 0.3


def sample_findings(
    feature_values: FeatureValues,
    features: Sequence[AcousticFeature],
    groups: Sequence[FeatureGroup],
    grounding_text: str,
    rng: np.random.Generator,
    verdict: str | None = None,
) -> Findings:
    """Sample plausible findings around a window's feature values. By default the verdict is random."""
    verdict = verdict or str(rng.choice(list(VERDICT_SIGNS)))
    probability = 0.45 + 0.55 * rng.beta(1.5, 0.6)
    window_count = int(rng.choice([1, rng.integers(2, 16), rng.integers(16, 900)], p=[0.45, 0.45, 0.1]))
    window_p_fakes = rng.beta(2, 1, window_count) if verdict == "fake" else rng.beta(1, 4, window_count)
    starts = 4.0 * np.arange(window_count) + rng.exponential(1.0)
    segments = [
        Segment(start, start + rng.uniform(1, 4), p_fake)
        for start, p_fake in zip(starts.tolist(), window_p_fakes.tolist(), strict=True)
    ]
    result = Result(None, "fake", 0.0, probability) if verdict == "fake" else Result(None, "real", 0.0, 1 - probability)

    mean_effect = rng.choice([-1.0, 0.3, 1.2], p=[0.1, 0.5, 0.4])
    effects = VERDICT_SIGNS[verdict] * rng.normal(mean_effect, 1.0, len(groups)) * (rng.random(len(groups)) < 0.7)
    group_effects = dict(zip(groups, effects.tolist(), strict=True))
    generator = _sample_generator_name(rng) if verdict == "fake" and rng.random() < 0.7 else None
    return Findings(
        replace_segments(result, segments), features, feature_values, group_effects, grounding_text, generator
    )


def build_user_message(question: str, findings: Findings | None, is_first: bool) -> Message:
    """Return a user message as the LLM receives it. The first one begins with the audio and the findings."""
    text = question + findings.render_lookup(question) if findings else question
    if not is_first:
        return {"role": "user", "content": text}
    context = findings.render_context() if findings else "\n"
    return {"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": context + text}]}


def build_conversation(
    findings: Findings, channel: str, rng: np.random.Generator, turn_count: int = 0
) -> list[Message]:
    """Sample questions about one recording, each with its answer. By default, `turn_count` is random."""
    task_names = [name for name in TASKS if findings.features or name != "feature_value"]
    weights = np.array([TASK_WEIGHTS.get(name, 1.0) for name in task_names])
    messages: list[Message] = []
    previous: Question | None = None
    for _ in range(turn_count or int(rng.integers(MAX_TURNS // 2, MAX_TURNS + 1))):
        task = str(rng.choice(task_names, p=weights / weights.sum()))
        if not messages and rng.random() < FIRST_TURN_RATIONALE_PROBABILITY:
            task = "reasons"
        is_follow_up = rng.random() < FOLLOW_UP_PROBABILITY
        question = sample_question(task, findings.features, rng, previous if is_follow_up else None)
        answer = TASKS[question.task].build_answer(GroundTruth(findings, channel, question.feature))
        messages.append(build_user_message(question.text, findings, is_first=not messages))
        messages.append({"role": "assistant", "content": answer})
        weights[task_names.index(question.task)] *= 0.05 if question.task == "reasons" else 0.5
        previous = question
    return messages


def _sample_generator_name(rng: np.random.Generator) -> str:
    """Return a random name, so that the LLM learns to copy any name and memorizes none."""
    syllable_count = int(rng.integers(2, 4))
    syllables = [f"{rng.choice(list(CONSONANTS))}{rng.choice(list(VOWELS))}" for _ in range(syllable_count)]
    suffixes = ["", "", "", "Net", "TTS", "GAN", "-VC", "2", " v3", f"_{rng.choice(list(string.digits))}"]
    name = f"{''.join(syllables)}{rng.choice(suffixes)}"
    return name[0].upper() + name[1:] if rng.random() < 0.6 else name
