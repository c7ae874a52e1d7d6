"""The `cnn-lstm` and `mfaan` detectors: small neural networks on the spectral features of each window."""
