"""Which generator of the training data a fake resembles."""

from allm.chat.tasks.base import GroundTruth
from allm.explain.statements import state_generator
from allm.explain.verification import Verifier


def build_answer(truth: GroundTruth) -> str:
    """Name the generator, or say that the model cannot."""
    return state_generator(truth.findings)


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require the name in the findings, or the statement that there is none."""
    return Verifier(truth.findings).contains_statement(reply, state_generator(truth.findings))
