"""Support DeepSpeed ZeRO in `Trainer`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
lazy import deepspeed

from allm.errors import AllmError
from allm.utils.imports import require_extra


def get_zero_stage(args: TrainingArguments) -> int:
    """Return the ZeRO stage, or 0 if DeepSpeed is not in use."""
    return args.deepspeed_plugin.zero_stage if args.deepspeed_plugin else 0


def is_deepspeed_requested(values: dict[str, Any]) -> bool:
    """Return whether the parsed arguments in `values` or the launcher enable DeepSpeed."""
    return bool(values["deepspeed"]) or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"


@contextmanager
def override_mixed_precision(values: dict[str, Any]) -> Iterator[None]:
    """Under DeepSpeed, convert a request for bf16 mixed precision to the detector's `--dtype bfloat16`.

    DeepSpeed's half precision would also round the waveforms, the acoustic features and the scores. Construct
    `TrainingArguments` inside this context, because it reads `ACCELERATE_MIXED_PRECISION`.

    Args:
        values: The parsed arguments by name. `bf16` and `dtype` are updated in place.

    Raises:
        AllmError: DeepSpeed is requested but not installed.
    """
    environment_overrides = {}
    if is_deepspeed_requested(values):
        require_extra("deepspeed", "Training with DeepSpeed")
        if values["bf16"] or os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16":
            values.update(bf16=False, dtype="bfloat16")
            environment_overrides["ACCELERATE_MIXED_PRECISION"] = "no"
    with patch_environment(**environment_overrides):
        yield


def configure_deepspeed(args: TrainingArguments) -> None:
    """Validate the DeepSpeed config, and disable `zero.Init` so that models are partitioned only when training starts.

    Raises:
        AllmError: The config defines an optimizer or enables half precision.
    """
    if not args.deepspeed_plugin:
        return
    config = args.deepspeed_plugin.deepspeed_config
    if "optimizer" in config:
        raise AllmError("Remove `optimizer` from the DeepSpeed config: it would ignore the per-module learning rates.")
    if any(config.get(precision, {}).get("enabled") is True for precision in ("bf16", "fp16")):
        raise AllmError('In the DeepSpeed config, set bf16 and fp16 to "auto". Request bfloat16 with --bf16.')
    args.deepspeed_plugin.zero3_init_flag = False
    unset_hf_deepspeed_config()


def gather_parameters(model: torch.nn.Module, keep_full_copy: bool) -> None:
    """Gather the ZeRO-3 partitions of each parameter. Every process must call this.

    Args:
        model: The partitioned model.
        keep_full_copy: Whether this process replaces its partitions with the full tensors, on the CPU.
    """
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            full_tensor = parameter.detach().to("cpu", copy=True)
        if keep_full_copy:
            parameter.data = full_tensor
    unset_hf_deepspeed_config()
