"""Whether the voice is real, and with what confidence."""

from allm.chat.tasks.base import GroundTruth
from allm.explain.statements import format_answer_tag, state_verdict
from allm.explain.verification import Verifier


def build_answer(truth: GroundTruth) -> str:
    """State the verdict and its probability, and end with the answer tag."""
    return f"{state_verdict(truth.findings)} {format_answer_tag(truth.findings.verdict)}"


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require the verdict with its probability."""
    return Verifier(truth.findings).contains_statement(reply, state_verdict(truth.findings))
