"""What all benchmarks share: arguments, timing, peak memory, subprocesses and table output.

This module imports only light dependencies, because they count toward the peak memory of each job.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

import allm
from allm.data.arguments import add_data_arguments
from allm.errors import AllmError
from allm.utils.entrypoint import enter_cli_context
from allm.utils.runtime import KERNEL_CACHE_VARIABLES
lazy from allm.detector import Detector

GB_PER_MAXRSS_UNIT = (1 if sys.platform == "darwin" else 1024) / 1e9
# A child process inherits its parent's peak memory, so this minimal launcher starts the measured process.
LAUNCHER_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print(f"\\n{[time.perf_counter() - start, usage.ru_maxrss]}")
sys.exit(os.waitstatus_to_exitcode(status))
"""

type Row = Sequence[object]


class Measurement(NamedTuple):
    """A result, with its wall time and the peak resident memory of the largest process that computed it."""

    result: Any
    seconds: float
    peak_gb: float


def create_parser(description: str | None, model_help: str = "", clip_count: int = 0) -> argparse.ArgumentParser:
    """Create a parser with the data flags, `MODEL` if `model_help` is given, and `--clips` if `clip_count` is."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if model_help:
        parser.add_argument("model", metavar="MODEL", help=model_help)
    if clip_count:
        parser.add_argument("--clips", type=_parse_clip_count, default=clip_count, help="default: %(default)s")
    add_data_arguments(parser)
    return parser


def load_model[D: Detector](model: str, expected_class: type[D], dtype: str = "auto") -> D:
    """Load `model`, and raise `AllmError` unless it is an instance of `expected_class`."""
    detector = allm.load(model, dtype=dtype)
    if not isinstance(detector, expected_class):
        raise AllmError(f"Expected a {expected_class.__name__}, but {model} is a {type(detector).__name__}.")
    return detector


def run_main(main: Callable[[], int | None]) -> NoReturn:
    """Call `main` with the logging and error handling of a command, and exit with its result."""
    with enter_cli_context():
        sys.exit(main())


def measure_call(function: Callable[..., Any], *arguments: object) -> Measurement:
    """Call `function` in this process. The peak memory is that of the process so far."""
    start = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - start
    return Measurement(result, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * GB_PER_MAXRSS_UNIT)


def measure_python(*arguments: object, env: Mapping[str, str] | None = None) -> Measurement:
    """Run Python with `arguments` and the additional environment variables `env`. The result is its stdout.

    Raises:
        AllmError: If the exit code is not 0.
    """
    command = [sys.executable, "-S", "-c", LAUNCHER_SCRIPT, *map(str, arguments)]
    # The child would treat this process's kernel cache limits as the user's choice, and keep them during training.
    inherited_env = {name: value for name, value in os.environ.items() if name not in KERNEL_CACHE_VARIABLES}
    process = subprocess.run(command, capture_output=True, text=True, env={**inherited_env, **(env or {})})
    if process.returncode:
        output_lines = (process.stderr.strip() or process.stdout.strip()).splitlines()
        raise AllmError(f"A measured process exited with code {process.returncode}: {' '.join(output_lines[-3:])}")
    stdout, _, usage_line = process.stdout.rstrip().rpartition("\n")
    seconds, maxrss = json.loads(usage_line)
    return Measurement(stdout, seconds, maxrss * GB_PER_MAXRSS_UNIT)


def measure_allm(*arguments: object) -> Measurement:
    """Run the `allm` command with `arguments`. The result is its stdout."""
    return measure_python("-m", "allm", *arguments)


def measure_job(job: Callable[..., object], *arguments: object, env: Mapping[str, str] | None = None) -> Measurement:
    """Call a function of `allm.eval.bench.jobs` in a new process. The result is its return value, passed as JSON."""
    measurement = measure_python("-m", job.__module__, job.__name__, *arguments, env=env)
    return measurement._replace(result=json.loads(measurement.result.splitlines()[-1]))


def print_rows(headers: Sequence[str], rows: Iterable[Row], text_widths: Sequence[int] = (64,)) -> None:
    """Print a Markdown table, one row as soon as it is available.

    The first columns are left-aligned to `text_widths`, and the others are right-aligned.
    """
    numeric_widths = [max(len(header), 10) for header in headers[len(text_widths) :]]
    formats = [f"<{width}" for width in text_widths] + [f">{width}" for width in numeric_widths]

    def print_row(row: Row) -> None:
        cells = [format(str(value), spec) for value, spec in zip_longest(row, formats, fillvalue="")]
        print(f"| {' | '.join(cells)} |", flush=True)

    print_row(headers)
    print_row(["-" * width for width in text_widths] + [":".rjust(width, "-") for width in numeric_widths])
    for row in rows:
        print_row(row)


def _parse_clip_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 2, got {text!r}")
    return int(text)
