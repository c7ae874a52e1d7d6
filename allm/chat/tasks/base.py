"""The interface of a task."""

from typing import NamedTuple, Protocol

from allm.explain.features import AcousticFeature
from allm.explain.findings import Findings


class GroundTruth(NamedTuple):
    """What an answer is computed from.

    Attributes:
        findings: The detector's findings, which are also in the LLM's context.
        channel: A key of `channel.ANSWERS`. The LLM can infer it only from the audio tokens.
        feature: The feature that the question is about, if it is about one.
    """

    findings: Findings
    channel: str
    feature: AcousticFeature | None = None


class Task(Protocol):
    """A module that builds and grades the answers to one type of question."""

    def build_answer(self, truth: GroundTruth) -> str:
        """Return the training target."""

    def grade_reply(self, reply: str, truth: GroundTruth) -> bool:
        """Return whether `reply` answers the question correctly. Evaluation and GRPO both use it."""
