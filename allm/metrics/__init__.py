"""Detection metrics and their bootstrap confidence intervals. This package depends only on NumPy."""
