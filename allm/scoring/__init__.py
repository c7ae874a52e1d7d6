"""Conversion of raw window scores to calibrated recording-level results."""
