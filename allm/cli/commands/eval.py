"""`allm eval`: evaluate detectors on labeled data."""

import argparse

from allm.cli.arguments import MODEL_HELP, add_metric_arguments, add_model_arguments
from allm.cli.rendering import print_report
from allm.data.arguments import add_data_arguments, build_data_options
from allm.utils.paths import expand_path
from allm.utils.runtime import pause_garbage_collection
lazy from allm.detector import Detector
lazy from allm.eval.conditions import parse_conditions
lazy from allm.eval.config import EvaluationConfig
lazy from allm.eval.harness import evaluate_detectors
lazy from allm.eval.report.tables import build_terminal_tables, collect_warnings, describe_settings
lazy from allm.eval.verifiers import load_verifier

MAX_BREAKDOWN_ROWS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm eval` to `parser`."""
    parser.add_argument("models", metavar="MODEL", nargs="+", help=MODEL_HELP)
    parser.add_argument("--output_dir", required=True, help="directory for metrics.json, report.html and score files")
    add_data_arguments(parser)
    parser.add_argument("--split", help="split to evaluate (default: test, or the only split)")
    parser.add_argument("--max_seconds", type=float, help="truncate each clip to this duration")
    parser.add_argument(
        "--conditions",
        action="extend",
        nargs="+",
        default=[],
        help="also evaluate under mp3, opus, aac, g711, telephone, noise, reverb, gain, hum50, hum60, trimmed or all",
    )
    parser.add_argument("--official", action="store_true", help="also write a score file in the challenge's format")
    parser.add_argument("--explain", action="store_true", help="also grade an audio LLM's rationales and replies")
    add_metric_arguments(parser)
    add_model_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Run the evaluation, and print its summary in the process that writes the results."""
    config = EvaluationConfig(
        models=args.models,
        data=build_data_options(args),
        output_directory=expand_path(args.output_dir),
        split=args.split,
        conditions=parse_conditions(args.conditions),
        max_seconds=args.max_seconds,
        official=args.official,
        verifier=load_verifier(args.verifier) if args.verifier else None,
        num_resamples=args.bootstrap,
        seed=args.seed,
        explain=args.explain,
        device=args.device,
        dtype=args.dtype,
        fake_label=args.fake_label,
    )

    def load_detector(model: str) -> Detector:
        with pause_garbage_collection():
            return config.load_detector(model)

    evaluation = evaluate_detectors(config, load_detector)
    if evaluation:
        notes = describe_settings(evaluation)
        notes.append(f"Wrote {config.output_directory / 'report.html'}, with metrics.json and the score files.")
        print_report(build_terminal_tables(evaluation, MAX_BREAKDOWN_ROWS), collect_warnings(evaluation), notes)
    return 0
