"""What `POST /chat` and `allm ask` share. This module does not need the `serve` extra."""

from typing import Any, TypeIs

lazy from allm.audio_llm.detector import AudioLLMDetector
lazy from allm.chat.session import Conversation
lazy from allm.detector import Detector


def supports_conversations(detector: Detector) -> TypeIs[AudioLLMDetector]:
    """Return whether `detector` has the method `conversation`."""
    return getattr(detector, "supports_conversations", False)


def serialize_last_turn(conversation: Conversation) -> dict[str, Any]:
    """Return the JSON object of the most recent turn, with the verdict that was fixed before any question."""
    turn = conversation.turns[-1]
    result = conversation.result
    return {
        "path": result.path,
        "verdict": result.verdict,
        "score": result.score,
        "p_fake": result.p_fake,
        "question": turn.question,
        "reply": turn.reply,
        "rationale_source": turn.source,
        "warnings": result.warnings,
    }
