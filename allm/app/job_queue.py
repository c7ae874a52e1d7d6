"""A bounded request queue with a single worker thread.

Requests never share a batch: on a GPU a score depends on its batch, and it must equal the score of `allm detect`.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException

RETRY_AFTER_SECONDS = 5
POLL_INTERVAL_SECONDS = 0.25


class JobQueue:
    """Runs jobs in submission order. Not thread-safe: use it only from the event loop.

    Attributes:
        capacity: The maximum number of concurrent requests.
        request_count: The number of requests that are uploading, waiting or running.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.request_count = 0
        self._futures: list[Future[Any]] = []
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="allm-worker")

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Count one request against `capacity`, from the first byte of its upload until its response.

        Raises:
            HTTPException: With status 503 if the queue is full.
        """
        if self.request_count >= self.capacity:
            message = f"The server is busy: its queue of {self.capacity} is full. Try again in a few seconds."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": str(RETRY_AFTER_SECONDS)})
        self.request_count += 1
        try:
            yield
        finally:
            self.request_count -= 1

    @contextmanager
    def submit_job[T](self, job: Callable[[], T]) -> Iterator[Future[T]]:
        """Submit `job` and yield its future. The job is canceled if the context exits before the job starts."""
        future = self._executor.submit(job)
        self._futures.append(future)
        try:
            yield future
        finally:
            future.cancel()
            self._futures.remove(future)

    async def poll_position(self, future: Future[Any]) -> AsyncGenerator[int]:
        """Yield the number of unfinished jobs ahead of `future` every `POLL_INTERVAL_SECONDS`, until it is done."""
        async_future = asyncio.wrap_future(future)
        try:
            while True:
                completed, _ = await asyncio.wait([async_future], timeout=POLL_INTERVAL_SECONDS)
                if completed:
                    return
                earlier_futures = self._futures[: self._futures.index(future)]
                yield sum(not earlier_future.done() for earlier_future in earlier_futures)
        finally:
            if not async_future.cancel():
                # The caller reads the exception from `future`. Retrieve it here too, or asyncio would log it.
                async_future.exception()

    def close(self) -> None:
        """Cancel the pending jobs, and wait for the running job."""
        self._executor.shutdown(cancel_futures=True)
