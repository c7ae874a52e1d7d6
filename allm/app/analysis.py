"""The job behind `POST /review`: file metadata, each model's result, and the data that the page plots."""

import base64
import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from allm.app.detection_request import DetectionRequest
from allm.app.plot_data import compute_comb_plot, compute_waveform_envelope, find_fake_ranges
from allm.app.streaming import StreamingJob
from allm.app.upload_audio import open_upload_audio
from allm.audio import Audio
from allm.detector import SYNTHESIS, Detector
from allm.results import Result
from allm.scoring.postprocessing import PRIOR_ASSUMPTION_NOTE


class AnalysisJob(StreamingJob):
    """Runs several models on one upload, and buffers an event for the file and for each model.

    Args:
        request: The upload and its options.
        models: An `(identity, detector)` pair for each model to run.
        max_hours: The maximum duration of the recording.
    """

    def __init__(
        self, request: DetectionRequest, models: Sequence[tuple[dict[str, Any], Detector]], max_hours: float
    ) -> None:
        super().__init__()
        self._request = request
        self._upload = request.upload
        self._models = models
        self._max_hours = max_hours
        self._model_name: str | None = None
        self._duration_seconds: float | None = None

    def get_progress(self) -> dict[str, Any]:
        """Return the running model's name, and the completed fraction of its current pass over the recording.

        Before the first model, they are None and 0.
        """
        fraction = self._upload.position_seconds / self._duration_seconds if self._duration_seconds else 0.0
        return {"model": self._model_name, "fraction": min(1.0, fraction)}

    def run(self) -> None:
        """Buffer one `file` event, and then one `model` event for each model."""
        # The client's file name is omitted, because detectors derive the paths of their plots from `Audio.name`.
        audio = open_upload_audio(self._upload, self._max_hours)
        file_event = self._build_file_event(audio)
        self._events.append(file_event)
        self._duration_seconds = file_event["seconds"]
        for identity, detector in self._models:
            self._model_name = identity["name"]
            self._events.append(self._build_model_event(identity, detector, audio))

    def _build_file_event(self, audio: Audio) -> dict[str, Any]:
        with self._upload.open_reader() as reader:
            sha256 = hashlib.file_digest(reader, "sha256").hexdigest()
        return {
            "event": "file",
            "bytes": self._upload.size,
            "sha256": sha256,
            "judged_at": datetime.now(UTC).isoformat(timespec="seconds"),
            **compute_waveform_envelope(audio),
            "assumption": PRIOR_ASSUMPTION_NOTE,
        }

    def _build_model_event(self, identity: dict[str, Any], detector: Detector, audio: Audio) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="allm-plots-") as temporary_directory:
            plot_directory = Path(temporary_directory)
            result = detector.detect(audio, self._request.explain, plot_directory, self._request.per_channel)
            plot_paths = sorted(plot_directory.glob("*.png"))
            encoded_plots = [base64.b64encode(path.read_bytes()).decode() for path in plot_paths]

        channel_results = result.details.get("channels") or [result]
        display_data = [
            _build_display_data(detector, channel_result.select_stream(audio), channel_result)
            for channel_result in channel_results
        ]
        return {
            "event": "model",
            "model": identity,
            "result": _serialize_result(result),
            "display_data": display_data,
            "plots": encoded_plots,
        }


def _serialize_result(result: Result) -> dict[str, Any]:
    """Return `result.to_dict()` without the `plot` entries, which are paths on the server."""
    result_dict = result.to_dict()
    result_dict.pop("plot", None)
    for channel_dict in result_dict.get("channels", ()):
        channel_dict.pop("plot", None)
    return result_dict


def _build_display_data(detector: Detector, audio: Audio, result: Result) -> dict[str, Any]:
    """Return the labels and plot data that the page shows for one channel's `result`."""
    if result.score is None or result.verdict is None:
        return {"verdict_label": result.verdict}
    # A spectral comb is a vocoder artefact, so it is irrelevant to other tasks.
    detects_synthesis = detector.task.name == SYNTHESIS.name
    return {
        "verdict_label": detector.task.verdict_labels[result.verdict],
        "verdict_labels": dict(detector.task.verdict_labels),
        "is_calibrated": detector.config.calibration.fitted,
        "confidence": detector.format_confidence(result),
        "fake_ranges": [asdict(fake_range) for fake_range in find_fake_ranges(result)],
        "comb": compute_comb_plot(audio, result) if detects_synthesis else None,
    }
