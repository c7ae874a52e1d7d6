"""Jobs whose output is streamed to the client as JSON Lines."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from allm.app.error_handling import report_failure
from allm.app.job_queue import JobQueue


class StreamingJob(ABC):
    """The worker thread calls `run`, while the event loop calls `drain_events` and `get_progress`."""

    def __init__(self) -> None:
        self._events: deque[dict[str, Any]] = deque()

    @abstractmethod
    def run(self) -> None:
        """Do the work, and append each event to `self._events` as soon as it is available."""

    def get_progress(self) -> dict[str, Any]:
        """Return this job's fields of a `progress` event."""
        return {}

    def drain_events(self) -> list[dict[str, Any]]:
        """Remove and return the buffered events."""
        events = []
        while self._events:
            events.append(self._events.popleft())
        return events


def build_streaming_response(job: StreamingJob, job_queue: JobQueue) -> StreamingResponse:
    """Return a response that runs `job`. It has the job's events, `progress` events, and then `done` or `failed`."""
    return StreamingResponse(_stream_events(job, job_queue), media_type="application/x-ndjson")


def format_json_lines(records: Iterable[dict[str, Any]]) -> str:
    """Serialize each record as one line of JSON."""
    return "".join(json.dumps(record) + "\n" for record in records)


async def _stream_events(job: StreamingJob, job_queue: JobQueue) -> AsyncIterator[str]:
    with job_queue.submit_job(job.run) as future:
        async with aclosing(job_queue.poll_position(future)) as queue_positions:
            async for queue_position in queue_positions:
                events = job.drain_events()
                events.append({"event": "progress", "queue_position": queue_position, **job.get_progress()})
                yield format_json_lines(events)
    yield format_json_lines([*job.drain_events(), _build_final_event(future.exception())])


def _build_final_event(error: BaseException | None) -> dict[str, Any]:
    """Return `done`, or `failed` with the HTTP status that `error` would have had before the response started."""
    if error is None:
        return {"event": "done"}
    if isinstance(error, HTTPException):
        return {"event": "failed", "status": error.status_code, "error": error.detail}
    return {"event": "failed", "status": HTTPStatus.INTERNAL_SERVER_ERROR, "error": report_failure(error)}
