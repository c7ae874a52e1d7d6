"""A named feature's value, compared with real speech."""

from allm.chat.tasks.base import GroundTruth
from allm.explain.statements import state_value
from allm.explain.verification import Verifier


def build_answer(truth: GroundTruth) -> str:
    """Give the value and the reference range."""
    assert truth.feature is not None
    return state_value(truth.findings, truth.feature)


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require the value, the comparison and the range."""
    return Verifier(truth.findings).contains_statement(reply, build_answer(truth))
