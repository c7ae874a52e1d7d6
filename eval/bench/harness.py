"""Measure the start-up of a 600,000-row evaluation, the harness's overhead, and the metrics of 680,000 trials.

python -m allm.eval.bench.harness MODEL [--data D]
"""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

import numpy as np
import psutil

import allm
from allm.audio import AudioLike
from allm.data.arguments import build_data_options
from allm.data.options import DEMO_DIRECTORY, DataOptions
from allm.detector import Detector
from allm.errors import AllmError
from allm.eval.bench.runner import Row, create_parser, measure_call, print_rows, run_main
from allm.eval.config import EvaluationConfig
from allm.eval.harness import evaluate_detectors
from allm.metrics.bootstrap import compute_metrics, select_resampling_groups
from allm.metrics.detection import VERIFIERS
from allm.results import Result

MANIFEST_ROW_COUNT = 600_000
EXISTING_FILE_COUNT = 256  # enough for the first batch
TRIAL_COUNT = 680_000


class _IteratorTimer:
    """Accumulates the time that iterators spend producing their items."""

    seconds = 0.0

    def time_items[T](self, items: Iterable[T]) -> Iterator[T]:
        start = time.perf_counter()
        for item in items:
            self.seconds += time.perf_counter() - start
            yield item
            start = time.perf_counter()
        self.seconds += time.perf_counter() - start


class _FirstClipScored(Exception):
    """Aborts an evaluation at its first result."""


def measure_startup(detector: Detector, directory: Path) -> Iterator[Row]:
    """Measure from the start of this process, including imports and model loading, to the first scored clip."""
    process = psutil.Process()
    loading_seconds = time.time() - process.create_time()
    clip_path = next((DEMO_DIRECTORY / "test").iterdir())
    detector.detect([clip_path] * 16)  # the model's memory includes that of one batch
    model_gb = process.memory_info().rss / 1e9
    manifest_path = directory / "large.csv"
    with manifest_path.open("w") as manifest:
        manifest.write("path,label,speaker,generator,codec,source\n")
        for index in range(MANIFEST_ROW_COUNT):
            name = f"ASVspoof2021_DF_eval-{index:07}{clip_path.suffix}"
            label = "fake" if index % 30 else "real"
            manifest.write(f"{name},{label},speaker{index % 93},A{index % 110},codec{index % 9},source{index % 3}\n")
            if index < EXISTING_FILE_COUNT:
                (directory / name).symlink_to(clip_path)
    iter_results = detector.iter_results

    def abort_after_first_result(inputs: Iterable[AudioLike]) -> NoReturn:
        if next(iter_results(inputs)).score is None:
            raise AllmError(f"MODEL gives no score for the demo clip {clip_path}, so its start-up cannot be timed.")
        raise _FirstClipScored

    def evaluate_first_clip() -> None:
        config = EvaluationConfig([str(detector.folder)], DataOptions([str(manifest_path)]), directory / "large")
        with patch.object(detector, "iter_results", abort_after_first_result), suppress(_FirstClipScored):
            evaluate_detectors(config, lambda _: detector)

    _, seconds, peak_gb = measure_call(evaluate_first_clip)
    yield f"{MANIFEST_ROW_COUNT:,} rows: time to the first scored clip", f"{loading_seconds + seconds:.1f} s"
    yield f"{MANIFEST_ROW_COUNT:,} rows: peak memory above the model", f"{peak_gb - model_gb:.2f} GB"


def measure_overhead(detector: Detector, config: EvaluationConfig) -> Iterator[Row]:
    """Divide the time of one evaluation between the detector and the harness, so that system load affects both."""
    result_timer = _IteratorTimer()
    input_timer = _IteratorTimer()
    iter_results = detector.iter_results

    def iter_timed_results(inputs: Iterable[AudioLike]) -> Iterator[Result]:
        return result_timer.time_items(iter_results(input_timer.time_items(inputs)))

    with patch.object(detector, "iter_results", iter_timed_results):
        evaluation, total_seconds, _ = measure_call(evaluate_detectors, config, lambda _: detector)
    detector_seconds = result_timer.seconds - input_timer.seconds
    harness_seconds = total_seconds - detector_seconds
    prefix = f"{evaluation.results[0].entry['clips']:,} clips"
    yield f"{prefix}: the harness, with audit and report", f"{harness_seconds:.2f} s"
    yield f"{prefix}: the same, relative to the detector's time", f"{harness_seconds / detector_seconds:.1%}"


def measure_metrics() -> Iterator[Row]:
    """Time all metrics on synthetic scores, with the class ratio and speaker count of ASVspoof 5."""
    rng = np.random.default_rng(0)
    is_real = rng.random(TRIAL_COUNT) < 0.2
    scores = rng.normal(np.where(is_real, 2, -2), 2)
    speakers = {"speaker": [f"speaker{index}" for index in rng.integers(737, size=TRIAL_COUNT)]}

    def compute_all_metrics(columns: dict[str, list[str]], num_resamples: int) -> None:
        groups = select_resampling_groups(is_real, columns)
        is_correct = (scores >= 0) == is_real
        compute_metrics(scores, is_real, is_correct, groups, VERIFIERS["asvspoof5"], num_resamples).to_dict()

    for unit, columns, num_resamples in (("speakers", speakers, 0), ("speakers", speakers, 1000), ("clips", {}, 1000)):
        seconds = measure_call(compute_all_metrics, columns, num_resamples).seconds
        yield f"{TRIAL_COUNT:,} trials: all metrics, {num_resamples:,} resamples of {unit}", f"{seconds:.2f} s"


def main(argv: list[str] | None = None) -> None:
    args = create_parser(__doc__, model_help="a model for speech").parse_args(argv)
    detector = allm.load(args.model)
    with tempfile.TemporaryDirectory() as directory:
        config = EvaluationConfig([args.model], build_data_options(args), Path(directory, "report"))
        rows = chain(measure_startup(detector, Path(directory)), measure_overhead(detector, config), measure_metrics())
        print_rows(["metric", "value"], rows)


if __name__ == "__main__":
    run_main(main)
