"""Why the model reached its verdict."""

from allm.chat.tasks.base import GroundTruth
from allm.explain.statements import state_rationale, state_reasons
from allm.explain.verification import Verifier


def build_answer(truth: GroundTruth) -> str:
    """Give the complete rationale."""
    return " ".join(state_rationale(truth.findings))


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require the main reason."""
    return Verifier(truth.findings).contains_statement(reply, state_reasons(truth.findings)[0])
