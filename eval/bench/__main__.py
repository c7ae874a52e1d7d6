"""Measure the time and peak memory of every command and Python call, and how they scale with ten times the audio.

    python -m allm.eval.bench [--model MODEL...] [--data D] [--commands ...] [--detectors ...] [--sizes ...] [--all]

Each case runs in a new process. Rows are printed as Markdown when they finish. The exit code is 1 if a case failed.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allm.errors import AllmError
from allm.eval.bench.inputs import InputSize, SpeechGenerator
from allm.eval.bench.runner import Row, create_parser, print_rows, run_main
from allm.eval.bench.suite import CASES, COMMANDS, DETECTOR_TYPES, NO_BFLOAT16_SIZE, SIZE_NAMES, BenchmarkCase, Suite
from allm.options import validate_option
from allm.storage.config import DetectorConfig
from allm.storage.resolve import resolve_model_directory
from allm.utils.logging import logger

TEXT_HEADERS = ("operation", "detector", "input")
TEXT_WIDTHS = (24, 10, 26)
TENTH_SIZE_NAMES = {"many": "few", "long": "short"}

type Results = dict[tuple[str, str, str], tuple[float, float]]  # (title, detector type, size name) -> seconds, peak GB


def iter_scaling_rows(results: Results, sizes: dict[str, InputSize]) -> Iterator[Row]:
    """Compare each large input with its tenth, also without the start-up time, which is that of one clip."""
    for (title, detector_type, size_name), (large_seconds, large_gb) in results.items():
        tenth_size_name = TENTH_SIZE_NAMES.get(size_name)
        if tenth_size_name is None or (title, detector_type, tenth_size_name) not in results:
            continue
        small_seconds, small_gb = results[title, detector_type, tenth_size_name]
        startup_seconds, _ = results.get((title, detector_type, "one"), (small_seconds, 0))
        net_ratio = ""
        if small_seconds > 1.5 * startup_seconds:  # otherwise the variance of the start-up dominates
            net_ratio = f"{(large_seconds - startup_seconds) / (small_seconds - startup_seconds):.1f}x"
        size_range = f"{sizes[tenth_size_name]} to {sizes[size_name]}"
        added_mb = f"{1000 * (large_gb - small_gb):+.0f}"
        yield title, detector_type, size_range, f"{large_seconds / small_seconds:.1f}x", net_ratio, added_mb


def main(argv: list[str] | None = None) -> int:
    parser = create_parser(__doc__, clip_count=2000)
    parser.add_argument("--model", nargs="+", default=[], help="models that replace the small ones of their types")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, help="run only these commands")
    parser.add_argument("--detectors", nargs="+", choices=DETECTOR_TYPES, help="run only these detector types")
    parser.add_argument("--sizes", nargs="+", choices=SIZE_NAMES, help="few and short are a tenth of many and long")
    parser.add_argument("--all", action="store_true", help="run every detector at every size, which takes hours")
    parser.add_argument("--minutes", type=float, default=60, help="length of the long recording (default: %(default)s)")
    parser.add_argument("--work_dir", type=Path, help="directory in which to keep the audio and models for later runs")
    args = parser.parse_args(argv)
    validate_option(args.clips >= 20, "clips must be at least 20")
    validate_option(1 <= args.minutes <= 1440, "minutes must be from 1 to 1,440")
    cases = _select_cases(args)
    models = {DetectorConfig.load(path).detector_type: path for path in map(resolve_model_directory, args.model)}
    is_one_per_type = len(models) == len(args.model) and set(models) <= set(DETECTOR_TYPES)
    validate_option(is_one_per_type, "model takes at most one model of each built-in detector type")
    sizes = {
        "one": InputSize(1),
        "few": InputSize(args.clips // 10),
        "many": InputSize(args.clips),
        "short": InputSize(minutes=args.minutes / 10),
        "long": InputSize(minutes=args.minutes),
    }
    results: Results = {}
    failed_cases = []

    def iter_rows(suite: Suite) -> Iterator[Row]:
        for case in cases:
            size = NO_BFLOAT16_SIZE if case.command == "no-bf16" else sizes.get(case.size_name, InputSize())
            try:
                timings = suite.measure_case(case, size)
            except AllmError as error:
                logger.error("FAILED: %s. %s", ", ".join(filter(None, case)), error)
                failed_cases.append(case)
                continue
            for title, seconds, peak_gb in timings:
                results[title, case.detector_type, case.size_name] = seconds, peak_gb
                clips_per_second = f"{size.clip_count / seconds:,.1f}" if size.clip_count > 1 else ""
                size_text = size if any(size) else ""
                yield title, case.detector_type, size_text, f"{seconds:.2f}", f"{peak_gb:.2f}", clips_per_second

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = args.work_dir or Path(temporary_directory)
        suite = Suite(work_directory, SpeechGenerator(work_directory / "speech", args), models)
        print_rows([*TEXT_HEADERS, "seconds", "peak GB", "clips/s"], iter_rows(suite), TEXT_WIDTHS)
    scaling_rows = list(iter_scaling_rows(results, sizes))
    if scaling_rows:
        print()
        print_rows([*TEXT_HEADERS, "time ratio", "without start-up", "added MB"], scaling_rows, TEXT_WIDTHS)
    return 1 if failed_cases else 0


def _select_cases(args: argparse.Namespace) -> list[BenchmarkCase]:
    cases = CASES
    for field_index, requested_values in enumerate([args.commands, args.detectors, args.sizes]):
        if requested_values:
            cases = [case for case in cases if case[field_index] in requested_values]
    if not cases:
        raise AllmError("No case matches this combination of --commands, --detectors and --sizes.")
    cases = [case for case in cases if args.all or case.is_default]
    if not cases:
        raise AllmError("The selected cases run only with --all.")
    return cases


if __name__ == "__main__":
    run_main(main)
