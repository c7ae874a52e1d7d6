"""The prompts of GRPO: questions of the built-in tasks about clips that the detector has scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from allm.audio_llm.detector import AudioLLMDetector
from allm.audio_llm.precompute import sample_balanced_indices
from allm.chat.questions import Question, sample_question
from allm.chat.session import RATIONALE_QUESTION
from allm.chat.synthetic import FOLLOW_UP_PROBABILITY, Message, build_user_message, sample_findings
from allm.chat.tasks import TASKS
from allm.chat.tasks.base import GroundTruth
from allm.chat.tasks.channel import apply_random_channel
from allm.data.rows import get_column, get_row_audio
from allm.errors import AllmError
from allm.explain.findings import Findings
from allm.scoring.postprocessing import get_decisive_segment
from allm.utils.logging import track_progress

RATIONALE_PROBABILITY = 0.4
# A detector is nearly certain of its own training clips, so their findings alone would have few distinct numbers.
SAMPLED_FINDINGS_PROBABILITY = 0.5


class ScoredClip(NamedTuple):
    """A row, its findings, and the encoder features of its decisive window before and after a random `channel`."""

    row: Mapping[str, Any]
    findings: Findings
    encoder_features: np.ndarray
    channel_features: np.ndarray
    channel: str


@dataclass(frozen=True)
class Prompt:
    """One question, with everything that a reward may need.

    Attributes:
        messages: The conversation as the LLM receives it. It ends with the question.
        encoder_features: The (num_tokens, feature_dim) features of the audio.
        question: The text of the question, and its task.
        truth: What the task computes its answer from.
        row: The dataset row, with its `label` and any other columns.
    """

    messages: list[Message]
    encoder_features: np.ndarray
    question: Question
    truth: GroundTruth
    row: Mapping[str, Any]

    @property
    def expected_reply(self) -> str:
        """The task's own answer."""
        return TASKS[self.question.task].build_answer(self.truth)


def score_clips(
    detector: AudioLLMDetector, rows: Dataset, max_count: int, rng: np.random.Generator
) -> list[ScoredClip]:
    """Compute the findings of at most `max_count` class-balanced rows. Rows without a score are omitted.

    Raises:
        AllmError: If no row has a score.
    """
    explainer = detector.build_explainer()
    indices = sample_balanced_indices(np.array(get_column(rows, "label")) == "real", max_count, rng)
    clips = []
    for index in track_progress(indices.tolist(), "Computing findings", len(indices)):
        row = rows[index]
        audio = get_row_audio(row)
        result = detector.detect(audio)
        if result.score is None:
            continue
        segment = get_decisive_segment(result)
        waveform = explainer.windowing.read_window(result.select_stream(audio), segment.start, segment.end)
        channel_waveform, channel = apply_random_channel(waveform, rng)
        window, channel_window = explainer.scorer.encode_windows([waveform, channel_waveform])
        findings = explainer.compute_findings(window, result)
        clips.append(ScoredClip(row, findings, window.encoder_features, channel_window.encoder_features, channel))
    if not clips:
        raise AllmError("The model scored none of the training clips. Run allm detect on one of them for the reason.")
    return clips


def sample_prompt(clips: Sequence[ScoredClip], rng: np.random.Generator) -> Prompt:
    """Return a training question about a random clip. The turn before a follow-up has the task's own answer."""
    clip = clips[int(rng.integers(len(clips)))]
    findings = clip.findings
    if rng.random() < SAMPLED_FINDINGS_PROBABILITY:
        groups = list(findings.group_effects)
        findings = sample_findings(
            findings.feature_values, findings.features, groups, findings.grounding_text, rng, clip.row["label"]
        )

    questions = [Question(RATIONALE_QUESTION, "reasons")]
    if rng.random() >= RATIONALE_PROBABILITY:
        task_names = [name for name in TASKS if findings.features or name != "feature_value"]
        questions = [sample_question(str(rng.choice(task_names)), findings.features, rng)]
        if rng.random() < FOLLOW_UP_PROBABILITY:
            questions.append(sample_question(questions[0].task, findings.features, rng, previous=questions[0]))

    messages: list[Message] = []
    for question in questions:
        truth = GroundTruth(findings, clip.channel, question.feature)
        messages.append(build_user_message(question.text, findings, is_first=not messages))
        messages.append({"role": "assistant", "content": TASKS[question.task].build_answer(truth)})
    asks_about_channel = any(question.task == "channel" for question in questions)
    encoder_features = clip.channel_features if asks_about_channel else clip.encoder_features
    return Prompt(messages[:-1], encoder_features, questions[-1], truth, clip.row)
