"""Report external training failures as `AllmError`: a full disk, no memory, or a terminated worker or process."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from allm.errors import AllmError
from allm.utils.error_handling import FREE_SPACE_HINT, is_out_of_memory, search_exception_chain, wrap_errors

RESUME_INSTRUCTION = "resume with --resume_from_checkpoint auto"
WRITE_ERROR_HINT = f"{FREE_SPACE_HINT}, and {RESUME_INSTRUCTION}."

# torch raises a generic RuntimeError for each of these failures, so only the message identifies them.
WORKER_KILLED_PATTERN = r"DataLoader worker \(pid.*\) (?:is killed|exited unexpectedly)"
PEER_EXITED_PATTERN = r"gloo.*(?:Connection (?:closed|reset) by peer|Broken pipe)|remote process exited"
SHARED_MEMORY_FULL_PATTERN = r"unable to allocate shared memory"
# When torch re-raises a worker's exception, it prepends the worker's traceback to the message.
WORKER_TRACEBACK_PATTERN = r"(?s)Caught \w+ in DataLoader worker.*\nallm\.errors\.\w+: (.*?)\s*"


@contextmanager
def wrap_training_errors(output_directory: Path) -> Iterator[None]:
    """Convert known external failures to a one-line `AllmError` with a fix. Other exceptions propagate."""
    with wrap_errors(f"Cannot write to {output_directory}", WRITE_ERROR_HINT):
        try:
            yield
        except Exception as error:
            if message := _describe_failure(error):
                raise AllmError(message) from error
            raise


def collate_in_shared_memory(collator: Callable[[Any], Mapping[str, Any]], items: Any) -> Mapping[str, Any]:
    """Collate `items` in a data loader worker, and move the tensors to shared memory.

    Otherwise torch moves them in a background thread, where an allocation error is lost and the main process hangs.
    """
    batch = collator(items)
    for value in batch.values():
        if isinstance(value, Tensor):
            value.share_memory_()
    return batch


def _describe_failure(error: Exception) -> str | None:
    if isinstance(error, AllmError):
        match = re.fullmatch(WORKER_TRACEBACK_PATTERN, str(error))
        return match[1] if match else None
    if search_exception_chain(error, SHARED_MEMORY_FULL_PATTERN):
        return "/dev/shm is full. Enlarge it (in Docker, with --shm-size), or lower --dataloader_num_workers."
    if search_exception_chain(error, WORKER_KILLED_PATTERN):
        return (
            "A data-loader worker was killed. If memory ran out, lower --dataloader_num_workers; "
            f"then {RESUME_INSTRUCTION}."
        )
    if search_exception_chain(error, PEER_EXITED_PATTERN):
        return f"Another process of this run has exited. See its output or the launcher's, and {RESUME_INSTRUCTION}."
    if is_out_of_memory(error):
        return "Out of memory. Lower --per_device_train_batch_size, or use --activation_checkpointing."
    return None
