import os
from pathlib import Path

import pytest
from support.server import (
    MAX_UPLOAD_BYTES,
    TOKEN,
    ChattingDetector,
    register_server_detectors,
    serve_detectors,
    synthesize_comb_speech,
)
from support.tiny_models import synthesize_speech, write_audio
from support.toy_detector import ToyDetector, write_toy_model

from allm.eval.bench.serve import start_server
from allm.storage.config import DetectorConfig

TESTS_DIRECTORY = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def server_directory(tmp_path_factory):
    """A directory with one model of each toy detector, their entry points, and audio files."""
    directory = tmp_path_factory.mktemp("server-files")
    register_server_detectors(directory / "site")
    for detector_type in ("toy", "explaining", "blocking"):
        write_toy_model(directory / detector_type, detector_type, demo=detector_type == "explaining")
    write_audio(directory / "real.wav", synthesize_speech(3))
    write_audio(directory / "fake.wav", synthesize_comb_speech())
    write_audio(directory / "call.wav", [synthesize_speech(3), synthesize_comb_speech()])
    (directory / "notes.wav").write_text("This file contains text, not audio.")
    (directory / "tmp").mkdir()
    return directory


@pytest.fixture(scope="session")
def server_environment(server_directory):
    """The environment variables of a subprocess that can load the toy detectors."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(server_directory / "site"), str(TESTS_DIRECTORY)]),
        "PAUSE_FILE": str(server_directory / "pause"),
        "BATCH_LOG": str(server_directory / "batches.log"),
        "TMPDIR": str(server_directory / "tmp"),
    }


@pytest.fixture(scope="session")
def default_server(server_directory, server_environment):
    """A server of two models, with default options except for a lower upload limit."""
    models = [server_directory / "toy", server_directory / "explaining"]
    with start_server(*models, "--max_upload_mb", MAX_UPLOAD_BYTES / 1e6, env=server_environment) as server:
        yield server


@pytest.fixture(scope="session")
def authenticated_server(server_directory, server_environment):
    """A server of the blocking model, with a token, two queue slots and an allowed host name."""
    flags = ["--max_queue", 2, "--allowed_host", "lab.test"]
    environment = {**server_environment, "ALLM_TOKEN": TOKEN}
    with start_server(server_directory / "blocking", *flags, env=environment) as server:
        yield server


@pytest.fixture(scope="session")
def format1_model_directory():
    """A real audio LLM without a chat adapter."""
    return TESTS_DIRECTORY / "fixtures/format-1/audio-llm-rationales"


@pytest.fixture(scope="session")
def chatting_detector(server_directory):
    """A toy detector of the type `allm` that holds conversations."""
    directory = write_toy_model(server_directory / "chatting", "allm")
    return ChattingDetector(directory, DetectorConfig.load(directory))


@pytest.fixture(scope="session")
def chat_server(server_directory, chatting_detector):
    """A server in this process, of the toy model and of `chatting_detector`."""
    toy_detector = ToyDetector(server_directory / "toy", DetectorConfig.load(server_directory / "toy"))
    with serve_detectors({"toy": toy_detector, "chatting": chatting_detector}) as server:
        yield server


@pytest.fixture
def batch_log(server_environment):
    """An empty file, to which the blocking model appends one line for each batch."""
    path = Path(server_environment["BATCH_LOG"])
    path.write_text("")
    return path


@pytest.fixture
def pause_file(server_environment):
    """A file that blocks the blocking model until it is deleted."""
    path = Path(server_environment["PAUSE_FILE"])
    path.touch()
    yield path
    path.unlink(missing_ok=True)
