"""`allm serve`: serve detectors through a web page and an HTTP API."""

import argparse
import ipaddress
import math
import os
import signal
import sys
import threading
from contextlib import closing
from pathlib import Path

from allm.cli.arguments import MODEL_HELP, add_model_arguments, load_detector_from_args
from allm.errors import AllmError
from allm.utils.error_handling import wrap_errors
from allm.utils.imports import require_extra
from allm.utils.logging import logger
from allm.utils.paths import expand_path
from allm.utils.signals import GRACE_SECONDS
lazy from allm.app.job_queue import JobQueue
lazy from allm.app.model_identity import assign_model_names
lazy from allm.app.routes import create_app
lazy from allm.app.server import AppServer, bind_socket, get_socket_url
lazy from allm.app.uploads import BYTES_PER_MB

TOKEN_VARIABLE = "ALLM_TOKEN"
MAX_PORT = 65535


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm serve`."""
    parser.add_argument("models", metavar="MODEL", nargs="+", help=MODEL_HELP)
    parser.add_argument("--port", type=int, default=8000, help="TCP port; 0 selects a free one (default: %(default)s)")
    parser.add_argument(
        "--host", default="127.0.0.1", help="address to listen on (default: %(default)s, loopback only)"
    )
    parser.add_argument(
        "--allowed_host",
        action="append",
        default=[],
        metavar="NAME",
        help="an additional host name to accept in the Host header; may be repeated",
    )
    parser.add_argument(
        "--token_file",
        type=Path,
        help=f"file containing the bearer token that clients must send (default: ${TOKEN_VARIABLE}, or no token)",
    )
    parser.add_argument(
        "--max_upload_mb", type=float, default=2000, help="maximum upload size in MB (default: %(default)s)"
    )
    parser.add_argument(
        "--max_hours", type=float, default=24, help="maximum duration of a recording in hours (default: %(default)s)"
    )
    parser.add_argument(
        "--max_queue", type=int, default=32, help="maximum number of concurrent requests (default: %(default)s)"
    )
    add_model_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Load `args.models`, and serve them until SIGINT or SIGTERM."""
    require_extra("serve", "allm serve")
    _validate_arguments(args)
    token = _read_token(args.token_file)

    # Bind before loading the models, so that a port in use is reported immediately.
    with bind_socket(args.host, args.port) as listener, closing(JobQueue(args.max_queue)) as job_queue:
        served_names = assign_model_names(args.models)
        detectors = {}
        for served_name, model_name in zip(served_names, args.models, strict=True):
            detectors[served_name] = load_detector_from_args(model_name, args)
        max_upload_bytes = round(args.max_upload_mb * BYTES_PER_MB)
        app = create_app(detectors, job_queue, max_upload_bytes, args.max_hours, token, [args.host, *args.allowed_host])

        with wrap_errors(f"Cannot listen on port {args.port}", "Choose another --port.", OSError):
            listener.listen()
        bound_address = ipaddress.ip_address(listener.getsockname()[0])
        if not token and not bound_address.is_loopback:
            logger.warning(
                "Anyone who can reach this machine can use the server. Set %s to require a token.", TOKEN_VARIABLE
            )
        signal.signal(signal.SIGTERM, _handle_sigterm)
        logger.info("Serving %s at %s (Ctrl-C stops it)", ", ".join(served_names), get_socket_url(listener))
        AppServer(app).run([listener])
    return 0


def _handle_sigterm(*_: object) -> None:
    """Exit with code 0, as service managers expect, and within `GRACE_SECONDS` even if a detector does not return."""
    watchdog = threading.Timer(GRACE_SECONDS, os._exit, [0])
    watchdog.daemon = True
    watchdog.start()
    sys.exit()


def _validate_arguments(args: argparse.Namespace) -> None:
    if not 0 <= args.port <= MAX_PORT:
        raise AllmError(f"--port must be from 0 to {MAX_PORT}, got {args.port}.")
    for name in ("max_upload_mb", "max_hours"):
        if not 0 < getattr(args, name) < math.inf:
            raise AllmError(f"--{name} must be a finite number above 0, got {getattr(args, name)}.")
    if args.max_queue <= 0:
        raise AllmError(f"--max_queue must be above 0, got {args.max_queue}.")
    for host_name in args.allowed_host:
        if any(character in host_name for character in ":/*"):
            raise AllmError(
                "--allowed_host must be a host name without a scheme, port or wildcard, such as lab.example.org, "
                f"got {host_name!r}."
            )


def _read_token(token_file: Path | None) -> str | None:
    """Read the token from `token_file`, or else from the environment.

    No flag accepts the token itself, because other users of the machine could read it in the process list.
    """
    with wrap_errors(f"Cannot read the token in {token_file}", "Check --token_file.", OSError, UnicodeError):
        text = expand_path(token_file).read_text("utf-8-sig") if token_file else os.environ.get(TOKEN_VARIABLE)
    if text is None:
        return None
    token = text.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise AllmError(f"The token in {token_file or TOKEN_VARIABLE} must be one non-empty line of ASCII text.")
    return token
