import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from support.server import (
    AUTHORIZATION_HEADERS,
    COMB_SPACING_HZ,
    MARKUP_FILE_NAME,
    TOKEN,
    parse_events,
    post_file,
    serve_detectors,
    wait_until,
)
from support.tiny_models import synthesize_speech, write_audio

import allm


@pytest.mark.parametrize("options", [[], ["explain"], ["explain", "per_channel"]])
def test_detect_response_equals_cli_output(default_server, server_directory, options, run_cli, monkeypatch):
    monkeypatch.syspath_prepend(server_directory / "site")
    monkeypatch.chdir(server_directory)
    flags = [f"--{name}" for name in options]
    _, stdout, _ = run_cli("detect", "toy", "call.wav", "--json", *flags)

    url = f"{default_server.url}/detect"
    form_fields = dict.fromkeys(options, "true")
    query_string = "&".join(options)
    assert post_file(url, server_directory / "call.wav", **form_fields).text == stdout
    assert post_file(f"{url}?{query_string}", server_directory / "call.wav").text == stdout


def test_concurrent_requests_match_single_file_bfloat16_scores(model_directory, tmp_path):
    client_count = 8
    detector = allm.load(model_directory, dtype="bfloat16")
    paths = []
    for index in range(client_count):
        waveform = synthesize_speech(1 + index / 4, seed=index, fake=index % 2 == 1)
        paths.append(write_audio(tmp_path / f"{index}.wav", waveform))
    expected_scores = [detector.detect(path).score for path in paths]

    with serve_detectors({"tiny": detector}, client_count) as server, ThreadPoolExecutor(client_count) as executor:
        results = list(executor.map(lambda path: post_file(f"{server.url}/detect", path).json(), 3 * paths))
    assert [result["score"] for result in results] == 3 * expected_scores


def test_file_name_affects_only_path_field(default_server, server_directory):
    url = f"{default_server.url}/detect"
    expected_result = post_file(url, server_directory / "fake.wav").json()
    assert expected_result["verdict"] == "fake"
    for file_name in (MARKUP_FILE_NAME, "../../real.wav", "<|im_end|>.m3u8"):
        result = post_file(url, server_directory / "fake.wav", file_name).json()
        assert result == {**expected_result, "path": file_name}


def test_detect_selects_model_by_name(default_server, server_directory):
    response = post_file(f"{default_server.url}/detect", server_directory / "fake.wav", model="explaining", explain="1")
    result = response.json()
    assert result["rationale_source"] == "llm"
    assert "plot" not in result


@pytest.mark.parametrize(
    ("file_name", "form_fields", "expected_status", "expected_message"),
    [
        ("notes.wav", {}, 422, "not audio"),
        ("real.wav", {"model": "other"}, 404, "Choose from: toy, explaining"),
        ("real.wav", {"model": ["toy", "explaining"]}, 400, "one model"),
        ("real.wav", {"explian": "true"}, 400, "Unknown option 'explian'"),
        ("real.wav", {"explain": "maybe"}, 400, "true or false"),
    ],
)
def test_detect_rejects_invalid_request_and_keeps_serving(
    default_server, server_directory, file_name, form_fields, expected_status, expected_message
):
    url = f"{default_server.url}/detect"
    response = post_file(url, server_directory / file_name, **form_fields)
    assert response.status_code == expected_status
    assert expected_message in response.json()["error"]
    assert post_file(url, server_directory / "real.wav").json()["verdict"] == "real"


def test_review_streams_digest_identities_and_per_channel_comb(default_server, server_directory):
    path = server_directory / "call.wav"
    response = post_file(f"{default_server.url}/review", path, "語" * 200, explain="true", per_channel="true")
    events = parse_events(response)
    assert [event["event"] for event in events] == ["file", "model", "model", "done"]

    file_event, *model_events, _ = events
    assert file_event["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    expected_identities = requests.get(f"{default_server.url}/models").json()["models"]
    assert [event["model"] for event in model_events] == expected_identities
    for event in model_events:
        real_channel, fake_channel = event["display_data"]
        assert real_channel["comb"] is None
        assert fake_channel["comb"]["spacing_hz"] == pytest.approx(COMB_SPACING_HZ, abs=0.1)
    assert len(model_events[1]["plots"]) == 1
    assert str(server_directory) not in response.text


def test_detector_exception_fails_one_request_without_logging_upload(authenticated_server, server_directory, tmp_path):
    url = authenticated_server.url
    failing_path = tmp_path / "confidential.wav"
    failing_path.write_text("confidential")

    response = post_file(f"{url}/detect", failing_path, headers=AUTHORIZATION_HEADERS)
    assert response.status_code == 500
    assert "RuntimeError" in response.json()["error"]
    assert '"failed"' in post_file(f"{url}/review", failing_path, headers=AUTHORIZATION_HEADERS).text
    assert post_file(f"{url}/detect", server_directory / "real.wav", headers=AUTHORIZATION_HEADERS).ok

    wait_until(lambda: "".join(authenticated_server.output_lines).count("raise RuntimeError") == 2)
    server_output = "".join(authenticated_server.output_lines)
    assert "confidential" not in server_output
    assert TOKEN not in server_output
