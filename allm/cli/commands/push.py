"""`allm push`: upload a model to the Hugging Face Hub."""

import argparse

lazy from allm.hub.upload import HubRepository
lazy from allm.storage.resolve import resolve_model_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `allm push`."""
    parser.add_argument("model_directory", metavar="DIRECTORY", help="a training run's output directory")
    parser.add_argument("repo_id", metavar="ID", help="the destination repository, such as user/model")
    parser.add_argument("--public", action="store_true", help="make the repository public (default: private)")
    parser.add_argument("--revision", help="the destination branch (default: main)")


def run_command(args: argparse.Namespace) -> int:
    """Upload `args.model_directory` to `args.repo_id`."""
    repository = HubRepository(args.repo_id, args.public, args.revision)
    repository.push_model(resolve_model_directory(args.model_directory))
    return 0
