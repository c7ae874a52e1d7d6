"""The listening socket, and the uvicorn server that runs on it."""

import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from allm.utils.error_handling import wrap_errors

WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a TCP socket that is bound to `host` and `port`, but not yet listening.

    Raises:
        AllmError: If `host` does not resolve, or the address cannot be bound.
    """
    with wrap_errors(
        f"Cannot listen on {host}, port {port}", "Choose another --port or --host.", OSError, UnicodeError
    ):
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def get_socket_url(listener: socket.socket) -> str:
    """Return the HTTP URL at which a client on this machine can reach `listener`."""
    host, port = listener.getsockname()[:2]
    host = WILDCARD_TO_LOOPBACK.get(host, host)
    is_ipv6 = ":" in host
    return f"http://[{host}]:{port}" if is_ipv6 else f"http://{host}:{port}"


class AppServer(uvicorn.Server):
    """A uvicorn server that writes no access log, and aborts open connections at shutdown."""

    def __init__(self, app: ASGIApp) -> None:
        # python_multipart would log bytes of a malformed upload.
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="error", access_log=False, server_header=False
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort every connection, so that each request sees a client disconnect and stops scoring."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)
