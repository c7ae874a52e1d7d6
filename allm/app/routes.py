"""The HTTP routes. All but `/chat` use only the `Detector` interface."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import aclosing, asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles

from allm.app.analysis import AnalysisJob
from allm.app.chat import ChatJob
from allm.app.chat_request import MAX_HISTORY_BYTES, ChatRequest
from allm.app.detection_request import DetectionRequest
from allm.app.error_handling import build_error_response
from allm.app.job_queue import JobQueue
from allm.app.middleware import SecurityMiddleware, verify_token
from allm.app.model_identity import get_model_identity
from allm.app.streaming import build_streaming_response, format_json_lines
from allm.app.upload_audio import open_upload_audio
from allm.app.uploads import FormLimits, Upload, receive_upload, validate_upload_headers
from allm.detector import Detector
from allm.results import Result

STATIC_DIRECTORY = Path(__file__).parent / "static"


def create_app(
    detectors: Mapping[str, Detector],
    job_queue: JobQueue,
    max_upload_bytes: int,
    max_hours: float,
    token: str | None,
    allowed_hosts: Collection[str],
) -> FastAPI:
    """Create the ASGI application.

    Args:
        detectors: The detectors by served name. The first is the default of `POST /detect`.
        job_queue: The queue on which all inference runs.
        max_upload_bytes: The maximum size of an uploaded file.
        max_hours: The maximum duration of an uploaded recording.
        token: The bearer token that clients must send, or None to disable authentication.
        allowed_hosts: The host names to accept in addition to `localhost` and IP addresses.
    """
    identities = {name: get_model_identity(name, detector) for name, detector in detectors.items()}
    # FastAPI's documentation pages load scripts from a CDN, and environment variables could enable its telemetry.
    app = FastAPI(
        openapi_url=None, telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False}
    )
    app.add_middleware(SecurityMiddleware, allowed_hosts)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))

    @asynccontextmanager
    async def admit_request(
        request: Request, limits: FormLimits
    ) -> AsyncIterator[tuple[Upload, list[tuple[str, str]]]]:
        verify_token(request.headers, token)
        validate_upload_headers(request, limits)
        with job_queue.reserve_slot():
            async with receive_upload(request, limits) as (upload, form_fields):
                yield upload, [*request.query_params.multi_items(), *form_fields]

    async def admit_detection(request: Request) -> AsyncIterator[DetectionRequest]:
        async with admit_request(request, FormLimits(max_upload_bytes)) as (upload, fields):
            yield DetectionRequest.from_fields(upload, fields, detectors)

    async def admit_chat(request: Request) -> AsyncIterator[ChatRequest]:
        async with admit_request(request, FormLimits(max_upload_bytes, MAX_HISTORY_BYTES)) as (upload, fields):
            yield ChatRequest.from_fields(upload, fields, detectors)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        return build_error_response(error.status_code, error.detail, error.headers)

    @app.get("/")
    async def get_index_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        return {"status": "ok", "queue": job_queue.request_count, "max_queue": job_queue.capacity}

    @app.get("/models")
    async def list_models(request: Request) -> dict[str, Any]:
        verify_token(request.headers, token)
        return {"models": list(identities.values()), "max_upload_bytes": max_upload_bytes, "max_hours": max_hours}

    # scope="function" releases the queue slot before the response is sent, so a client's finished request cannot
    # cause a 503 for its next one.
    @app.post("/detect")
    async def detect_upload(
        request: Request, detection_request: Annotated[DetectionRequest, Depends(admit_detection, scope="function")]
    ) -> Response:
        if len(detection_request.model_names) > 1:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "/detect accepts one model. Send one request for each model.")
        model_names = detection_request.model_names or list(detectors)
        result = await _run_detection(detectors[model_names[0]], detection_request, max_hours, job_queue, request)
        status_code = HTTPStatus.UNPROCESSABLE_CONTENT if result.error else HTTPStatus.OK
        return Response(format_json_lines([result.to_dict()]), status_code, media_type="application/json")

    @app.post("/review")
    async def analyze_upload(detection_request: Annotated[DetectionRequest, Depends(admit_detection)]) -> Response:
        model_names = detection_request.model_names or list(detectors)
        models = [(identities[name], detectors[name]) for name in model_names]
        return build_streaming_response(AnalysisJob(detection_request, models, max_hours), job_queue)

    @app.post("/chat")
    async def answer_question(chat_request: Annotated[ChatRequest, Depends(admit_chat)]) -> Response:
        return build_streaming_response(ChatJob(chat_request, max_hours), job_queue)

    return app


async def _run_detection(
    detector: Detector, detection_request: DetectionRequest, max_hours: float, job_queue: JobQueue, request: Request
) -> Result:
    """Score the upload on the worker thread. Raise `ClientDisconnect` if the client disconnects first."""
    upload = detection_request.upload

    def detect_audio() -> Result:
        audio = open_upload_audio(upload, max_hours, upload.name)
        return detector.detect(audio, explain=detection_request.explain, per_channel=detection_request.per_channel)

    with job_queue.submit_job(detect_audio) as future:
        async with aclosing(job_queue.poll_position(future)) as queue_positions:
            async for _ in queue_positions:
                if await request.is_disconnected():
                    raise ClientDisconnect
    return future.result()
