"""What speaks against the verdict."""

from allm.chat.tasks.base import GroundTruth
from allm.explain.statements import state_objection
from allm.explain.verification import Verifier


def build_answer(truth: GroundTruth) -> str:
    """Name the feature group that most opposes the verdict."""
    return state_objection(truth.findings)


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require that group and its effect, or the statement that there is none."""
    return Verifier(truth.findings).contains_statement(reply, state_objection(truth.findings))
