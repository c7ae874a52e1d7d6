"""Where in the recording the voice is most likely to be fake."""

from allm.chat.tasks.base import GroundTruth
from allm.explain.statements import state_timeline
from allm.explain.verification import Verifier


def build_answer(truth: GroundTruth) -> str:
    """Give the most suspect time range, and the number of suspect windows."""
    return " ".join(state_timeline(truth.findings))


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require the time range."""
    return Verifier(truth.findings).contains_statement(reply, state_timeline(truth.findings)[0])
