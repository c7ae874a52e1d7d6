"""The job behind `POST /chat`. It keeps no state between requests, so each one scores the recording again."""

from contextlib import closing
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from allm.app.chat_request import ChatRequest
from allm.app.conversations import serialize_last_turn
from allm.app.streaming import StreamingJob
from allm.app.upload_audio import open_upload_audio
from allm.errors import AllmError
lazy from allm.chat.session import Conversation


class ChatJob(StreamingJob):
    """Answers one question about one upload.

    Args:
        request: The upload, the model and the conversation.
        max_hours: The maximum duration of the recording.
    """

    def __init__(self, request: ChatRequest, max_hours: float) -> None:
        super().__init__()
        self._request = request
        self._max_hours = max_hours

    def run(self) -> None:
        """Buffer one `sentence` event for each sentence of the reply, and then one `turn` event."""
        conversation = self._restore_conversation()
        try:
            self._stream_reply(conversation)
        except AllmError as error:  # the question exceeds the LLM's context
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error
        self._events.append({"event": "turn", **serialize_last_turn(conversation)})

    def _restore_conversation(self) -> Conversation:
        request = self._request
        audio = open_upload_audio(request.upload, self._max_hours, request.upload.name)
        result = request.detector.detect(audio, per_channel=request.per_channel)
        if result.error:
            raise HTTPException(HTTPStatus.UNPROCESSABLE_CONTENT, result.error)
        conversation = request.detector.conversation(audio, result)
        conversation.turns = list(request.history)
        return conversation

    def _stream_reply(self, conversation: Conversation) -> None:
        with closing(conversation.ask(self._request.question)) as sentences:  # closing stops the generation
            for sentence in sentences:
                if self._request.upload.is_closed:
                    raise ClientDisconnect
                self._events.append({"event": "sentence", "text": sentence})
