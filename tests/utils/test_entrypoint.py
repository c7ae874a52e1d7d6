"""Exit codes, messages and signal handling, tested in subprocesses that import no slow library."""

import os
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest

import allm

SCRIPT_HEADER = """
import ctypes, os, signal, sys, time
from pathlib import Path
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
from allm.utils import signals
from allm.utils.atomic import write_atomically
from allm.utils.entrypoint import enter_cli_context
signals.GRACE_SECONDS = 1
def raise_sigint(): signal.raise_signal(signal.SIGINT)
def mark_finished(): Path("finished").touch()
with enter_cli_context():
"""
PRINT_TABLE = "from allm.utils.terminal import create_table, print_table; print_table(create_table('File'))"
INTERRUPTED_SCRIPTS = {
    "during write": "with write_atomically(Path('model')) as path: path.touch(); raise_sigint()",
    "during import": "try: raise_sigint()\nexcept KeyboardInterrupt: raise ImportError('initialization failed')",
    "in C callback": "ctypes.CFUNCTYPE(None)(raise_sigint)()",
    "suppressed": "try: raise_sigint()\nexcept BaseException: time.sleep(50)",
    "blocked in C": (
        "signal.pthread_sigmask(signal.SIG_BLOCK, [2]); os.kill(os.getpid(), 2); ctypes.CDLL(None).sleep(50)"
    ),
    "followed by SIGTERM": "try: raise_sigint()\nfinally: signal.raise_signal(signal.SIGTERM)",
}


def run_in_cli_context(directory, code, **streams):
    """Run `code` inside `enter_cli_context`, and return the exit code, stderr and the files left in `directory`."""
    script = SCRIPT_HEADER + textwrap.indent(code, "    ")
    environment = {**os.environ, "PYTHONUNBUFFERED": "", "PYTHONPATH": str(Path(allm.__file__).parents[1])}
    streams = {"stderr": subprocess.PIPE, **streams}
    process = subprocess.run(
        [sys.executable, "-c", script], text=True, cwd=directory, env=environment, timeout=60, **streams
    )
    return process.returncode, process.stderr, [path.name for path in directory.iterdir()]


@pytest.fixture
def closed_pipe():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    yield write_fd
    os.close(write_fd)


@pytest.mark.parametrize("code", INTERRUPTED_SCRIPTS.values(), ids=INTERRUPTED_SCRIPTS)
def test_sigint_exits_with_code_130(tmp_path, code):
    assert run_in_cli_context(tmp_path, f"{code}\nmark_finished()") == (130, "Stopped.\n", [])


def test_sigterm_removes_temporary_files(tmp_path):
    code = "with write_atomically(Path('model')) as path: path.touch(); signal.raise_signal(signal.SIGTERM)"
    assert run_in_cli_context(tmp_path, code) == (143, "Terminated.\n", [])


def test_exit_suppresses_triton_leak_report(tmp_path):
    pytest.importorskip("triton")
    assert run_in_cli_context(tmp_path, "import triton; print('last line', file=sys.stderr)") == (0, "last line\n", [])


def test_sigterm_in_forked_worker_does_not_terminate_parent(tmp_path):
    code = (
        "import warnings; warnings.filterwarnings('ignore', '.*use of fork')\n"
        "if not os.fork(): signal.raise_signal(signal.SIGTERM)\n"
        "os.wait(); time.sleep(1.5); mark_finished()"
    )
    assert run_in_cli_context(tmp_path, code) == (0, "", ["finished"])


@pytest.mark.parametrize("code", ["print('short output')", "print('long output' * 99_999)", PRINT_TABLE])
def test_closed_stdout_exits_with_code_141(tmp_path, closed_pipe, code):
    assert run_in_cli_context(tmp_path, code, stdout=closed_pipe) == (141, "Stopped: the output was closed.\n", [])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("code", ["print('short output')", PRINT_TABLE])
def test_stdout_on_full_disk_exits_with_code_2(tmp_path, code):
    with Path("/dev/full").open("w") as full_device:
        exit_code, stderr, _ = run_in_cli_context(tmp_path, code, stdout=full_device)
    assert (exit_code, stderr) == (2, "error: Cannot write the output (No space left on device). Free some space.\n")


def test_closed_stderr_does_not_fail_command(tmp_path, closed_pipe):
    code = "import logging; logging.getLogger('allm').info('step 1'); mark_finished()"
    assert run_in_cli_context(tmp_path, code, stderr=closed_pipe) == (0, None, ["finished"])


def test_out_of_memory_is_not_reported_as_damaged_model(tmp_path):
    code = (
        "from allm.utils.error_handling import wrap_model_read_errors\n"
        "with wrap_model_read_errors('model'): bytearray(1 << 60)"
    )
    exit_code, stderr, _ = run_in_cli_context(tmp_path, code)
    assert (exit_code, stderr.count("\n")) == (2, 1)
    assert stderr.startswith("error: Out of memory")


def test_unexpected_exception_prints_traceback(tmp_path):
    exit_code, stderr, _ = run_in_cli_context(tmp_path, "1 / 0")
    assert exit_code == 1
    assert "Traceback" in stderr


def test_cli_prints_version(run_cli):
    assert run_cli("--version") == (0, f"allm {version('allm')}\n", "")


def test_cli_without_command_lists_commands(run_cli):
    exit_code, _, stderr = run_cli()
    assert exit_code == 2
    assert "classify recordings" in stderr
