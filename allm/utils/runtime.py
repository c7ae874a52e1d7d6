"""Process-wide performance and logging settings.

Only entry points (commands, recipes and benchmarks) call this module. A library call never changes these settings.
"""

import ctypes
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

lazy import psutil
lazy import torch

from allm.utils.logging import logger

GC_THRESHOLD = 100_000
KERNEL_CACHE_VARIABLES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
KERNEL_CACHE_CAPACITY = 64
MMAP_THRESHOLD_BYTES = 32 << 20
TRIM_THRESHOLD_BYTES = 256 << 20
_M_TRIM_THRESHOLD = -1  # mallopt parameters, from malloc.h
_M_MMAP_THRESHOLD = -3

_defaulted_variables: set[str] = set()  # the KERNEL_CACHE_VARIABLES that this module set, as opposed to the user


def configure_process() -> None:
    """Tune the garbage collector, the allocator, the CPU kernel caches and the thread count.

    Call this before the first torch operation, which reads the kernel cache limits. It imports torch only under
    `accelerate launch`.
    """
    # Importing torch and transformers creates millions of long-lived objects, which each collection would traverse.
    gc.set_threshold(GC_THRESHOLD)
    _configure_allocator()
    _limit_kernel_caches()
    _configure_thread_count()


def configure_training_process(process_index: int) -> None:
    """Apply the settings that only training needs. Call this after parsing the arguments and before building a model.

    Args:
        process_index: The global rank. All processes but 0 log errors only.
    """
    if process_index:
        logger.setLevel(logging.ERROR)
    # Training repeats the same shapes in every epoch, so it keeps the default cache sizes.
    while _defaulted_variables:
        os.environ.pop(_defaulted_variables.pop(), None)
    # accelerate passes this argument to DistributedDataParallel, and has no option to omit it.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    disable_deepspeed_probe()


def disable_deepspeed_probe() -> None:
    """Stop accelerate from importing DeepSpeed only to test whether it wraps a model, which takes seconds and warns.

    `Trainer` and `save_pretrained` run that test. Call this after creating `TrainingArguments` or loading a
    transformers model: it does nothing unless accelerate is already imported.
    """
    if accelerate_utils := sys.modules.get("accelerate.utils.other"):
        vars(accelerate_utils)["is_deepspeed_available"] = lambda: "deepspeed" in sys.modules


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable garbage collection in a block that creates many long-lived objects, such as loading a model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # objects that the caller froze must stay frozen
            # This moves all objects to the oldest generation without traversing them.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _configure_allocator() -> None:
    """Make glibc retain up to `TRIM_THRESHOLD_BYTES` of freed memory.

    By default it returns each layer's activations to the OS, and the page faults take a fifth of a forward pass.
    """
    if _has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


def _has_glibc() -> bool:
    with suppress(AttributeError, ValueError, OSError):  # other platforms lack the function or the name
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    return False


def _limit_kernel_caches() -> None:
    """Limit the CPU kernel caches of torch and oneDNN, unless the user has set them.

    By default each keeps the kernels of 1,024 shapes. Speech between pauses has any length, and would fill 700 MB.
    """
    for name in KERNEL_CACHE_VARIABLES:
        if name not in os.environ:
            os.environ[name] = str(KERNEL_CACHE_CAPACITY)
            _defaulted_variables.add(name)


def _configure_thread_count() -> None:
    """Divide the physical cores among the local processes if `accelerate launch` set its default OMP_NUM_THREADS=1."""
    is_accelerate_launch = "ACCELERATE_MIXED_PRECISION" in os.environ
    if not is_accelerate_launch or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    usable_cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    core_count = min(usable_cpu_count, psutil.cpu_count(logical=False) or usable_cpu_count)
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(max(1, core_count // local_world_size))
