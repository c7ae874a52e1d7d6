"""The `messages`, `question` and `answer` columns."""

import csv
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from allm import AllmError
from allm.data.loading import load_dataset
from allm.data.options import DataOptions

USER = {"role": "user", "content": 'Is it "café", or not?'}
ASSISTANT = {"role": "assistant", "content": "3.0"}
SYSTEM = {"role": "system", "content": "Be brief."}
AUDIO_PART = {"type": "audio", "path": "a.wav"}
USER_WITH_AUDIO = {"role": "user", "content": [AUDIO_PART, {"type": "text", "text": USER["content"]}]}


def write_rows(path, rows):
    """Write `rows` in the format that the suffix of `path` names."""
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".parquet":
        table = pa.Table.from_struct_array(pa.array(rows))
        audio = [{"bytes": b"audio", "path": row["path"]} for row in rows]
        pq.write_table(table.append_column("audio", pa.array(audio)), path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {name: json.dumps(cell) if isinstance(cell, list) else cell for name, cell in row.items()}
                )
    return str(path)


def load_rows(*paths, **options):
    return load_dataset(DataOptions(list(paths), **options), keep_conversations=True)["all"]


def get_conversations(rows):
    return [text and json.loads(text) for text in rows["messages"][:]]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("form", ["strings", "parts", "question"])
def test_rows_have_a_label_a_conversation_or_both(tmp_path, suffix, form):
    assistant_with_parts = {"role": "assistant", "content": [{"type": "text", "text": ASSISTANT["content"]}]}
    cells = {
        "strings": {"messages": [USER, ASSISTANT]},
        "parts": {"messages": [USER_WITH_AUDIO, assistant_with_parts]},
        "question": {"question": USER["content"], "answer": ASSISTANT["content"]},
    }[form]
    rows = [{"path": "a.wav", "label": "fake", **cells}, {"path": "a.wav", **cells}, {"path": "b.wav", "label": "real"}]
    path = write_rows(tmp_path / f"rows{suffix}", rows)
    loaded_rows = load_rows(path)
    assert loaded_rows["label"][:] == ["fake", None, "real"]
    assert get_conversations(loaded_rows) == [[USER, ASSISTANT], [USER, ASSISTANT], None]
    assert load_dataset(DataOptions([path]))["all"]["label"][:] == ["fake", "real"]


def test_saved_dataset_with_mixed_content_types_is_decoded(tmp_path):
    row = {"audio": {"bytes": b"audio", "path": "a.wav"}, "messages": [SYSTEM, USER_WITH_AUDIO, ASSISTANT]}
    datasets.Dataset.from_list([row], on_mixed_types="use_json").save_to_disk(tmp_path / "saved")
    assert get_conversations(load_rows(str(tmp_path / "saved"))) == [[SYSTEM, USER, ASSISTANT]]


def test_unlabeled_conversations_take_their_path_from_the_audio_part(tmp_path, caplog):
    path = write_rows(tmp_path / "chat.jsonl", [{"messages": [USER_WITH_AUDIO, ASSISTANT, USER, ASSISTANT]}] * 2)
    rows = load_rows(path)
    assert [audio["path"] for audio in rows["audio"][:]] == [str(tmp_path / "a.wav")] * 2
    assert rows["label"][:] == [None, None]
    assert "more than once" not in caplog.text
    with pytest.raises(AllmError, match="no row with a real or fake label"):
        load_dataset(DataOptions([path]))


def test_messages_column_exists_only_if_a_dataset_has_a_conversation(tmp_path):
    labeled_path = write_rows(tmp_path / "labels.csv", [{"path": "b.wav", "label": "real", "messages": ""}])
    chat_path = write_rows(tmp_path / "chat.csv", [{"path": "a.wav", "prompt": USER["content"], "reply": "3.0"}])
    assert "messages" not in load_rows(labeled_path).column_names
    rows = load_rows(labeled_path, chat_path, columns="question=prompt,question=,answer=reply,answer=")
    assert get_conversations(rows) == [None, [USER, ASSISTANT]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"messages": [USER, USER]}, "turn 2: the role is 'user', but must be assistant"),
        ({"messages": [ASSISTANT]}, "turn 1: .* must be system or user"),
        ({"messages": [USER, ASSISTANT, SYSTEM]}, "turn 3: the role is 'system'"),
        ({"messages": [USER, ASSISTANT, USER]}, "turn 3: the conversation ends with a user turn"),
        ({"messages": [USER, "yes"]}, "turn 2: a message must be an object"),
        ({"messages": [USER, {"role": "assistant"}]}, "turn 2: the content must be"),
        ({"messages": [USER, {"role": "assistant", "content": " "}]}, "turn 2: the assistant message is empty"),
        ({"messages": [USER, {"role": "assistant", "content": [AUDIO_PART]}]}, "turn 2: .* audio only in a user turn"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, ASSISTANT]}, "turn 1: .* 'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}, ASSISTANT]}, "turn 1: a text part"),
        ({"messages": [USER_WITH_AUDIO, ASSISTANT] * 2}, "turn 3: this is a second audio part"),
        ({"messages": json.dumps([USER, {"role": "assistant", "content": "\ud800"}])}, "turn 2: .* surrogates"),
        ({"messages": [USER_WITH_AUDIO, ASSISTANT], "path": "b.wav"}, "the row's audio is 'b.wav'"),
        ({"messages": str([USER, ASSISTANT])}, "the messages are not valid JSON"),
        ({"messages": USER}, "the messages must be a list"),
        ({"messages": [USER, ASSISTANT], "question": "Why?"}, "the row has both"),
        ({"question": "Why?"}, "the answer is missing"),
        ({}, "the label is missing; write real or fake, or add a conversation"),
    ],
)
def test_malformed_conversation_error_names_row_and_turn(tmp_path, cells, message):
    rows = [{"path": "a.wav", "question": "Why?", "answer": "No."}, {"path": "a.wav", **cells}]
    with pytest.raises(AllmError, match=f"rows.jsonl, line 2: {message}"):
        load_rows(write_rows(tmp_path / "rows.jsonl", rows))


def test_question_column_without_answer_column_is_rejected(tmp_path):
    path = write_rows(tmp_path / "rows.csv", [{"path": "a.wav", "label": "real", "question": "Why?", "reply": "No."}])
    with pytest.raises(AllmError, match="--columns answer=NAME"):
        load_rows(path)
