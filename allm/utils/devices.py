"""Selection of the torch device and dtype."""

import os
import re

import torch
lazy from transformers import TrainingArguments

from allm.errors import AllmError
from allm.utils.error_handling import wrap_errors

# The values of ONEDNN_MAX_CPU_ISA that exclude the bfloat16 instructions.
_ISA_WITHOUT_BFLOAT16_PATTERN = re.compile(r"SSE41|AVX|AVX2\w*|AVX512_CORE(_VNNI)?")


def resolve_device(name: str) -> torch.device:
    """Resolve a torch device name. `auto` selects CUDA if it is available, and otherwise the CPU.

    Raises:
        AllmError: If the device is unavailable or, like MPS, has no float64.
    """
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with wrap_errors(
        f"Cannot use the device {name!r}", "Try auto or cpu.", RuntimeError, AssertionError, TypeError, ImportError
    ):
        probe = torch.zeros((), dtype=torch.float64, device=name)
        probe.item()  # fails on a device that holds no data, such as meta
        return probe.device


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `float32`, `bfloat16` or `auto`.

    `auto` selects bfloat16 only if `device` supports it natively, since emulated bfloat16 is slower than float32.

    Raises:
        AllmError: If `name` is any other string.
    """
    if name not in ("auto", "float32", "bfloat16"):
        raise AllmError(f"dtype is auto, float32 or bfloat16, not {name!r}.")
    if name != "auto":
        return getattr(torch, name)
    return torch.bfloat16 if _has_native_bfloat16(device) else torch.float32


def resolve_training_dtype(dtype_name: str, args: TrainingArguments) -> torch.dtype:
    """Resolve a detector's `--dtype` on `args.device`. `args.bf16` takes precedence over it."""
    if args.bf16:
        return torch.bfloat16
    return resolve_dtype(dtype_name, args.device)


def resolve_inference_dtype(requested: str, trained: str, device: torch.device) -> torch.dtype:
    """Resolve the `requested` dtype of a model that was trained with `--dtype trained`.

    With `auto`, a float32 model stays in float32, and any other model uses the faster dtype on `device`.
    """
    if requested == "auto" and trained == "float32":
        return torch.float32
    return resolve_dtype(requested, device)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute matrix products in `dtype`. With float32, this disables any enclosing autocast."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # On a CPU, oneDNN computes bfloat16 products. It may be absent, or limited to an older instruction set.
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    if _ISA_WITHOUT_BFLOAT16_PATTERN.fullmatch(max_isa.upper()):
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
