"""Load-test `allm serve`, and compare each response with `allm detect --json` on its clip alone.

    python -m allm.eval.bench.serve MODEL [--data D] [--clips 20]

8 clients send 200 requests, which cycle through the clips. The exit code is 1 if any request fails or differs.
"""

import json
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import requests

from allm.errors import AllmError
from allm.eval.bench.runner import create_parser, measure_call, measure_python, print_rows, run_main
lazy from allm.eval.bench.inputs import InputSize, SpeechGenerator

CLIENT_COUNT = 8
REQUEST_COUNT = 200
DETECT_EACH_SCRIPT = """
import sys
from allm.cli import main
for path in sys.argv[2:]:
    main(["detect", sys.argv[1], path, "--json"])
"""


class RunningServer(NamedTuple):
    """A process of `allm serve`. `output_lines` grows with its stdout and stderr."""

    url: str
    process: subprocess.Popen[str]
    output_lines: list[str]


@contextmanager
def start_server(*arguments: object, env: Mapping[str, str] | None = None) -> Iterator[RunningServer]:
    """Run `allm serve` with `arguments` on a free port, and terminate it when the context exits."""
    command = [sys.executable, "-m", "allm", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        assert process.stdout
        output_lines: list[str] = []
        reader_thread = threading.Thread(target=output_lines.extend, args=[process.stdout])
        try:
            for line in process.stdout:
                output_lines.append(line)
                if url_match := re.match(r"Serving .* at (http://\S+)", line):
                    break
            else:
                raise AllmError(f"The server did not start:\n{''.join(output_lines)}")
            reader_thread.start()
            yield RunningServer(url_match[1], process, output_lines)
        finally:
            process.terminate()
            process.wait()
            if reader_thread.is_alive():
                reader_thread.join()


def post_clip(url: str, path: Path) -> dict[str, Any] | None:
    """Post a file to `/detect`, and return the JSON response, or None if the request fails."""
    with requests.Session() as session:
        session.trust_env = False  # the server is local, so no proxy applies
        try:
            response = session.post(f"{url}/detect", files={"file": (path.name, path.read_bytes())})
            return response.json() if response.ok else None
        except requests.RequestException:
            return None


def main(argv: list[str] | None = None) -> int:
    args = create_parser(__doc__, model_help="any model", clip_count=20).parse_args(argv)
    with tempfile.TemporaryDirectory() as directory:
        paths = SpeechGenerator(Path(directory), args).write_files(InputSize(args.clips))
        with start_server(args.model) as server, ThreadPoolExecutor(CLIENT_COUNT) as executor:
            measure_request = partial(measure_call, post_clip, server.url)
            request_paths = islice(cycle(paths), REQUEST_COUNT)
            responses, total_seconds, _ = measure_call(lambda: list(executor.map(measure_request, request_paths)))
        cli_lines = measure_python("-c", DETECT_EACH_SCRIPT, args.model, *paths).result.splitlines()

    expected_results = [json.loads(line) | {"path": path.name} for path, line in zip(paths, cli_lines, strict=True)]
    match_count = sum(response.result == expected for response, expected in zip(responses, cycle(expected_results)))
    failure_count = sum(response.result is None for response in responses)
    median_seconds, p95_seconds = np.percentile([response.seconds for response in responses], [50, 95])
    rows = [
        ("failed requests", f"{failure_count} of {REQUEST_COUNT}"),
        ("responses equal to `allm detect --json`", f"{match_count} of {REQUEST_COUNT}"),
        ("requests per second", f"{REQUEST_COUNT / total_seconds:.1f}"),
        ("latency in seconds: median, 95th percentile", f"{median_seconds:.2f}, {p95_seconds:.2f}"),
    ]
    print_rows(["metric", "value"], rows)
    return 0 if match_count == REQUEST_COUNT else 1


if __name__ == "__main__":
    run_main(main)
