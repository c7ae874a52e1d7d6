"""Questions that the model cannot answer from audio forensics, such as who is speaking."""

from allm.chat.tasks.base import GroundTruth

REFUSAL = "I cannot know that."


def build_answer(truth: GroundTruth) -> str:
    """Decline, and say what the model does."""
    return f"{REFUSAL} I only analyse how the voice was made."


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require the refusal."""
    return REFUSAL in reply
