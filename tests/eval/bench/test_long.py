import pytest
from support.tiny_models import write_labeled_dataset

from allm.eval.bench import long


@pytest.fixture
def benchmark_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(long, "WHOLE_SECONDS", 30)
    monkeypatch.setattr(long, "measure_long_mp3", lambda *arguments: [])  # it takes minutes
    data_directory = write_labeled_dataset(tmp_path / "data", 3, 3, seconds=1.3)
    return ["--data", data_directory, "--scale", "0.05"]


def test_long_reports_no_errors_for_accurate_detector(benchmark_runner, toy_model_factory, benchmark_flags):
    table = benchmark_runner(long, toy_model_factory(), *benchmark_flags)
    assert table["4 s of fake in 60 s: the top window overlaps it"] == ["4 of 4"]
    assert table["a random window overlaps it"] == ["8.3%"]  # 5 of 60 windows of 1 s
    assert table["real 10-minute recordings: errors"] == ["0 of 2"]
    assert table["fake 10-minute recordings: errors"] == ["0 of 2"]


def test_long_reports_false_alarms_for_biased_detector(benchmark_runner, toy_model_factory, benchmark_flags):
    table = benchmark_runner(long, toy_model_factory(bias=-20), *benchmark_flags)
    assert table["classified as fake"] == ["4 of 4"]
    assert table["control: not classified as real"] == ["4 of 4"]
    assert table["real 10-minute recordings: errors"] == ["2 of 2"]
