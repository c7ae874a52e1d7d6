"""Tests of the benchmarks that compare one model's scores."""

from allm.eval.bench import forms, precision


def test_forms_reports_larger_change_for_8_bits_than_16_bits(benchmark_runner, model_directory, corpus_directory):
    table = benchmark_runner(forms, model_directory, "--data", corpus_directory, "--clips", 4)
    assert list(table) == list(forms.CONVERSIONS)
    scored_count, same_verdict_count, median_change, _ = table["16 bits with dither"]
    assert (scored_count, same_verdict_count) == ("4", "4")
    assert float(median_change) < float(table["8 bits with dither"][2])


def test_precision_reports_larger_change_for_dtype_than_optimizations(
    benchmark_runner, model_directory, corpus_directory
):
    table = benchmark_runner(precision, model_directory, "--data", corpus_directory, "--clips", 4)
    _, max_optimization_difference = table["optimized and reference forward pass, in float32"]
    _, max_dtype_difference = table["bfloat16 and float32"]
    assert float(max_optimization_difference) < 1e-3 < float(max_dtype_difference)
