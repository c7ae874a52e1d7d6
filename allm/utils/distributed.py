"""Parallel execution on threads and on the processes of a distributed run."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

lazy import torch

from allm.utils.error_handling import wrap_errors
from allm.utils.logging import track_progress

SHARD_SIZE = 64  # items per process between two collectives, so that no process waits long enough to time out
PREFETCH_FACTOR = 4  # pending items per thread


def get_rank_and_world_size() -> tuple[int, int]:
    """Read `RANK` and `WORLD_SIZE`, which torchrun and accelerate set. Without `RANK`, return `(0, 1)`.

    Raises:
        AllmError: If the values are not integers with `0 <= RANK < WORLD_SIZE`.
    """
    with wrap_errors("RANK and WORLD_SIZE do not describe a launch", "Unset them, or use torchrun.", ValueError):
        rank = int(os.environ.get("RANK", 0))
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        if not 0 <= rank < world_size:
            raise ValueError(f"{rank} of {world_size}")
    return (rank, world_size) if "RANK" in os.environ else (0, 1)


def wait_for_all_processes() -> None:
    """Run a barrier if a process group is initialized."""
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def thread_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map a `function` that releases the GIL over `items` on `torch.get_num_threads()` threads, preserving order."""
    thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(thread_count) as executor:
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > PREFETCH_FACTOR * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def distributed_map[R](function: Callable[[Any], R], items: Any, description: str) -> list[R]:
    """Map `function` over `items`, dividing the work among all processes and their threads.

    Args:
        function: Its results must be picklable.
        items: An indexable collection with a length, identical in all processes.
        description: The label of the progress bar.

    Returns:
        All results in the order of `items`, in every process.
    """
    is_distributed = torch.distributed.is_initialized()
    results = _map_in_shards(function, items) if is_distributed else thread_map(function, items)
    return list(track_progress(results, description, len(items)))


def _map_in_shards[R](function: Callable[[Any], R], items: Any) -> Iterator[R]:
    rank = torch.distributed.get_rank()
    world_size = torch.distributed.get_world_size()
    for offset in range(0, len(items), SHARD_SIZE * world_size):
        start = offset + SHARD_SIZE * rank
        stop = min(start + SHARD_SIZE, len(items))
        local_items = (items[index] for index in range(start, stop))
        local_results = list(thread_map(function, local_items))
        results_by_rank: list[Any] = [None] * world_size
        torch.distributed.all_gather_object(results_by_rank, local_results)
        for rank_results in results_by_rank:
            yield from rank_results
