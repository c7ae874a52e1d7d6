"""Setup and error reporting for commands and scripts. A library call does none of this."""

import atexit
import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import NoReturn, TextIO

from allm.errors import AllmError
from allm.utils.error_handling import FREE_SPACE_HINT, is_out_of_memory, wrap_errors
from allm.utils.logging import logger
from allm.utils.runtime import configure_process
from allm.utils.signals import STDERR_FD, handle_signals, redirect_to_devnull

EXIT_CODE_ERROR = 2
EXIT_CODE_INTERRUPTED = 130  # 128 + SIGINT
EXIT_CODE_BROKEN_PIPE = 141  # 128 + SIGPIPE


@contextmanager
def enter_cli_context() -> Iterator[None]:
    """Run the body of a command or script.

    This logs to stderr, handles termination signals and calls `configure_process`. An unexpected exception keeps its
    traceback.

    Raises:
        SystemExit: After a one-line message. The code is 2 for an `AllmError`, a full disk or a lack of memory, 130 for
            SIGINT, 141 for a closed stdout and 143 for SIGTERM.
    """
    atexit.register(_skip_final_garbage_collection)
    log_handler = logging.StreamHandler()
    if not logger.handlers:  # contexts nest when a script runs a command in-process
        logger.addHandler(log_handler)
    logger.setLevel(logging.INFO)
    try:
        with handle_signals(), wrap_errors("Cannot write the output", f"{FREE_SPACE_HINT}."), _flush_stdout_on_exit():
            configure_process()
            yield
    except AllmError as error:
        _exit_with_message(f"error: {error}", EXIT_CODE_ERROR)
    except KeyboardInterrupt:
        _exit_with_message("Stopped.", EXIT_CODE_INTERRUPTED)
    except BrokenPipeError:  # as in `allm detect ... | head`
        _exit_with_message("Stopped: the output was closed.", EXIT_CODE_BROKEN_PIPE)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        message = "error: Out of memory. Close other programs, or use a smaller model or another --device."
        _exit_with_message(message, EXIT_CODE_ERROR)
    finally:
        logger.removeHandler(log_handler)
        with suppress(OSError):  # a closed stderr does not fail the command
            _flush_stream(sys.stderr)


def run_script(module_name: str) -> NoReturn:
    """Import `module_name` inside `enter_cli_context`, and exit with the value of its `main(argv) -> int`.

    Call this at the top of a script, so that signals are also handled during its slow imports.
    """
    with enter_cli_context():
        module = import_module(module_name)
        raise SystemExit(module.main(sys.argv[1:]))


def _skip_final_garbage_collection() -> None:
    """Save the second that the final collection takes, and hide the leak report that triton's bindings then print."""
    gc.freeze()
    redirect_to_devnull(STDERR_FD)


@contextmanager
def _flush_stdout_on_exit() -> Iterator[None]:
    """Flush stdout while a write error can still be reported. Python's own flush at shutdown is too late."""
    try:
        yield
    finally:
        _flush_stream(sys.stdout)


def _flush_stream(stream: TextIO | None) -> None:
    if not stream:
        return
    try:
        stream.flush()
    except OSError:
        redirect_to_devnull(stream.fileno())  # otherwise the flush at shutdown fails again
        raise


def _exit_with_message(message: str, exit_code: int) -> NoReturn:
    with suppress(OSError):
        print(message, file=sys.stderr)
    raise SystemExit(exit_code) from None
