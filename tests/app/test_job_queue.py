import numpy as np
import pytest
from support.server import AUTHORIZATION_HEADERS, get_queue_length, post_file, start_request, wait_until
from support.tiny_models import synthesize_speech, write_audio


def test_full_queue_returns_503_then_recovers(authenticated_server, server_directory, pause_file):
    url = f"{authenticated_server.url}/detect"
    path = server_directory / "real.wav"
    connections = [start_request(authenticated_server, path) for _ in range(2)]
    wait_until(lambda: get_queue_length(authenticated_server) == 2)

    response = post_file(url, path, headers=AUTHORIZATION_HEADERS)
    assert response.status_code == 503
    assert int(response.headers["Retry-After"]) > 0
    assert "busy" in response.json()["error"]

    pause_file.unlink()
    assert [connection.getresponse().status for connection in connections] == [200, 200]
    assert post_file(url, path, headers=AUTHORIZATION_HEADERS).ok


@pytest.mark.parametrize("route", ["/detect", "/review"])
def test_client_disconnect_releases_slot_and_stops_job(
    authenticated_server, server_directory, pause_file, batch_log, route, tmp_path
):
    long_path = write_audio(tmp_path / "long.wav", np.tile(synthesize_speech(), 300))  # 100 batches
    running_connection = start_request(authenticated_server, long_path, route)
    wait_until(batch_log.read_text)
    queued_connection = start_request(authenticated_server, long_path, route)
    wait_until(lambda: get_queue_length(authenticated_server) == 2)

    queued_connection.close()
    running_connection.close()
    wait_until(lambda: get_queue_length(authenticated_server) == 0)

    pause_file.unlink()
    url = f"{authenticated_server.url}/detect"
    assert post_file(url, server_directory / "real.wav", headers=AUTHORIZATION_HEADERS).ok
    assert batch_log.read_text().count("batch") < 10
