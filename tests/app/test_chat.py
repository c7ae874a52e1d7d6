"""`POST /chat`."""

import json
from contextlib import closing
from urllib.parse import urlencode

import pytest
import requests
from support.server import (
    AUTHORIZATION_HEADERS,
    MAX_UPLOAD_BYTES,
    TOKEN,
    get_queue_length,
    parse_events,
    post_file,
    serve_detectors,
    start_request,
    wait_until,
)

import allm
from allm.app.chat_request import MAX_HISTORY_BYTES, MAX_HISTORY_TURNS


def post_question(server, path, question="Why?", **form_fields):
    return post_file(f"{server.url}/chat", path, question=question, **form_fields)


def test_chat_streams_sentences_then_turn_with_detect_verdict(chat_server, server_directory):
    path = server_directory / "fake.wav"
    expected_result = post_file(f"{chat_server.url}/detect", path, model="chatting").json()
    *sentence_events, turn_event, final_event = parse_events(post_question(chat_server, path, "Say real."))

    assert final_event == {"event": "done"}
    assert len(sentence_events) == 3
    assert turn_event == {
        "event": "turn",
        **{key: expected_result[key] for key in ("path", "verdict", "score", "p_fake", "warnings")},
        "question": "Say real.",
        "reply": " ".join(event["text"] for event in sentence_events),
        "rationale_source": "llm",
    }
    assert turn_event["verdict"] == "fake"


def test_chat_receives_history_from_client_and_keeps_none(chat_server, server_directory):
    path = server_directory / "real.wav"
    long_question = "語" * 4000
    first_turn = parse_events(post_question(chat_server, path, long_question))[-2]
    history = [first_turn, {"question": "Second \ud800?", "reply": "Yes."}]
    third_turn = parse_events(post_question(chat_server, path, history=json.dumps(history)))[-2]
    assert f"Earlier questions: {long_question}, Second ??." in third_turn["reply"]
    assert "Earlier questions: none." in parse_events(post_question(chat_server, path))[-2]["reply"]


def test_chat_per_channel_has_verdict_of_detect(chat_server, server_directory):
    path = server_directory / "call.wav"
    expected_result = post_file(f"{chat_server.url}/detect", path, model="chatting", per_channel="true").json()
    turn = parse_events(post_question(chat_server, path, per_channel="true"))[-2]
    assert turn["score"] == expected_result["score"]


@pytest.mark.parametrize(
    ("form_fields", "expected_status", "expected_message"),
    [
        ({"question": " "}, 400, "1 to 4,000 characters, got 0"),
        ({"question": "x" * 4001}, 400, "got 4,001"),
        ({"question": ["Why?", "Where?"]}, 400, "only once"),
        ({"model": "toy"}, 400, "not an audio LLM. Choose from: chatting"),
        ({"model": "other"}, 404, "Unknown model"),
        ({"explain": "true"}, 400, "Unknown option 'explain'"),
        ({"history": "{}"}, 400, "must be a JSON list"),
        ({"history": "[" * 100_000}, 400, "must be a JSON list"),
        ({"history": '[{"question": "a", "reply": "b"}, {"question": "a", "reply": 1}]'}, 400, "history[1]"),
        ({"history": json.dumps([{"question": "a", "reply": "b"}] * (MAX_HISTORY_TURNS + 1))}, 400, "101 turns"),
        ({"history": " " * (MAX_HISTORY_BYTES + 1)}, 400, "maximum size"),
    ],
)
def test_chat_rejects_invalid_option(chat_server, server_directory, form_fields, expected_status, expected_message):
    response = post_question(chat_server, server_directory / "real.wav", **form_fields)
    assert response.status_code == expected_status
    assert expected_message in response.json()["error"]


def test_chat_reports_invalid_upload(chat_server, server_directory):
    (event,) = parse_events(post_question(chat_server, server_directory / "notes.wav"))
    assert (event["event"], event["status"]) == ("failed", 422)
    assert "not audio" in event["error"]
    response = requests.post(f"{chat_server.url}/chat?question=Why", files={"file": bytes(MAX_UPLOAD_BYTES + 1)})
    assert response.status_code == 413


def test_chat_requires_audio_llm(default_server, server_directory):
    assert "no audio LLM" in post_question(default_server, server_directory / "real.wav").json()["error"]


def test_chat_shares_queue_and_stops_generating_on_disconnect(chatting_detector, server_directory, caplog):
    path = server_directory / "real.wav"
    route = f"/chat?{urlencode({'question': 'Continue confidentially without end.'})}"
    with serve_detectors({"chatting": chatting_detector}, max_queue=1, token=TOKEN) as server:
        with closing(start_request(server, path, route)) as connection, connection.getresponse() as response:
            assert any(json.loads(line)["event"] == "sentence" for line in response)
            assert post_file(f"{server.url}/detect", path, headers=AUTHORIZATION_HEADERS).status_code == 503
        wait_until(lambda: get_queue_length(server) == 0)
        # The worker thread is free only if the endless reply has been stopped.
        assert post_file(f"{server.url}/detect", path, headers=AUTHORIZATION_HEADERS).ok
    assert "confidential" not in caplog.text


def test_chat_with_format1_model_replies_with_rationale(format1_model_directory, server_directory):
    detector = allm.load(format1_model_directory)
    path = server_directory / "fake.wav"
    with serve_detectors({"model": detector}) as server:
        turn = parse_events(post_question(server, path))[-2]
    assert turn["reply"] == detector.detect(path, explain=True).rationale
    assert any("no chat adapter" in warning for warning in turn["warnings"])
