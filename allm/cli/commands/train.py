"""`allm train`: train a detector."""

from allm.recipes import run_training


def main(argv: list[str]) -> int:
    """Parse `argv` with the flags of the detector that it selects, and train that detector."""
    run_training(argv, "allm train")
    return 0
