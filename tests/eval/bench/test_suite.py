from pathlib import Path

import numpy as np
import pytest
import soundfile

from allm.cli import COMMANDS
from allm.eval.bench import __main__ as bench
from allm.eval.bench.inputs import InputSize, SpeechGenerator
from allm.eval.bench.runner import create_parser
from allm.eval.bench.suite import CASES, DETECTOR_TYPES, SIZE_NAMES, BenchmarkCase

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format-1"


def test_default_cases_cover_every_command_and_detect_at_every_size():
    default_cases = {case for case in CASES if case.is_default}
    assert set(COMMANDS) - {case.command for case in default_cases} == {"push"}
    for detector_type in DETECTOR_TYPES:
        assert {BenchmarkCase("detect", detector_type, size_name) for size_name in SIZE_NAMES} <= default_cases


def test_speech_generator_writes_unique_clips_and_exact_recording_length(corpus_directory, tmp_path):
    speech = SpeechGenerator(tmp_path, create_parser(None).parse_args(["--data", str(corpus_directory)]))
    assert len({path.read_bytes() for path in speech.write_files(InputSize(60))}) == 60
    assert soundfile.info(*speech.write_files(InputSize(minutes=0.25))).duration == pytest.approx(15, abs=1e-3)


def test_scaling_rows_subtract_startup_time():
    sizes = {"few": InputSize(200), "many": InputSize(2000), "short": InputSize(0, 6), "long": InputSize(0, 60)}
    timings = {"one": (5, 1.0), "few": (15, 1.0), "many": (205, 1.5), "short": (6, 1.0), "long": (12, 1.0)}
    results = {("detect", "mfaan", size_name): timing for size_name, timing in timings.items()}
    assert [row[2:] for row in bench.iter_scaling_rows(results, sizes)] == [
        ("200 clips to 2,000 clips", "13.7x", "20.0x", "+500"),
        ("6 min to 60 min", "2.0x", "", "+0"),
    ]


def test_main_runs_only_selected_cases(benchmark_runner):
    table = benchmark_runner(bench, "--commands", "metrics", "--sizes", "many", "--clips", 200)
    assert list(table) == ["allm metrics"]
    detector_type, size, seconds, *_ = table["allm metrics"]
    assert (detector_type, size) == ("", "200 clips")
    assert float(seconds) > 0


def test_main_times_python_api_in_subprocess(benchmark_runner):
    flags = ["--commands", "python", "--detectors", "enf", "--sizes", "one"]
    table = benchmark_runner(bench, "--model", FIXTURE_DIRECTORY / "enf", *flags)
    assert list(table) == ["allm.load", "detect(path)", "detect(bytes)", "detect(array)"]


def test_main_fails_case_whose_input_gets_no_score(tmp_path, caplog):
    (tmp_path / "speech").mkdir()
    soundfile.write(tmp_path / "speech/0.flac", np.zeros(64_000), 16_000)
    path_flags = ["--model", str(FIXTURE_DIRECTORY / "audio-llm"), "--work_dir", str(tmp_path)]
    assert bench.main([*path_flags, "--commands", "detect", "--sizes", "one", "--detectors", "allm"]) == 1
    assert "got no score (silence" in caplog.text
