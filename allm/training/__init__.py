"""Detector-independent training: arguments, the run directory, datasets, the trainer, and calibration."""
