"""The sampling rate and the size limits that all audio processing shares."""

SAMPLING_RATE = 16_000
VAD_FRAME_SAMPLES = 320  # 20 ms at SAMPLING_RATE
MIN_DURATION_SECONDS = 0.5  # shorter audio is not scored
MIN_INTACT_FRACTION = 0.9  # a file with less than this fraction of its declared length or its packets is rejected
