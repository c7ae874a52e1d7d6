"""Evaluation of a sweep's trained models, and the results table."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from allm.data.options import DataOptions
from allm.data.splits import select_evaluation_split
from allm.eval.conditions import CLEAN
from allm.eval.config import EvaluationConfig
from allm.eval.harness import evaluate_detectors
from allm.eval.report.table import Table, format_markdown
from allm.registry import load_detector
from allm.storage.metadata import ModelMetadata
from allm.utils.atomic import wrap_write_errors, write_text_atomically
from allm.utils.terminal import create_table, escape_text, print_table
from allm.utils.yaml_config import convert_to_argv

SUMMARY_FILE_NAME = "figures.json"
TABLE_FILE_NAME = "table.md"
TIMED_CLIP_COUNT = 96
WARMUP_CLIP_COUNT = 16
METRIC_HEADERS = {"macro_f1": "macro-F1", "eer": "EER", "cllr": "Cllr"}

# Run name -> directory. A failed run has None, because any summary in its directory is from an earlier run.
type RunDirectories = dict[str, Path | None]
# Converts a run's name and summary to table rows, each of which maps column headers to text.
type RowBuilder = Callable[[str, dict[str, Any]], list[dict[str, str]]]


class EvaluationSuite(NamedTuple):
    """The evaluations that each run of a sweep gets."""

    datasets: dict[str, DataOptions]  # one evaluation each, keyed by its subdirectory of the run's `eval` directory
    split: str | None = None
    conditions: Sequence[str] = (CLEAN,)


def evaluate_run(run_directory: Path, suite: EvaluationSuite, retime: bool) -> None:
    """Evaluate and time the run's model, and write its summary, unless the summary is up to date.

    Args:
        run_directory: The directory that contains the trained `model` directory.
        suite: The evaluations to run.
        retime: Whether to measure throughput again even if the summary is up to date.
    """
    model_directory = run_directory / "model"
    summary_path = run_directory / SUMMARY_FILE_NAME
    summary = _load_json(summary_path) if summary_path.exists() else {}

    # The evaluation arguments identify the suite, and the training duration identifies the model.
    common_settings = {"split": suite.split, "conditions": list(suite.conditions)}
    suite_argv = {name: convert_to_argv(vars(data) | common_settings) for name, data in suite.datasets.items()}
    training_seconds = _load_json(model_directory / "training.json")["seconds"]
    if summary.get("tested") != suite_argv or summary.get("training_seconds") != training_seconds:
        model_files = ModelMetadata.load(model_directory).public_files
        summary = {
            "tested": suite_argv,
            "training_seconds": training_seconds,
            "megabytes": sum((model_directory / name).stat().st_size for name in model_files) / 1e6,
            "results": _run_evaluations(model_directory, run_directory / "eval", suite),
        }
    if retime or "clips_per_second" not in summary:
        summary["clips_per_second"] = _measure_throughput(model_directory, suite)
        _write_file(summary_path, json.dumps(summary, indent=2) + "\n")


def _run_evaluations(model_directory: Path, eval_directory: Path, suite: EvaluationSuite) -> list[dict[str, Any]]:
    """Run each evaluation of `suite`, and concatenate the `results` of their `metrics.json` files."""
    results = []
    for name, data in suite.datasets.items():
        config = EvaluationConfig(
            models=[str(model_directory)],
            data=data,
            output_directory=eval_directory / name,
            split=suite.split,
            conditions=list(suite.conditions),
        )
        evaluate_detectors(config)
        results += _load_json(config.output_directory / "metrics.json")["results"]
    return results


def _measure_throughput(model_directory: Path, suite: EvaluationSuite) -> float:
    """Measure clips per second, including decoding, on the first clips of the first test set."""
    detector = load_detector(model_directory)
    data = next(iter(suite.datasets.values()))
    splits = detector.load_dataset(replace(data, data=data.data[:1]))
    _, rows = select_evaluation_split(splits, suite.split)
    audios = [trial.audio for trial in islice(detector.iter_trials(rows, 0), TIMED_CLIP_COUNT)]
    detector.detect(audios[:WARMUP_CLIP_COUNT])
    start_time = time.perf_counter()
    detector.detect(audios)
    return len(audios) / (time.perf_counter() - start_time)


def _load_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8"))


def _write_file(path: Path, text: str) -> None:
    with wrap_write_errors(path):
        write_text_atomically(path, text)


def _format_metric(metric: str, value: float | None) -> str:
    """Format Cllr as it is, and any other metric as a percentage."""
    if value is None:
        return "-"
    return f"{value:.2f}" if metric == "cllr" else f"{100 * value:.1f}"


def format_metric_with_interval(result: dict[str, Any], metric: str) -> str:
    """Format one metric of a `metrics.json` result, followed by its confidence interval if it has one."""
    value_text = _format_metric(metric, result[metric])
    interval = result["intervals"].get(metric)
    if not interval:
        return value_text
    lower_bound, upper_bound = interval
    return f"{value_text} ({_format_metric(metric, lower_bound)}-{_format_metric(metric, upper_bound)})"


def format_mean_metric(results: list[dict[str, Any]], metric: str) -> str:
    """Format the unweighted mean of `metric` over `results`, or a dash if any result lacks it."""
    values = [result[metric] for result in results]
    mean = None if None in values else sum(values) / len(values)
    return _format_metric(metric, mean)


def format_coverage(results: list[dict[str, Any]]) -> str:
    """Format how many clips of `results` were scored, as in `15 of 16`."""
    scored_count = sum(result["scored"] for result in results)
    clip_count = sum(result["clips"] for result in results)
    return f"{scored_count} of {clip_count}"


def _build_condition_rows(run_name: str, summary: dict[str, Any]) -> list[dict[str, str]]:
    """Build one row per condition. Only the first row has the speed and size columns."""
    conditions = dict.fromkeys(result["condition"] for result in summary["results"])
    rows = []
    for condition in conditions:
        results = [result for result in summary["results"] if result["condition"] == condition]
        has_several_datasets = len(results) > 1
        row = {"cell": run_name}
        if len(conditions) > 1:
            row["condition"] = condition
        for result in results:
            header_prefix = f"{result['data_name']} " if has_several_datasets else ""
            for metric, header in METRIC_HEADERS.items():
                row[header_prefix + header] = format_metric_with_interval(result, metric)
        if has_several_datasets:
            row["mean accuracy"] = format_mean_metric(results, "accuracy")
            row["mean macro-F1"] = format_mean_metric(results, "macro_f1")
        row["scored"] = format_coverage(results)
        rows.append(row)
    rows[0] |= {
        "clips/s": f"{summary['clips_per_second']:.3g}",
        "training, s": f"{summary['training_seconds']:.0f}",
        "MB": f"{summary['megabytes']:.1f}",
    }
    return rows


def _load_summaries(run_directories: RunDirectories) -> dict[str, dict[str, Any]]:
    """Load the summary of each finished run, keyed by run name."""
    paths = {name: directory / SUMMARY_FILE_NAME for name, directory in run_directories.items() if directory}
    return {name: _load_json(path) for name, path in paths.items() if path.exists()}


def _build_table(run_names: list[str], summaries: dict[str, dict[str, Any]], build_rows: RowBuilder) -> Table:
    """Build the results table. A run without a summary has a row of dashes."""
    rows = []
    for name in run_names:
        rows += build_rows(name, summaries[name]) if name in summaries else [{"cell": name}]
    headers = list(dict.fromkeys(header for row in rows for header in row))
    table_rows = []
    for row in rows:
        table_rows.append([row.get(header, "-") for header in headers])
    return Table("Results by cell", headers, table_rows)


def report_results(
    run_directories: RunDirectories,
    output_directory: Path,
    build_rows: RowBuilder = _build_condition_rows,
    notes: Sequence[str] = (),
) -> None:
    """Write the results table to `table.md` in `output_directory`, and print it. Rates are percentages.

    Args:
        run_directories: All runs of the sweep, finished or not.
        output_directory: The sweep's output directory.
        build_rows: Builds the rows of one finished run.
        notes: Paragraphs to put under the table.
    """
    table_path = output_directory / TABLE_FILE_NAME
    summaries = _load_summaries(run_directories)
    while True:
        table = _build_table(list(run_directories), summaries, build_rows)
        _write_file(table_path, format_markdown([table], list(notes)))
        # Another job of a job array may have finished during the write, in which case the table is stale.
        latest_summaries = _load_summaries(run_directories)
        if latest_summaries == summaries:
            break
        summaries = latest_summaries

    terminal_table = create_table(*table.headers, first_numeric_column=1)
    for row in table.rows:
        terminal_table.add_row(*map(escape_text, row))
    results = [result for summary in summaries.values() for result in summary["results"]]
    unique_warnings = dict.fromkeys(warning for result in results for warning in result["warnings"])
    footer = [escape_text(note) for note in notes]
    footer += [escape_text(warning, "yellow") for warning in unique_warnings]
    footer.append(escape_text(f"Wrote {table_path}", "dim"))
    print_table(terminal_table, footer)
