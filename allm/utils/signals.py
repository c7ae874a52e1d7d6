"""Reliable termination on SIGINT and SIGTERM.

The handler raises `KeyboardInterrupt`, so that temporary files are removed. Three cases need more:

- An import converts the exception to another type. The exit code is then taken from the recorded signal.
- A callback from C, as in PyAV and openSMILE, suppresses it and returns a wrong result. `sys.unraisablehook` exits.
- A download or a collective operation blocks in C, so the handler never runs. A watchdog thread exits.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

GRACE_SECONDS = 4  # for cleanup, before the watchdog exits the process
TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STDERR_FD = 2
_SIGNAL_EXIT_CODE_BASE = 128


class _TerminationHandler:
    """The handler of `TERMINATION_SIGNALS`."""

    signal_number = 0  # the first signal received, or 0

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self.signal_number:  # a launcher follows Ctrl-C with its own signals
            return
        self._report_signal(signal_number)
        sys.unraisablehook = self._handle_unraisable
        if hasattr(signal, "SIGCHLD"):  # torch's handler would raise for each terminated DataLoader worker
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        raise KeyboardInterrupt

    def run_watchdog(self, wakeup_reader: socket.socket) -> None:
        """Exit `GRACE_SECONDS` after a signal. `wakeup_reader` receives it even while the main thread is in C code."""
        with wakeup_reader:
            while received := wakeup_reader.recv(1):
                signal_number = received[0]
                if _has_termination_handler(signal_number):  # a server may have installed its own handler
                    time.sleep(GRACE_SECONDS)
                    self._force_exit(signal_number)

    def _report_signal(self, signal_number: int) -> None:
        """Record the signal and print the final message. Later stderr output, from library teardown, is discarded."""
        self.signal_number = signal_number
        is_interrupt = signal_number == signal.SIGINT
        if not is_interrupt or os.environ.get("LOCAL_RANK", "0") == "0":
            time.sleep(0.2)  # `accelerate launch` forwards stderr, and drops output that coincides with its own SIGINT
            message = b"Stopped.\n" if is_interrupt else b"Terminated.\n"
            if os.isatty(STDERR_FD):
                message = b"\n" + message
            with suppress(OSError):
                os.write(STDERR_FD, message)
        redirect_to_devnull(STDERR_FD)

    def _handle_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            self._force_exit(self.signal_number)

    def _force_exit(self, signal_number: int) -> NoReturn:
        if not self.signal_number:
            self._report_signal(signal_number)
        os._exit(_SIGNAL_EXIT_CODE_BASE + self.signal_number)


@contextmanager
def handle_signals() -> Iterator[None]:
    """Exit on SIGINT or SIGTERM with a one-line message and the exit code 128 + the signal number.

    A signal that is already ignored or has a custom handler is left unchanged. Outside the main thread, this does
    nothing.
    """
    original_handlers = {}
    for signal_number in TERMINATION_SIGNALS:
        current_handler = signal.getsignal(signal_number)
        if current_handler in (signal.default_int_handler, signal.SIG_DFL):
            original_handlers[signal_number] = current_handler
    if not original_handlers or threading.current_thread() is not threading.main_thread():
        yield
        return

    handler = _TerminationHandler()
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    threading.Thread(target=handler.run_watchdog, args=(wakeup_reader,), daemon=True).start()
    original_wakeup_fd = signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    try:
        for signal_number in original_handlers:
            signal.signal(signal_number, handler)
        yield
    finally:
        signal.set_wakeup_fd(original_wakeup_fd)
        wakeup_writer.close()
        if handler.signal_number:
            raise SystemExit(_SIGNAL_EXIT_CODE_BASE + handler.signal_number) from None
        for signal_number, original_handler in original_handlers.items():
            signal.signal(signal_number, original_handler)


def redirect_to_devnull(fd: int) -> None:
    """Discard all further output to the file descriptor `fd`."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def _has_termination_handler(signal_number: int) -> bool:
    return isinstance(signal.getsignal(signal_number), _TerminationHandler)


def _reset_handlers_after_fork() -> None:
    """Restore the default handlers in a forked worker, so that it exits silently and only its parent reports."""
    for signal_number in TERMINATION_SIGNALS:
        if _has_termination_handler(signal_number):
            signal.signal(signal_number, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_handlers_after_fork)
