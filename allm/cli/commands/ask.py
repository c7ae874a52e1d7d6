"""`allm ask`: hold a conversation about one recording, streaming each reply sentence by sentence."""

import argparse
import json
import sys
from collections.abc import Iterator

from allm.app.conversations import serialize_last_turn, supports_conversations
from allm.cli.arguments import add_model_arguments, load_detector_from_args
from allm.errors import AllmError, AudioError
from allm.utils.terminal import escape_text
lazy from allm.chat.session import Conversation

EXIT_COMMANDS = ("exit", "quit", "q")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm ask`."""
    parser.add_argument(
        "model", metavar="MODEL", help="an audio LLM: a training run's output directory, a Hub ID or ID@revision"
    )
    parser.add_argument("path", metavar="FILE", help="an audio or video file")
    parser.add_argument(
        "question",
        metavar="QUESTION",
        nargs="*",
        help="the question (default: a conversation, with one question per line of stdin)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object for each turn, with the verdict and the reply"
    )
    parser.add_argument(
        "--raw", action="store_true", help="print the LLM's text without verifying its numbers or its verdict"
    )
    add_model_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Answer `args.question`, or else each question on stdin, as turns of one conversation."""
    detector = load_detector_from_args(args.model, args)
    if not supports_conversations(detector):
        raise AllmError(f"{args.model} is not an audio LLM, so it cannot answer questions. Use allm detect --explain.")
    try:
        conversation = detector.conversation(args.path)
    except AudioError as error:
        raise AllmError(f"{escape_text(args.path)}: {error}") from error
    for warning in conversation.result.warnings:
        print(f"Warning: {escape_text(warning)}", file=sys.stderr)

    if args.question:
        # Bytes that are not UTF-8 arrive as surrogates, which tokenizers reject.
        _print_reply(conversation, " ".join(args.question).encode(errors="replace").decode(), args)
        return 0
    for question in _read_questions():
        try:
            _print_reply(conversation, question, args)
        except AllmError as error:
            print(f"error: {error}", file=sys.stderr)
            if args.json:  # a program that waits for one line per question would otherwise block
                print(json.dumps({"question": question, "error": str(error)}), flush=True)
    return 0


def _read_questions() -> Iterator[str]:
    """Yield the non-blank lines of stdin, until end of file or one of `EXIT_COMMANDS`."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        print("Ask about the recording. Type quit to exit.", file=sys.stderr)
    while True:
        if is_interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(errors="replace")
        question = line.strip()
        if not line or question.lower() in EXIT_COMMANDS:
            return
        if question:
            yield question


def _print_reply(conversation: Conversation, question: str, args: argparse.Namespace) -> None:
    for sentence in conversation.ask(question, raw=args.raw):
        if not args.json:
            print(escape_text(sentence), flush=True)
    if args.json:
        print(json.dumps(serialize_last_turn(conversation)), flush=True)
