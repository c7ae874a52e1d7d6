"""Detector evaluation: the harness, the dataset audit, reports and speed benchmarks."""
