"""`allm enf`: extract the frequency of a recording's mains hum, and match it against a recording of the mains."""

import argparse
import json
from typing import Any

from allm.errors import AllmError
from allm.utils.paths import expand_path
from allm.utils.terminal import create_table, escape_text, print_table
lazy from allm.baselines.enf.analysis import analyze_recording

MAX_FRAME_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm enf` to `parser`."""
    parser.add_argument("file", metavar="FILE", help="an audio or video file")
    parser.add_argument("--reference", metavar="MAINS", help="a recording of the mains in which to locate FILE")
    parser.add_argument(
        "--output_dir", type=expand_path, default=".", help="directory for the CSV file and the plot (default: .)"
    )
    parser.add_argument(
        "--harmonics", type=int, nargs="+", choices=range(1, 9), help="harmonics to use (default: all detected)"
    )
    parser.add_argument("--denoise", nargs="+", choices=["vmd", "rfa"], default=[], help="the paper's noise reduction")
    parser.add_argument(
        "--frame_seconds", type=int, default=16, help="analysis window length; longer is smoother (default: 16)"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")


def run_command(args: argparse.Namespace) -> int:
    """Analyze `args.file`, print the summary, and return the exit code."""
    if not 1 <= args.frame_seconds <= MAX_FRAME_SECONDS:
        raise AllmError(f"--frame_seconds must be from 1 to {MAX_FRAME_SECONDS}, but is {args.frame_seconds}.")
    summary = analyze_recording(
        args.file,
        args.output_dir,
        reference_path=args.reference,
        orders=args.harmonics,
        frame_seconds=args.frame_seconds,
        denoising_stages=args.denoise,
    )
    if args.json:
        print(json.dumps(summary))
    else:
        _print_summary(summary)
    return 0


def _print_summary(summary: dict[str, Any]) -> None:
    mains_hz = summary["mains_hz"]
    harmonics = [f"{order * mains_hz} Hz ({snr_db:.0f} dB)" for order, snr_db in summary["snr_db"].items()]
    table = create_table("Property", "Value")
    table.add_row("Mains", f"{mains_hz} Hz, detected in {summary['hum_share']:.0%} of the recording")
    table.add_row("Harmonics", ", ".join(harmonics))
    table.add_row("Mean frequency", f"{summary['mean_hz']:.4f} Hz")
    if "cc" in summary:
        offset_seconds = summary["offset_seconds"]
        direction = "before" if offset_seconds < 0 else "into"
        correlation_text = f"{summary['cc']:.4f}"
        if summary["rival_cc"] is not None:
            correlation_text += f" (at most {summary['rival_cc']:.4f} at another offset)"
        table.add_row("Best match", f"starts {abs(offset_seconds)} s {direction} the reference")
        table.add_row("CC", correlation_text)
        table.add_row("NM", f"{summary['nm']:.1e}")
    notes = [escape_text(f"Warning: {warning}", "yellow") for warning in summary["warnings"]]
    notes.append(escape_text(f"Wrote {summary['csv']} and {summary['plot']}", "dim"))
    print_table(table, notes)
