"""`allm calibrate`: refit a model's calibration and decision threshold on labeled audio."""

import argparse
import math

from allm.cli.arguments import MODEL_HELP, add_model_arguments, add_seed_arguments, load_detector_from_args
from allm.cli.rendering import print_report
from allm.data.arguments import add_data_arguments, build_data_options
from allm.eval.report.table import Table
lazy from allm.eval.recalibration import RecalibrationReport, ThresholdTarget, recalibrate_detector
lazy from allm.scoring.thresholds import CONFIDENCE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm calibrate` to `parser`."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--output_dir", help="directory of the new model (default: MODEL-calibrated)")
    add_data_arguments(parser)
    parser.add_argument("--split", help="split to fit on (default: validation, or the only split)")
    threshold_group = parser.add_mutually_exclusive_group()
    threshold_group.add_argument(
        "--max_real_flagged", type=_parse_fraction, help="maximum fraction of real clips classified as fake, as in 0.01"
    )
    threshold_group.add_argument(
        "--max_fake_missed", type=_parse_fraction, help="maximum fraction of fake clips classified as real"
    )
    threshold_group.add_argument(
        "--prior", type=_parse_fraction, help="prior probability of fake, for which the error rate is minimized"
    )
    add_seed_arguments(parser)
    add_model_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Write the recalibrated model, and print its error counts on the calibration data."""
    if args.max_real_flagged:
        target = ThresholdTarget("real", args.max_real_flagged)
    else:
        target = ThresholdTarget("fake", args.max_fake_missed, args.prior)
    report = recalibrate_detector(
        args.model,
        build_data_options(args),
        target,
        output_directory=args.output_dir,
        split=args.split,
        seed=args.seed,
        detector_loader=lambda model: load_detector_from_args(model, args),
    )
    _print_recalibration(report, target)
    return 0


def _parse_fraction(text: str) -> float:
    try:
        fraction = float(text.removesuffix("%"))
    except ValueError:
        fraction = math.nan
    if text.endswith("%"):
        fraction /= 100
    if not 1e-9 <= fraction < 1:
        raise argparse.ArgumentTypeError(f"must be a fraction above 0 and below 1, as in 0.05 or 5%, not {text!r}")
    return fraction


def _print_recalibration(report: RecalibrationReport, target: ThresholdTarget) -> None:
    rows = []
    for label, counts in report.counts_by_label.items():
        errors = f"{counts.num_errors:,} ({counts.num_errors / counts.num_scored:.1%})"
        rows.append([label, f"{counts.num_clips:,}", f"{counts.num_scored:,}", errors])
    table = Table("On the calibration data", ["Label", "Clips", "Scored", "Errors"], rows)

    notes = [f"A score below {report.threshold:.3f} is now classified as fake."]
    if target.max_error_rate:
        notes.append(
            f"With {CONFIDENCE:.0%} confidence, at most {100 * target.max_error_rate:g}% of {target.label} clips "
            "from the same distribution are misclassified."
        )
    directory = report.output_directory
    notes.append(f"Wrote {directory}. Evaluate it on held-out audio: allm eval {directory} --data D --output_dir O")
    print_report([table], report.warnings, notes)
