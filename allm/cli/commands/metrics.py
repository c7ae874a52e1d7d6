"""`allm metrics`: compute the metrics of any system's score file."""

import argparse
import json
from pathlib import Path
from typing import Any

from allm.cli.arguments import add_metric_arguments
from allm.eval.score_metrics import evaluate_score_file
from allm.metrics.detection import METRIC_TITLES
from allm.metrics.formatting import describe_bootstrap, format_metric
lazy from allm.utils.terminal import create_table, escape_text, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm metrics` to `parser`."""
    parser.add_argument("scores", metavar="SCORES", type=Path, help="score file in an ASVspoof format; higher is real")
    parser.add_argument("key", metavar="KEY", type=Path, nargs="?", help="label file; optional if SCORES has labels")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--against", type=Path, help="another system's scores of the same trials, for a paired test")
    parser.add_argument("--threshold", type=float, help="a lower score is fake (default: the file's verdicts, or 0)")
    parser.add_argument("--label_map", help="mapping of nonstandard labels, as in 0=real,1=fake")
    parser.add_argument("--phase", default="eval", help="ASVspoof 2021 phase: eval (default), progress, hidden or all")
    add_metric_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Compute the metrics, and print them as a table or as JSON."""
    report = evaluate_score_file(
        args.scores,
        args.key,
        baseline_path=args.against,
        threshold=args.threshold,
        label_map=args.label_map,
        phase=args.phase,
        verifier_specification=args.verifier,
        num_resamples=args.bootstrap,
        seed=args.seed,
    )
    if args.json:
        print(json.dumps(report))
    else:
        _print_metrics(report)
    return 0


def _print_metrics(report: dict[str, Any]) -> None:
    comparison = report.get("comparison", {})
    headers = ["Metric", "Value", "Minus the other system", "p"] if comparison else ["Metric", "Value"]
    table = create_table(*headers, first_numeric_column=1)
    for name, title in METRIC_TITLES.items():
        if report[name] is None:
            continue
        cells = [title, format_metric(name, report[name], report["intervals"].get(name))]
        if name in comparison:
            test = comparison[name]
            cells += [format_metric(name, test["difference"], test["interval"]), f"{test['p']:.3f}"]
        table.add_row(*cells)

    notes = [escape_text(note, "dim") for note in _describe_settings(report)]
    warnings = [escape_text(warning, "yellow") for warning in report["warnings"]]
    print_table(table, notes + warnings)


def _describe_settings(report: dict[str, Any]) -> list[str]:
    if report["threshold"] is None:
        verdict_source = "Verdicts are read from the score file."
    else:
        verdict_source = f"The decision threshold is {report['threshold']:g}."
    notes = [f"{report['n_bonafide']:,} real and {report['n_spoof']:,} fake trials. {verdict_source}"]
    if report["intervals"]:
        notes.append(describe_bootstrap(report["bootstrap"]))
    if report["verifier"]:
        notes.append(f"t-DCF assumes this speaker verifier: {report['verifier']['name']}. --verifier selects another.")
    return notes
