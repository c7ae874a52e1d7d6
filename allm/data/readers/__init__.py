"""Readers for the generic dataset layouts: label directories, manifests and Arrow datasets."""
