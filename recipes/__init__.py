"""Training scripts, and the named configs that they share."""

from pathlib import Path

lazy from allm.training.arguments import parse_training_arguments
lazy from allm.training.pipeline import train_detector
lazy from allm.utils.runtime import configure_training_process

CONFIG_DIRECTORY = Path(__file__).parent / "configs"


def run_training(argv: list[str], prog: str | None = None) -> Path:
    """Run `allm train` in this process, and return the model directory.

    This is an entry point: it applies process-wide settings. To train from a host application, call
    `allm.training.pipeline.train_detector`.

    Args:
        argv: The arguments, without the program name.
        prog: The program name in `--help`.
    """
    config = parse_training_arguments(argv, CONFIG_DIRECTORY, prog)
    configure_training_process(config.training_args.process_index)
    return train_detector(config)
