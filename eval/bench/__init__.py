"""Benchmarks. `python -m allm.eval.bench` times every command; `runner` holds what all benchmarks share."""
