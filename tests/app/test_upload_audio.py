"""The duration limit, and cancellation while a fully buffered file is decoded."""

import io

import av
import numpy as np
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from support.server import parse_events, post_file, serve_detectors

from allm.app.upload_audio import open_upload_audio
from allm.app.uploads import Upload

SAMPLING_RATE = 200
FRAME_SAMPLES = 60_000  # 5 minutes


def encode_silence(hours):
    """Return a FLAC file of about 200 bytes per hour."""
    file = io.BytesIO()
    with av.open(file, "w", "flac") as container:
        options = {"frame_size": str(FRAME_SAMPLES)}
        stream = container.add_stream("flac", SAMPLING_RATE, options, layout="mono", format="s16")
        for index in range(round(hours * 3600 * SAMPLING_RATE / FRAME_SAMPLES)):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, FRAME_SAMPLES), np.int16), "s16", "mono")
            frame.sample_rate = SAMPLING_RATE
            frame.pts = index * FRAME_SAMPLES
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def create_upload(content):
    return Upload(io.BytesIO(content), "silence.flac", len(content))


def test_duration_limit_is_checked_before_decoding():
    upload = create_upload(encode_silence(hours=2))
    open_upload_audio(upload, max_hours=2)
    with pytest.raises(HTTPException, match=r"413.*limit is 1\.9 h"):
        open_upload_audio(upload, max_hours=1.9)


def test_duration_limit_holds_if_packets_misstate_duration(monkeypatch):
    monkeypatch.setattr("allm.app.upload_audio._iter_demuxed_seconds", lambda upload: [])
    audio = open_upload_audio(create_upload(encode_silence(hours=2)), max_hours=0.1)
    with pytest.raises(HTTPException, match="413"):
        audio.read(SAMPLING_RATE)


def test_closing_upload_stops_decoding_of_buffered_file():
    upload = create_upload(encode_silence(hours=2))
    chunks = open_upload_audio(upload, max_hours=24).iter_chunks(SAMPLING_RATE)
    next(chunks)
    upload.close()
    with pytest.raises(ClientDisconnect):
        list(chunks)


def test_every_route_rejects_long_recording(chatting_detector, server_directory, tmp_path):
    path = tmp_path / "silence.flac"
    path.write_bytes(encode_silence(hours=25))
    with serve_detectors({"chatting": chatting_detector}) as server:
        response = post_file(f"{server.url}/detect", path)
        assert response.status_code == 413
        assert "--max_hours" in response.json()["error"]
        for route in ("review", "chat?question=Why"):
            events = parse_events(post_file(f"{server.url}/{route}", path))
            assert events == [{"event": "failed", "status": 413, **response.json()}]
        assert post_file(f"{server.url}/detect", server_directory / "real.wav").ok
