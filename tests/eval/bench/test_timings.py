"""Smoke tests of the timing benchmarks, on tiny models and inputs."""

from allm.eval.bench import baselines, explain, harness


def test_explain_reports_each_latency(benchmark_runner, model_directory, corpus_directory):
    table = benchmark_runner(explain, model_directory, "--data", corpus_directory, "--clips", 2)
    assert tuple(table) == explain.ROW_TITLES


def test_harness_reports_startup_overhead_and_metrics(
    benchmark_runner, toy_model_factory, corpus_directory, monkeypatch
):
    monkeypatch.setattr(harness, "MANIFEST_ROW_COUNT", 300)
    monkeypatch.setattr(harness, "TRIAL_COUNT", 2000)
    table = benchmark_runner(harness, toy_model_factory(), "--data", corpus_directory)
    assert len(table) == 7
    assert "300 rows: time to the first scored clip" in table


def test_baselines_reports_spectral_rows(benchmark_runner, corpus_directory, monkeypatch):
    monkeypatch.setattr(baselines, "CLIP_COUNT", 2)
    for name in ("measure_embedding", "measure_memory"):  # these run a full-size encoder
        monkeypatch.setattr(baselines, name, lambda *arguments: [])
    table = benchmark_runner(baselines, "--data", corpus_directory)
    assert len(table) == 5
    assert float(table["MFCC: maximum difference from librosa, relative to its range"][0]) < 1e-4
