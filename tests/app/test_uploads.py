import json
import urllib.error
import urllib.request
from contextlib import closing

import numpy as np
import psutil
import pytest
import requests
from support.server import (
    MAX_UPLOAD_BYTES,
    MULTIPART_HEADERS,
    MULTIPART_PREFIX,
    get_queue_length,
    open_connection,
    post_file,
    wait_until,
)
from support.tiny_models import synthesize_speech, write_audio


@pytest.mark.parametrize(
    ("request_kwargs", "expected_message"),
    [
        ({"data": b"RIFF"}, "not a multipart form"),
        ({"files": {"audio": b"RIFF"}}, "no file field"),
        ({"files": [("file", b"RIFF"), ("file", b"RIFF")]}, "Too many files"),
        ({"data": b"RIFF", "headers": MULTIPART_HEADERS}, "cannot be parsed"),
        ({"data": MULTIPART_PREFIX + b"RIFF", "headers": MULTIPART_HEADERS}, "no file field"),
        ({"files": {"file": b""}}, "empty"),
    ],
)
def test_detect_rejects_malformed_form(default_server, request_kwargs, expected_message):
    response = requests.post(f"{default_server.url}/detect", **request_kwargs)
    assert response.status_code in (400, 422)
    assert expected_message in response.json()["error"]


@pytest.mark.parametrize(("byte_count", "expected_status"), [(MAX_UPLOAD_BYTES, 422), (MAX_UPLOAD_BYTES + 1, 413)])
def test_size_limit_applies_to_exact_file_size(default_server, byte_count, expected_status):
    response = requests.post(f"{default_server.url}/detect", files={"file": bytes(byte_count)})
    assert response.status_code == expected_status


@pytest.mark.parametrize("length_headers", [{"Content-Length": 10**12}, {"Transfer-Encoding": "chunked"}])
def test_oversized_upload_is_rejected_before_body_ends(default_server, length_headers):
    with closing(open_connection(default_server)) as connection:
        connection.request("POST", "/detect", None, MULTIPART_HEADERS | length_headers)
        if "Transfer-Encoding" in length_headers:
            chunk_header = b"%x\r\n" % 10**9
            connection.send(chunk_header + MULTIPART_PREFIX + bytes(MAX_UPLOAD_BYTES + 100_000))
        response = connection.getresponse()
        assert response.status == 413
        assert "the limit is 3 MB" in json.load(response)["error"]
        assert get_queue_length(default_server) == 0


def test_size_error_reaches_client_that_sends_full_body_before_reading(default_server):
    request = urllib.request.Request(f"{default_server.url}/detect", bytes(10 * MAX_UPLOAD_BYTES), MULTIPART_HEADERS)
    with pytest.raises(urllib.error.HTTPError) as error_info:
        urllib.request.urlopen(request)
    assert "too large" in json.load(error_info.value)["error"]


def test_upload_is_not_retained_or_logged(default_server, server_directory, tmp_path):
    # 40 s of audio exceeds the in-memory buffer, so the upload is spooled to disk.
    path = write_audio(tmp_path / "confidential.wav", np.tile(synthesize_speech(), 40))
    for route in ("detect", "review"):
        assert post_file(f"{default_server.url}/{route}", path, explain="true").ok

    process = psutil.Process(default_server.process.pid)
    wait_until(lambda: not any(server_directory.name in file.path for file in process.open_files()))
    assert not list((server_directory / "tmp").iterdir())
    assert len(default_server.output_lines) == 1
