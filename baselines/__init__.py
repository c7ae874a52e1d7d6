"""Detectors other than the audio LLM, each registered in the `allm.detectors` entry point group."""
