"""`allm fuse`: combine several detectors into an ensemble."""

import argparse
from itertools import chain

lazy from datasets import Dataset

from allm.cli.arguments import MODEL_HELP, add_model_arguments, add_seed_arguments, load_detector_from_args
from allm.data.arguments import add_data_arguments, build_data_options
from allm.errors import AllmError
from allm.utils.paths import expand_path
from allm.utils.terminal import create_table, escape_text, print_table
lazy from allm.baselines.ensemble import fuse_detectors
lazy from allm.data.splits import require_both_classes, select_evaluation_split
lazy from allm.detector import Detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm fuse`."""
    parser.add_argument("models", metavar="MODEL", nargs="+", help=f"{MODEL_HELP}; two or more")
    parser.add_argument("--output_dir", required=True, help="directory for the ensemble and copies of its members")
    parser.add_argument(
        "--weights",
        nargs="+",
        type=_parse_weights,
        default=[],
        help="one weight for each MODEL (default: fitted on --data, or else equal)",
    )
    parser.add_argument("--threshold", type=float, help="p_fake threshold for a fake verdict (default: 0.5)")
    add_data_arguments(parser)
    # Unlike the other commands, this one does not default to the demo data.
    data_action = next(action for action in parser._actions if action.dest == "data")
    data_action.help = "labeled audio to fit the ensemble on (default: none)"
    parser.add_argument("--split", help="the split to fit on (default: validation, or the only split)")
    add_seed_arguments(parser)
    add_model_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Save an ensemble of `args.models` to `args.output_dir`, and print the member weights."""
    if len(args.models) < 2:
        raise AllmError(f"allm fuse requires at least two models, got {len(args.models)}.")
    members = [load_detector_from_args(model_name, args) for model_name in args.models]
    rows = _load_fitting_rows(members[0], args) if args.data else None
    requested_weights = list(chain.from_iterable(args.weights))
    weights = fuse_detectors(members, expand_path(args.output_dir), requested_weights, rows, args.threshold, args.seed)

    table = create_table("Model", "Detector", "Weight", first_numeric_column=2)
    for model_name, member, weight in zip(args.models, members, weights, strict=True):
        table.add_row(escape_text(model_name), escape_text(member.config.detector_type), f"{weight:.3f}")
    print_table(table, [escape_text(f"Saved {args.output_dir}. Next: allm detect {args.output_dir} FILE", "dim")])
    return 0


def _parse_weights(text: str) -> list[float]:
    """Parse one number, or several separated by commas."""
    try:
        return [float(field) for field in text.split(",") if field]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _load_fitting_rows(detector: Detector, args: argparse.Namespace) -> Dataset:
    dataset = detector.load_dataset(build_data_options(args))
    split_name, rows = select_evaluation_split(dataset, args.split, "validation")
    if detector.task.requires_labels:
        require_both_classes(rows, split_name)
    return rows
