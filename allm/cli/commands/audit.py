"""`allm audit`: find shortcuts and leakage in a labeled dataset."""

import argparse
import json

from allm.cli.arguments import add_seed_arguments
from allm.cli.rendering import print_report
from allm.data.arguments import add_data_arguments, build_data_options
lazy from allm.audit.dataset import audit_dataset
lazy from allm.data.loading import load_dataset
lazy from allm.eval.report.audit_tables import build_audit_tables, describe_audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm audit` to `parser`."""
    add_data_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print every finding as one JSON object")
    add_seed_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Audit the dataset and print the findings, which do not affect the exit code."""
    dataset = load_dataset(build_data_options(args))
    audit = audit_dataset(dataset, args.seed)
    if args.json:
        print(json.dumps(audit))
    else:
        print_report(build_audit_tables(audit), audit["warnings"], describe_audit(audit, dataset))
    return 0
