"""The parsed and validated form of a `POST /chat` request."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from starlette.exceptions import HTTPException

from allm.app.conversations import supports_conversations
from allm.app.detection_request import parse_boolean, validate_model_name, validate_option_names
from allm.app.uploads import Upload
from allm.detector import Detector
lazy from allm.audio_llm.detector import AudioLLMDetector
lazy from allm.chat.session import MAX_QUESTION_CHARACTERS, Turn

CHAT_OPTIONS = ("model", "question", "history", "per_channel")
MAX_HISTORY_BYTES = 262_144
MAX_HISTORY_TURNS = 100
HISTORY_FORMAT = 'a JSON list of objects with the strings "question" and "reply"'


@dataclass(frozen=True)
class ChatRequest:
    """An upload, the model that discusses it, the earlier turns and the new question."""

    upload: Upload
    detector: AudioLLMDetector
    question: str
    history: list[Turn]
    per_channel: bool

    @classmethod
    def from_fields(
        cls, upload: Upload, fields: Sequence[tuple[str, str]], detectors: Mapping[str, Detector]
    ) -> ChatRequest:
        """Build a request from the `(name, value)` pairs of the query string and the form.

        Raises:
            HTTPException: With status 404 for a model that is not in `detectors`, or 400 for an invalid option.
        """
        validate_option_names(fields, CHAT_OPTIONS)
        options = dict(fields)
        if len(options) < len(fields):
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"/chat accepts each of {', '.join(CHAT_OPTIONS)} only once.")
        return cls(
            upload,
            _select_detector(options.get("model"), detectors),
            _parse_question(options.get("question", "")),
            _parse_history(options.get("history", "[]")),
            parse_boolean("per_channel", options.get("per_channel", "false")),
        )


def _select_detector(model_name: str | None, detectors: Mapping[str, Detector]) -> AudioLLMDetector:
    """Return the model named `model_name`, or by default the first audio LLM."""
    audio_llms = {name: detector for name, detector in detectors.items() if supports_conversations(detector)}
    if not audio_llms:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "This server has no audio LLM. Use /detect with explain=true.")
    if model_name is None:
        return next(iter(audio_llms.values()))
    validate_model_name(model_name, detectors)
    if model_name not in audio_llms:
        message = f"Model {model_name!r} is not an audio LLM. Choose from: {', '.join(audio_llms)}."
        raise HTTPException(HTTPStatus.BAD_REQUEST, message)
    return audio_llms[model_name]


def _parse_question(text: str) -> str:
    question = text.strip()
    if not 0 < len(question) <= MAX_QUESTION_CHARACTERS:
        message = f"Option question must have 1 to {MAX_QUESTION_CHARACTERS:,} characters, got {len(question):,}."
        raise HTTPException(HTTPStatus.BAD_REQUEST, message)
    return question


def _parse_history(text: str) -> list[Turn]:
    try:
        items = json.loads(text)
    except ValueError, RecursionError:
        items = None
    if not isinstance(items, list):
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"Option history must be {HISTORY_FORMAT}.")
    if len(items) > MAX_HISTORY_TURNS:
        message = f"Option history has {len(items):,} turns, and the limit is {MAX_HISTORY_TURNS}. Omit the oldest."
        raise HTTPException(HTTPStatus.BAD_REQUEST, message)

    turns = []
    for index, item in enumerate(items):
        match item:
            case {"question": str(question), "reply": str(reply)}:
                turns.append(Turn(_replace_surrogates(question), _replace_surrogates(reply)))
            case _:
                message = f"history[{index}] is invalid. Option history must be {HISTORY_FORMAT}."
                raise HTTPException(HTTPStatus.BAD_REQUEST, message)
    return turns


def _replace_surrogates(text: str) -> str:
    """JSON escapes can encode unpaired surrogates, which tokenizers reject."""
    return text.encode(errors="replace").decode()
