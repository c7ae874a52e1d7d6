import pytest
import requests
from support.server import AUTHORIZATION_HEADERS, TOKEN, post_file


def test_server_exposes_no_pages_with_external_resources(default_server):
    for route in ("docs", "redoc", "openapi.json"):
        assert requests.get(f"{default_server.url}/{route}").status_code == 404
    assert "default-src 'none'" in requests.get(default_server.url).headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "LAB.test"}, 200),
        ({"Origin": "https://lab.test"}, 200),  # A reverse proxy has rewritten Host.
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_middleware_validates_host_and_origin(authenticated_server, server_directory, headers, expected_status):
    url = f"{authenticated_server.url}/detect"
    response = post_file(url, server_directory / "real.wav", headers=AUTHORIZATION_HEADERS | headers)
    assert response.status_code == expected_status


@pytest.mark.parametrize("authorization", [None, "Bearer ", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"])
def test_api_routes_except_health_require_token(authenticated_server, server_directory, authorization):
    url = authenticated_server.url
    headers = {"Authorization": authorization}
    for route in ("detect", "review", "chat"):
        assert post_file(f"{url}/{route}", server_directory / "real.wav", headers=headers).status_code == 401
    assert requests.get(f"{url}/models", headers=headers).status_code == 401
    assert requests.get(f"{url}/health").json()["status"] == "ok"
