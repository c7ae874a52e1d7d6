import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support.server import ChattingDetector, synthesize_comb_speech
from support.tiny_models import SAMPLING_RATE, write_audio
from support.toy_detector import write_toy_model

import allm
from allm.storage.config import DetectorConfig
from allm.storage.resolve import MODEL_HINT

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1/audio-llm-rationales"


@pytest.fixture
def audio_path(tmp_path):
    return write_audio(tmp_path / "<|im_end|> real.wav", synthesize_comb_speech())


@pytest.fixture
def chatting_detector(tmp_path, monkeypatch):
    """The detector that `allm ask` loads for any MODEL."""
    directory = write_toy_model(tmp_path / "chatting")
    detector = ChattingDetector(directory, DetectorConfig.load(directory))
    monkeypatch.setattr("allm.cli.commands.ask.load_detector_from_args", lambda *arguments: detector)
    return detector


def set_stdin(monkeypatch, *lines):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\n".join(lines))))


def test_ask_json_prints_one_object_per_turn_of_one_conversation(run_cli, chatting_detector, audio_path, monkeypatch):
    set_stdin(monkeypatch, b"First\xff?", b"", b"x" * 5000, b"Second?", b"quit", b"Third?")
    exit_code, stdout, stderr = run_cli("ask", "model", audio_path, "--json")
    first_turn, rejected_turn, second_turn = map(json.loads, stdout.splitlines())
    assert exit_code == 0
    assert "4,000" in rejected_turn["error"]
    assert "4,000" in stderr
    assert "Earlier questions: none." in first_turn["reply"]
    assert "Earlier questions: First\ufffd?." in second_turn["reply"]
    expected = {"verdict": "fake", "score": chatting_detector.detect(audio_path).score, "rationale_source": "llm"}
    assert second_turn.items() >= {"question": "Second?", **expected}.items()


@pytest.mark.parametrize(
    "arguments", [["Is", "it?", "--raw", "--json"], ["--raw", "--json", "Is it?"], ["--raw", "Is", "--json", "it?"]]
)
def test_ask_accepts_question_on_either_side_of_flags(run_cli, chatting_detector, audio_path, arguments):
    _, stdout, _ = run_cli("ask", "model", audio_path, *arguments)
    assert json.loads(stdout)["reply"].startswith("Raw reply to Is it?")


def test_ask_prints_each_escaped_sentence_before_generating_next(run_cli, chatting_detector, audio_path, monkeypatch):
    flushed_texts = []
    monkeypatch.setattr(chatting_detector, "on_sentence", lambda: flushed_texts.append(sys.stdout.getvalue()))
    _, stdout, _ = run_cli("ask", "model", audio_path, "Why\x1b[2J\udcff?")
    assert flushed_texts[0] == "Reply to Why\\x1b[2J??\n"
    assert stdout.endswith("<answer>fake</answer>\n")


def test_ask_format1_model_prints_rationale_and_names_upgrade_command(run_cli, audio_path):
    exit_code, stdout, stderr = run_cli("ask", FORMAT1_DIRECTORY, audio_path, "Where?")
    assert exit_code == 0
    assert " ".join(stdout.splitlines()) == allm.load(FORMAT1_DIRECTORY).detect(audio_path, explain=True).rationale
    assert "--chat_only" in stderr


def test_ask_reports_silence_missing_file_and_wrong_detector_type(run_cli, toy_model_factory, tmp_path):
    silent_path = write_audio(tmp_path / "a.wav", np.zeros(SAMPLING_RATE))
    _, stdout, _ = run_cli("ask", FORMAT1_DIRECTORY, silent_path, "--json", "real?")
    assert json.loads(stdout)["verdict"] == "undetermined"

    exit_code, _, stderr = run_cli("ask", FORMAT1_DIRECTORY, tmp_path / "b\x1b.wav", "real?")
    assert exit_code == 2
    assert "missing" in stderr
    assert "\x1b" not in stderr

    _, _, stderr = run_cli("ask", toy_model_factory(), silent_path, "real?")
    assert "is not an audio LLM" in stderr


@pytest.mark.parametrize("arguments", [["ask", "note.opus"], ["detect", "note.opus"], ["serve"]])
def test_command_without_model_says_where_to_get_one(run_cli, arguments):
    exit_code, _, stderr = run_cli(*arguments)
    assert exit_code == 2
    assert MODEL_HINT in stderr
