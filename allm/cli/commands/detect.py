"""`allm detect`: print a verdict for each recording, as a table or as JSON lines."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from allm.cli.arguments import MODEL_HELP, add_model_arguments, load_detector_from_args
from allm.cli.timeline import TIMELINE_LEGEND, Timeline, has_timeline
from allm.errors import AllmError
from allm.results import Result
from allm.utils.error_handling import wrap_errors
from allm.utils.logging import track_progress
from allm.utils.terminal import create_table, escape_text, print_table
lazy from allm.audio.discovery import iter_audio_files
lazy from allm.detector import Detector
lazy from allm.scoring.postprocessing import PRIOR_ASSUMPTION_NOTE

VERDICT_STYLES = {"real": "bold green", "fake": "bold red", "undetermined": "yellow", "error": "magenta"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm detect`."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="audio or video files, or directories of them")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each input")
    parser.add_argument("--explain", action="store_true", help="add the detector's rationale and evidence")
    parser.add_argument(
        "--per_channel", action="store_true", help="score each channel separately, as for a two-party call"
    )
    parser.add_argument(
        "--plot_dir", type=Path, default=Path(), help="directory for --explain plots (default: the current directory)"
    )
    add_model_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Score `args.paths`, and return 1 if any input could not be read, or else 0."""
    paths = []
    for input_path in args.paths:
        paths.extend(_list_input_files(input_path))
    detector = load_detector_from_args(args.model, args)
    result_iterator = detector.iter_results(paths, args.explain, args.plot_dir, args.per_channel)
    if args.json:
        error_count = _print_json_lines(result_iterator)
    else:
        results = list(track_progress(result_iterator, "Scoring", len(paths)))
        _print_result_table(detector, results)
        error_count = sum(1 for result in results if result.error)
    return 1 if error_count else 0


def _list_input_files(input_path: str) -> list[str]:
    """Return the audio files under `input_path` if it is a directory, or else `input_path` itself."""
    with wrap_errors(f"Cannot list {input_path}", "Check its permissions.", OSError):
        if not Path(input_path).is_dir():
            return [input_path]
        file_paths = [str(path) for path in iter_audio_files(Path(input_path))]
    if not file_paths:
        raise AllmError(
            f"{input_path} contains no audio or video files. If a file has an unusual extension, pass its path."
        )
    return file_paths


def _print_json_lines(results: Iterable[Result]) -> int:
    """Print each result as soon as it is available, and return the number of results with an error."""
    error_count = 0
    for result in results:
        print(json.dumps(result.to_dict()), flush=True)
        if result.error is not None:
            error_count += 1
    return error_count


def _print_result_table(detector: Detector, results: list[Result]) -> None:
    rows = []
    warnings = []
    for result in results:
        rows.extend(_split_channel_rows(result))
        warnings.extend(result.warnings)
    unique_warnings = list(dict.fromkeys(warnings))
    scored_results = [result for _, result in rows if result.score is not None]
    footnote_markers = _assign_footnote_markers(unique_warnings, scored_results)

    table = create_table("File", "Verdict", "Confidence")
    for row_name, result in rows:
        verdict = result.verdict or "error"
        verdict_cell = escape_text(detector.task.verdict_labels.get(verdict, verdict), VERDICT_STYLES[verdict])
        table.add_row(escape_text(row_name), verdict_cell, _render_confidence_cell(detector, result, footnote_markers))

    notes = []
    if scored_results and detector.config.calibration.fitted:
        notes.append(escape_text(PRIOR_ASSUMPTION_NOTE, "dim"))
    if any(has_timeline(result) for result in scored_results):
        notes.append(escape_text(TIMELINE_LEGEND, "dim"))
    for warning in unique_warnings:
        prefix = footnote_markers.get(warning, "Warning:")
        notes.append(escape_text(f"{prefix} {warning}", "yellow"))
    print_table(table, notes)


def _split_channel_rows(result: Result) -> list[tuple[str, Result]]:
    """Return `(row_name, result)` for each channel of `--per_channel`, or else for the whole file."""
    channel_results = result.details.get("channels")
    if channel_results is None:
        return [(_format_stream_name(result), result)]
    if len(channel_results) < 2:
        return [(result.path or "", result)]
    return [(_format_stream_name(channel_result), channel_result) for channel_result in channel_results]


def _format_stream_name(result: Result) -> str:
    """Return the path, followed by the track and the channel that `result` describes, if it names them."""
    labels = [f"{key} {result.details[key]}" for key in ("track", "channel") if result.details.get(key) is not None]
    return ", ".join([result.path or "", *labels])


def _assign_footnote_markers(warnings: list[str], scored_results: list[Result]) -> dict[str, str]:
    """Map each warning that applies to only some of `scored_results` to a marker such as `[1]`."""
    markers: dict[str, str] = {}
    for warning in warnings:
        if any(warning not in result.warnings for result in scored_results):
            markers[warning] = f"[{len(markers) + 1}]"
    return markers


def _render_confidence_cell(detector: Detector, result: Result, footnote_markers: dict[str, str]) -> RenderableType:
    summary = result.error or result.reason or detector.format_confidence(result)
    markers = [footnote_markers[warning] for warning in result.warnings if warning in footnote_markers]
    lines = [escape_text(" ".join([summary, *markers]))]
    for key in ("rationale", "plot"):
        if result.details.get(key):
            lines.append(escape_text(result.details[key], "italic"))
    text = Text("\n").join(lines)
    if has_timeline(result):
        return Group(text, Timeline(result), Text())
    return text
