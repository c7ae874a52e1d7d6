"""The settings of an evaluation."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch

from allm.audio.constants import MIN_DURATION_SECONDS
from allm.data.corpora.asvspoof2021 import PHASES
from allm.data.options import DataOptions
from allm.detector import Detector
from allm.errors import AllmError
from allm.eval.conditions import CLEAN
from allm.metrics.bootstrap import DEFAULT_NUM_RESAMPLES
from allm.metrics.detection import Verifier
from allm.registry import load_detector
from allm.utils.devices import resolve_device, resolve_dtype


@dataclass(frozen=True)
class EvaluationConfig:
    """The settings of `evaluate_detectors`. The defaults are those of `allm eval`.

    Attributes:
        models: Model directories or Hub ids.
        data: The datasets, each of which is evaluated separately.
        output_directory: The directory for score files, reports and the prediction cache.
        split: The split to evaluate. By default `test`, or the only split.
        conditions: Robustness conditions, as `parse_conditions` returns them.
        max_seconds: The duration to which each clip is truncated. By default each model's own, if it has one.
        official: Whether to also write score files in the challenge's format.
        verifier: The ASV system for t-DCF. By default the challenge's official one, if the data has one.
        num_resamples: Number of bootstrap resamples. 0 disables confidence intervals and paired tests.
        seed: Random seed of the trials, the conditions, the audit and the bootstrap.
        explain: Whether to generate and grade the rationales and replies of audio LLMs.
        device: A torch device name, or `auto`.
        dtype: `float32`, `bfloat16` or `auto`.
        fake_label: The fake class of a transformers classifier whose labels are ambiguous.

    Raises:
        AllmError: If `max_seconds` or `data.phase` is invalid, or `official` is combined with `data.filter`.
    """

    models: list[str]
    data: DataOptions
    output_directory: Path
    split: str | None = None
    conditions: list[str] = field(default_factory=lambda: [CLEAN])
    max_seconds: float | None = None
    official: bool = False
    verifier: Verifier | None = None
    num_resamples: int = DEFAULT_NUM_RESAMPLES
    seed: int = 0
    explain: bool = False
    device: str = "auto"
    dtype: str = "auto"
    fake_label: str | None = None

    def __post_init__(self) -> None:
        if self.max_seconds is not None and not MIN_DURATION_SECONDS <= self.max_seconds < 1e7:
            raise AllmError(
                f"--max_seconds must be at least {MIN_DURATION_SECONDS} and below 1e7, not {self.max_seconds:g}."
            )
        if self.data.phase not in PHASES:
            raise AllmError(f"--phase must be one of {', '.join(PHASES)}, not {self.data.phase!r}.")
        if self.official and self.data.filter:
            raise AllmError("--official requires a score for every row, so it cannot be combined with --filter.")

    def load_detector(self, model: str) -> Detector:
        """Load `model` on the device of this process."""
        return load_detector(model, self._select_process_device(), self.dtype, self.fake_label)

    def describe_runtime(self) -> str:
        """Return the device type and dtype as text. They are part of the cache key, since they affect rounding."""
        device = resolve_device(self._select_process_device())
        return f"{device.type} {self.dtype} {resolve_dtype(self.dtype, device)}"

    def _select_process_device(self) -> str:
        """Assign each process of a distributed launch its own GPU, unless `device` names a specific device."""
        if self.device not in ("auto", "cuda") or "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
            return self.device
        if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
            return "cpu"
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
