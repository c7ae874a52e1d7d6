"""The `allm` command.

Each subcommand is a module in `allm.cli.commands`, which is imported only when that subcommand runs.
"""

import argparse
import re
import sys
from importlib import import_module
from typing import NoReturn
lazy from importlib.metadata import version

from allm.utils.entrypoint import enter_cli_context
lazy from allm.storage.resolve import MODEL_HINT

COMMANDS = {
    "train": "train a detector",
    "detect": "classify recordings as real or fake",
    "ask": "ask an audio LLM questions about a recording",
    "serve": "serve detectors through a web page and an HTTP API",
    "eval": "evaluate detectors on labeled data",
    "metrics": "compute the metrics of a score file",
    "audit": "check labeled data for shortcuts and leakage",
    "calibrate": "refit a model's calibration and threshold on your own audio",
    "fuse": "combine several detectors into an ensemble",
    "enf": "extract the electric network frequency (mains hum) of a recording",
    "push": "upload a model to the Hugging Face Hub",
}


class _CommandParser(argparse.ArgumentParser):
    """A parser that says where to get a model when a positional argument is missing.

    In `allm detect note.opus`, argparse takes the recording for MODEL, and reports only that PATH is missing.
    """

    def error(self, message: str) -> NoReturn:
        if re.search(r"required: [A-Z]", message) and "MODEL" in self.format_usage():
            message = f"{message}. The first argument must be a model. {MODEL_HINT}"
        super().error(message)


def main(argv: list[str] | None = None) -> int:
    """Run the `allm` command with `argv` (default: `sys.argv[1:]`), and return its exit code."""
    if argv is None:
        argv = sys.argv[1:]
    parser = argparse.ArgumentParser("allm", description="Detect fake speech.", allow_abbrev=False)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", parser_class=_CommandParser)
    for command_name, help_text in COMMANDS.items():
        description = f"{help_text[0].upper()}{help_text[1:]}."
        subparsers.add_parser(command_name, help=help_text, description=description, allow_abbrev=False)

    with enter_cli_context():
        top_level_args = parser.parse_args(argv[:1])
        if top_level_args.version:
            print("allm", version("allm"))
            return 0
        command_name = top_level_args.command
        if not command_name:
            parser.print_help(sys.stderr)
            return 2
        return _dispatch_command(command_name, subparsers.choices[command_name], argv[1:])


def _dispatch_command(command_name: str, parser: argparse.ArgumentParser, argv: list[str]) -> int:
    command = import_module(f"allm.cli.commands.{command_name}")
    if command_name == "train":
        return command.main(argv)
    command.add_arguments(parser)
    return command.run_command(parser.parse_intermixed_args(argv))
