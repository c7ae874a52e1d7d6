"""Read conversations from a `messages` column in trl's conversational format, or from `question` and `answer`."""

import json
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from allm.data.columns import SourceColumns
from allm.data.parsing import normalize_unicode, to_string
from allm.errors import AllmError

MESSAGE_EXAMPLE = '{"role": "user", "content": "Who is speaking?"}'
# The keys under which transformers' chat templates accept the file of an audio part.
AUDIO_PATH_KEYS = ("path", "audio", "url", "audio_url")


class Conversation(NamedTuple):
    """The validated messages of a row as JSON text, and the file that their audio part names, if any."""

    messages_json: str
    audio_path: str | None


def read_conversations(columns: SourceColumns) -> list[Conversation | None]:
    """Return the conversation of each row, or None for a row that has none.

    Raises:
        AllmError: A conversation is malformed. The message locates its row and its one-based turn.
    """
    table = columns.table
    if "question" in columns.names and "answer" not in columns.names:
        raise AllmError(
            f"{table.origin} has the column {columns.names['question']!r}, but no answer column. "
            "Select one with --columns answer=NAME, or ignore the questions with --columns question=."
        )
    if "question" not in columns.names:
        columns.names.pop("answer", None)
    if not {"messages", "question"} & columns.names.keys():
        return [None] * len(table)

    # `RawTable.parse_column` would convert the answer `3.0` to `3`.
    cells = [
        table.columns[columns.names[role]] if role in columns.names else [None] * len(table)
        for role in ("messages", "question", "answer")
    ]
    conversations = []
    for index, (messages, question, answer) in enumerate(zip(*cells, strict=True)):
        try:
            conversations.append(_parse_row(messages, question, answer))
        except ValueError as error:
            raise AllmError(f"{table.format_location(index)}: {error}.") from error
    return conversations


def resolve_audio_path(path: str, conversation: Conversation | None) -> str:
    """Return a row's `path`, or the file that its conversation names if `path` is empty.

    Raises:
        ValueError: `path` and the conversation name different files.
    """
    if not (conversation and conversation.audio_path):
        return path
    # `PureWindowsPath` accepts both separators. The two paths may be relative to different directories.
    row_parts, part_parts = (PureWindowsPath(normalize_unicode(text)).parts for text in (path, conversation.audio_path))
    if any(left != right for left, right in zip(reversed(row_parts), reversed(part_parts), strict=False)):
        raise ValueError(
            f"the row's audio is {path!r}, but its conversation names {conversation.audio_path!r}; name one file"
        )
    return path or conversation.audio_path


def _parse_row(messages_cell: Any, question: Any, answer: Any) -> Conversation | None:
    messages = _parse_messages_cell(messages_cell)
    if to_string(question) or to_string(answer):
        if messages:
            raise ValueError("the row has both messages and a question or an answer; keep one form")
        for name, value in (("question", question), ("answer", answer)):
            if not to_string(value):
                raise ValueError(f"the {name} is missing; write both the question and the answer, or neither")
        messages = [{"role": "user", "content": str(question)}, {"role": "assistant", "content": str(answer)}]
    return _validate_messages(messages) if messages else None


def _parse_messages_cell(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.strip():
        try:
            cell = json.loads(cell, strict=False)  # a spreadsheet cell may contain line breaks
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"the messages are not valid JSON ({error}); write a list such as [{MESSAGE_EXAMPLE}, ...]"
            ) from error
    if isinstance(cell, list):
        return cell
    if to_string(cell):
        raise ValueError(f"the messages must be a list such as [{MESSAGE_EXAMPLE}, ...], not {type(cell).__name__}")
    return []


def _validate_messages(messages: list[Any]) -> Conversation:
    validated_messages = []
    audio_parts: list[dict[str, Any]] = []
    previous_role = None
    for turn_number, message in enumerate(messages, 1):
        try:
            role = _parse_role(message, previous_role)
            text, turn_audio_parts = _parse_content(message.get("content"), role)
            audio_parts += turn_audio_parts
            if len(audio_parts) > 1:
                raise ValueError("this is a second audio part; a conversation is about one recording")
            if turn_number == len(messages) and role != "assistant":
                raise ValueError(f"the conversation ends with a {role} turn; end it with the assistant's answer")
        except ValueError as error:
            raise ValueError(f"turn {turn_number}: {error}") from error
        validated_messages.append({"role": role, "content": text})
        previous_role = role
    audio_paths = (part[key] for part in audio_parts for key in AUDIO_PATH_KEYS if isinstance(part.get(key), str))
    return Conversation(json.dumps(validated_messages, ensure_ascii=False), next(filter(None, audio_paths), None))


def _parse_role(message: Any, previous_role: str | None) -> str:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message must be an object with a role and content, such as {MESSAGE_EXAMPLE}")
    role = message["role"].strip().casefold()
    expected_roles = {None: ("system", "user"), "user": ("assistant",)}.get(previous_role, ("user",))
    if role not in expected_roles:
        raise ValueError(
            f"the role is {message['role'][:40]!r}, but must be {' or '.join(expected_roles)}; "
            "user and assistant turns alternate, after an optional system turn"
        )
    return role


def _parse_content(content: Any, role: str) -> tuple[str, list[dict[str, Any]]]:
    """Return the text and the audio parts of a message."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise ValueError('the content must be a string, or a list of parts such as {"type": "text", "text": "Why?"}')
    texts, audio_parts = [], []
    for part in parts:
        if part.get("type") == "audio" and role == "user":
            audio_parts.append(part)
        elif part.get("type") != "text":
            raise ValueError(
                f"a part has the type {str(part.get('type'))[:40]!r}; use text parts, and audio only in a user turn"
            )
        elif isinstance(part.get("text"), str):
            texts.append(part["text"].strip())
        else:
            raise ValueError('a text part has no string under "text"')
    text = "\n".join(filter(None, texts))
    if not text and not audio_parts:
        raise ValueError(f"the {role} message is empty")
    text.encode()  # rejects lone surrogates, which JSON escapes can express; `UnicodeError` is a `ValueError`
    return text, audio_parts
