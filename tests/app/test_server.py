"""The `allm serve` process: start-up, shutdown and the load benchmark."""

import signal
import sys
from contextlib import closing

import psutil
import pytest
import requests
from support.server import (
    AUTHORIZATION_HEADERS,
    MULTIPART_HEADERS,
    MULTIPART_PREFIX,
    TIMEOUT_SECONDS,
    TOKEN,
    get_queue_length,
    open_connection,
    start_request,
    wait_until,
)

from allm.eval.bench import serve as serve_benchmark


def test_server_listens_on_loopback_by_default(default_server):
    connections = psutil.Process(default_server.process.pid).net_connections()
    listening_addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
    assert listening_addresses == ["127.0.0.1"]


def test_serve_benchmark_matches_cli_results(
    server_directory, server_environment, corpus_directory, monkeypatch, capsys
):
    monkeypatch.setenv("PYTHONPATH", server_environment["PYTHONPATH"])
    exit_code = serve_benchmark.main([str(server_directory / "toy"), "--data", str(corpus_directory), "--clips", "4"])
    assert exit_code == 0
    assert "200 of 200" in capsys.readouterr().out


def test_sigint_stops_server_with_requests_in_flight(server_directory, server_environment, pause_file, tmp_path):
    # A background job ignores SIGINT, and its child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    token_file = tmp_path / "token"
    token_file.write_text(f"\ufeff{TOKEN}\r\n")
    arguments = [server_directory / "blocking", "--token_file", token_file]

    with serve_benchmark.start_server(*arguments, env=server_environment) as server:
        assert requests.get(f"{server.url}/models").status_code == 401
        connections = [start_request(server, server_directory / "real.wav", route) for route in ("/detect", "/review")]
        partial_upload = open_connection(server)
        headers = {**MULTIPART_HEADERS, **AUTHORIZATION_HEADERS, "Content-Length": 10**6}
        partial_upload.request("POST", "/detect", MULTIPART_PREFIX, headers)
        wait_until(lambda: get_queue_length(server) == 3)

        server.process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):
            connections[0].getresponse()
        pause_file.unlink()
        assert server.process.wait(TIMEOUT_SECONDS) == 130
    assert "".join(server.output_lines[1:]).strip() == "Stopped."


def test_sigterm_stops_server_whose_detector_does_not_return(
    server_directory, server_environment, pause_file, batch_log
):
    with (
        serve_benchmark.start_server(server_directory / "blocking", env=server_environment) as server,
        closing(start_request(server, server_directory / "real.wav")),
    ):
        wait_until(batch_log.read_text)
        server.process.terminate()
        try:
            assert server.process.wait(TIMEOUT_SECONDS) == 0
        finally:
            pause_file.unlink()


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--port", "70000"], "--port must be"),
        (["--max_queue", "0"], "--max_queue must be above 0"),
        (["--max_upload_mb", "nan"], "--max_upload_mb must be a finite number above 0"),
        (["--max_hours", "0"], "--max_hours must be a finite number above 0"),
        (["--allowed_host", "https://lab.test"], "without a scheme"),
        (["--token_file", "missing"], "Cannot read the token"),
        (["--token_file", "blank"], "non-empty"),
        (["--port", "0"], "There is no model"),
    ],
)
def test_serve_rejects_invalid_arguments_in_one_line(run_cli, flags, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank").write_text("\n")
    exit_code, _, stderr = run_cli("serve", "missing", *flags)
    assert exit_code == 2
    assert expected_message in stderr
    assert stderr.count("\n") == 1


def test_serve_reports_port_in_use(run_cli, default_server, server_directory):
    port = default_server.url.rpartition(":")[2]
    _, _, stderr = run_cli("serve", server_directory / "toy", "--port", port)
    assert "Choose another --port" in stderr


def test_serve_reports_missing_extra(run_cli, server_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    _, _, stderr = run_cli("serve", server_directory / "toy")
    assert "-m pip install 'uvicorn>=" in stderr
