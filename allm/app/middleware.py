"""Access control and security headers: Host and Origin validation, and bearer token authentication."""

import asyncio
import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from allm.app.error_handling import build_error_response, report_failure

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
DRAIN_TIMEOUT_SECONDS = 30


def verify_token(headers: Headers, expected_token: str | None) -> None:
    """Check the request's bearer token in constant time. If `expected_token` is None, accept every request.

    Raises:
        HTTPException: With status 401 if the token is missing or incorrect.
    """
    if expected_token is None:
        return
    scheme, _, received_token = headers.get("authorization", "").partition(" ")
    # Digests have a fixed length, so the comparison time does not reveal the token's length.
    is_match = hmac.compare_digest(_hash_token(received_token), _hash_token(expected_token))
    if not (is_match and scheme.lower() == "bearer"):
        message = "This server requires a token. Send it in the header `Authorization: Bearer TOKEN`."
        raise HTTPException(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})


class SecurityMiddleware:
    """ASGI middleware that validates Host and Origin, adds `SECURITY_HEADERS`, and converts exceptions to status 500.

    Args:
        app: The wrapped application.
        allowed_hosts: The host names to accept in addition to `localhost` and IP addresses.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str]) -> None:
        self.app = app
        self.allowed_hosts = {host_name.lower() for host_name in allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        channel = _RequestChannel(scope, receive, send)
        rejection_reason = self._get_rejection_reason(Headers(scope=scope))
        handler = build_error_response(HTTPStatus.FORBIDDEN, rejection_reason) if rejection_reason else self.app
        try:
            await handler(scope, channel.receive_message, channel.send_message)
        except ClientDisconnect:
            pass
        except Exception as error:
            message = report_failure(error)
            if not channel.has_response_started:
                response = build_error_response(HTTPStatus.INTERNAL_SERVER_ERROR, message)
                await response(scope, channel.receive_message, channel.send_message)

    def _get_rejection_reason(self, headers: Headers) -> str | None:
        """Return the reason to reject a DNS rebinding or cross-origin request, or None to accept the request.

        Another site can resolve its own domain to this machine, but it cannot forge Origin or use an IP address as
        its host name.
        """
        host = headers.get("host", "").lower()
        host_name = _parse_host_name(host)
        is_allowed_host = host_name == "localhost" or host_name in self.allowed_hosts or _is_ip_address(host_name)
        if not is_allowed_host:
            return "The server does not accept this host name. Use its IP address, or start it with --allowed_host."

        origin = headers.get("origin", "").lower()
        is_same_origin = origin.partition("://")[2] == host
        is_proxy_origin = any(origin == f"https://{allowed_host}" for allowed_host in self.allowed_hosts)
        if origin and not (is_same_origin or is_proxy_origin):
            return "Cross-origin requests are not allowed."
        return None


class _RequestChannel:
    """Wraps one request's `receive` and `send`, to add `SECURITY_HEADERS` and to drain an unread request body.

    Many clients send the entire body before they read the response. If the connection closed after an early error
    response, they would report a broken pipe instead of the error message.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.has_response_started = False
        self._has_unread_body = scope["method"] == "POST"
        self._receive = receive
        self._send = send

    async def receive_message(self) -> Message:
        message = await self._receive()
        self._has_unread_body = message.get("more_body", False)
        return message

    async def send_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.has_response_started = True
            headers = MutableHeaders(scope=message)
            headers.update(SECURITY_HEADERS)
            if self._has_unread_body:
                headers["Connection"] = "close"
        elif self._has_unread_body and not message.get("more_body"):
            # Send the last chunk now, but end the response only after the request body is drained.
            await self._send({**message, "more_body": True})
            await self._drain_body()
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _drain_body(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                while self._has_unread_body:
                    await self.receive_message()


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.strip().encode()).digest()


def _parse_host_name(host_header: str) -> str:
    """Return `host_header` without its port, or an empty string if it is malformed."""
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _is_ip_address(host_name: str) -> bool:
    try:
        ipaddress.ip_address(host_name)
    except ValueError:
        return False
    return True
