"""Stop a run whose loss, weights or scores are not finite, so that its model is neither saved nor pushed."""

import math
from pathlib import Path

from datasets import Dataset
from safetensors import safe_open

from allm.data.rows import iter_trials
from allm.detector import Detector
from allm.errors import AllmError

DIVERGENCE_HINT = "No model was saved. Lower --learning_rate or use --dtype float32, with another --output_dir."


def check_finite_loss(loss: float, split: str, step: int) -> None:
    """Raise `AllmError` if `loss`, measured on `split` at `step`, is NaN or infinite."""
    if not math.isfinite(loss):
        raise AllmError(f"Training diverged: the {split} loss is {loss} at step {step}. {DIVERGENCE_HINT}")


def check_finite_scores(detector: Detector, rows: Dataset) -> None:
    """Raise `AllmError` if `detector` reports an error for one of `rows`, which are known to be readable."""
    for result in detector.iter_results(trial.audio for trial in iter_trials(rows)):
        if result.error:
            raise AllmError(f"The trained model fails on {result.path}: {result.error}. {DIVERGENCE_HINT}")


def check_finite_weight_files(directory: Path) -> None:
    """Raise `AllmError` if a safetensors file in `directory` has a NaN or infinite value."""
    for path in sorted(directory.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if not file.get_tensor(name).isfinite().all():
                    raise AllmError(f"Training diverged: {name} in {path.name} is not finite. {DIVERGENCE_HINT}")
