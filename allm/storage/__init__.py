"""The on-disk formats: the model directory and the feature cache."""
