"""Tampering detection from mains hum, the electric network frequency (ENF)."""
