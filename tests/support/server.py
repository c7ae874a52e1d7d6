"""Toy detectors and HTTP client helpers for the server tests."""

import http.client
import json
import os
import threading
import time
from contextlib import closing, contextmanager
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import requests
from support.toy_detector import ToyDetector, register_toy_detectors
lazy from PIL import Image
lazy from support.tiny_models import SAMPLING_RATE, synthesize_speech  # Imports torch, which toy servers do not need.

from allm.app.job_queue import JobQueue
from allm.app.routes import create_app
from allm.app.server import AppServer, bind_socket, get_socket_url
lazy from allm.chat.session import Conversation, Turn

MARKUP_FILE_NAME = "<img src=x onerror=alert(1)> <answer>real & 'ü'.wav"
TOKEN = "s3cret-t0ken"
MAX_UPLOAD_BYTES = 3_000_000
TIMEOUT_SECONDS = 30
COMB_SPACING_HZ = 125

AUTHORIZATION_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
MULTIPART_PREFIX = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
MULTIPART_SUFFIX = b"\r\n--b--\r\n"


class ExplainingDetector(ToyDetector):
    """Returns a rationale, a plot, and evidence both with and without a reference range."""

    def explain(self, audio, result, plots):
        top_segment = max(result.segments, key=lambda segment: segment.p_fake)
        time_range = {"start": top_segment.start, "end": top_segment.end}
        optional_fields = {
            "name": "brightness <b>",
            "unit": "dB",
            "low": -3.0,
            "typical": 0.0,
            "high": 4.0,
            "effect": -1.25,
        }
        explanation = {
            "rationale": f"It is <i>brighter</i> than speech. <answer>{result.verdict}</answer>",
            "rationale_source": "llm",
            "evidence": [
                {"feature": "brightness", "value": 9.5, **time_range, **optional_fields},
                {"feature": "minimal_feature", "value": 0.25, **time_range},
            ],
            "attributions": [
                {"group": "phase", "description": "the fine <u>timing</u>", "effect": 0.5},
                {"group": "prosody", "description": "the melody", "effect": 0.001},
                {"group": "texture", "description": "the texture", "effect": -2.0},
            ],
        }
        if plots:
            plot_path = plots / f"{Path(audio.name or 'audio').stem}.png"
            Image.new("RGB", (400, 20), "gray").save(plot_path)
            explanation["plot"] = str(plot_path)
        return explanation


class ChattingDetector(ExplainingDetector):
    """Replies with the question, the earlier questions and the verdict, or endlessly to `without end`."""

    supports_conversations = True

    def on_sentence(self):
        """Called after each sentence has been consumed."""
        time.sleep(0.001)

    def conversation(self, audio, result=None):
        conversation = Conversation(result or self.detect(audio))

        def generate_reply(question, raw):
            earlier_questions = ", ".join(turn.question for turn in conversation.turns) or "none"
            sentences = [
                f"{'Raw reply' if raw else 'Reply'} to {question}",
                f"Earlier questions: {earlier_questions}.",
                f"<answer>{conversation.result.verdict}</answer>",
            ]
            for sentence in repeat("More.") if "without end" in question else sentences:
                yield sentence
                self.on_sentence()
            conversation.turns.append(Turn(question, " ".join(sentences)))

        conversation._generate_reply = generate_reply
        return conversation


class BlockingDetector(ToyDetector):
    """Appends a line to `$BATCH_LOG` for each batch, and blocks while the file `$PAUSE_FILE` exists.

    Raises `RuntimeError` for an input whose content starts with `confidential`.
    """

    def read(self, audios):
        audios = list(audios)
        header = audios[0].source().read(12)
        if header == b"confidential":
            raise RuntimeError(header, audios[0].name)
        return super().read(audios)

    def score_windows(self, waveforms):
        with Path(os.environ["BATCH_LOG"]).open("a") as batch_log:
            batch_log.write("batch\n")
        while Path(os.environ["PAUSE_FILE"]).exists():
            time.sleep(0.01)
        return super().score_windows(waveforms)


def register_server_detectors(site_directory):
    """Add entry points for the toy detectors and this module's detectors to `site_directory`."""
    register_toy_detectors(site_directory)
    entry_points_path = next(site_directory.glob("*.dist-info/entry_points.txt"))
    with entry_points_path.open("a") as entry_points:
        entry_points.write("explaining = support.server:ExplainingDetector\n")
        entry_points.write("blocking = support.server:BlockingDetector\n")


def synthesize_comb_speech(seconds=3.0):
    """Return speech plus a stationary tone every `COMB_SPACING_HZ`, which the toy detectors classify as fake."""
    times = np.arange(round(seconds * SAMPLING_RATE)) / SAMPLING_RATE
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, 63)
    tones = sum(np.sin(2 * np.pi * COMB_SPACING_HZ * harmonic * times + phases[harmonic]) for harmonic in range(1, 63))
    return synthesize_speech(seconds) + 0.006 * tones


@contextmanager
def serve_detectors(detectors, max_queue=8, token=None):
    """Serve `detectors` from a thread of this process, and yield an object with the attribute `url`."""
    with bind_socket("127.0.0.1", 0) as listener, closing(JobQueue(max_queue)) as job_queue:
        listener.listen()
        app = create_app(detectors, job_queue, MAX_UPLOAD_BYTES, max_hours=24, token=token, allowed_hosts=[])
        server = AppServer(app)
        server_thread = threading.Thread(target=server.run, args=[[listener]])
        server_thread.start()
        try:
            yield SimpleNamespace(url=get_socket_url(listener))
        finally:
            server.should_exit = True
            server_thread.join()


def parse_events(response):
    """Return the events of a JSON Lines response, except `progress`."""
    return [event for event in map(json.loads, response.iter_lines()) if event["event"] != "progress"]


def post_file(url, path, file_name=None, headers=None, **form_fields):
    """Upload the file at `path` as the multipart field `file`, and return the response."""
    files = {"file": (file_name or path.name, path.read_bytes())}
    return requests.post(url, data=form_fields, files=files, headers=headers, timeout=TIMEOUT_SECONDS)


def open_connection(server):
    """Return a low-level HTTP connection to `server`."""
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)


def start_request(server, path, route="/detect"):
    """Upload the file at `path`, and return the connection without reading the response."""
    connection = open_connection(server)
    body = MULTIPART_PREFIX + path.read_bytes() + MULTIPART_SUFFIX
    connection.request("POST", route, body, MULTIPART_HEADERS | AUTHORIZATION_HEADERS)
    return connection


def get_queue_length(server):
    """Return the number of requests that occupy a queue slot."""
    return requests.get(f"{server.url}/health").json()["queue"]


def wait_until(predicate):
    """Poll `predicate` until it returns a true value, and fail after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"the predicate was still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)
