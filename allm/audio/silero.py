"""Inference of the Silero voice activity detector, from the safetensors weights of the `silero-vad` package.

The package is not imported. Its import sets torch's thread count for the whole process, and its loaders need
TorchScript, which torch has removed, or ONNX Runtime, which has no build for Python 3.15.
"""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from scipy.special import expit

WEIGHTS_PATH = "silero_vad/data/silero_vad_16k.safetensors"
FRAME_SAMPLES = 512  # 32 ms at 16 kHz
CONTEXT_SAMPLES = 64
STFT_HOP_SAMPLES = 128
CONVOLUTION_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
FRAMES_PER_BLOCK = 16


def iter_speech_probabilities(waveform: np.ndarray) -> Iterator[float]:
    """Yield the probability of speech in each complete frame of a 16 kHz `waveform`, computing it on demand."""
    weights = _load_weights()
    samples = np.pad(waveform.astype(np.float32), (CONTEXT_SAMPLES, 0))
    frames = sliding_window_view(samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
    output_weight = weights["final_conv.weight"].ravel()
    hidden_state = cell_state = np.zeros_like(output_weight)
    for block_start in range(0, len(frames), FRAMES_PER_BLOCK):
        features = _encode_frames(frames[block_start : block_start + FRAMES_PER_BLOCK])
        for input_gates in features @ weights["lstm_cell.weight_ih"].T + weights["lstm_cell.bias_ih"]:
            gates = input_gates + weights["lstm_cell.weight_hh"] @ hidden_state + weights["lstm_cell.bias_hh"]
            input_gate, forget_gate, cell_gate, output_gate = gates.reshape(4, -1)
            cell_state = expit(forget_gate) * cell_state + expit(input_gate) * np.tanh(cell_gate)
            hidden_state = expit(output_gate) * np.tanh(cell_state)
            yield float(expit(np.maximum(hidden_state, 0) @ output_weight + weights["final_conv.bias"][0]))


def _encode_frames(frames: np.ndarray) -> np.ndarray:
    """Map (frames, CONTEXT_SAMPLES + FRAME_SAMPLES) to the LSTM's input, of shape (frames, 128)."""
    weights = _load_weights()
    padded_frames = np.pad(frames, ((0, 0), (0, CONTEXT_SAMPLES)), "reflect")
    spectra = _convolve(padded_frames[..., None], weights["stft_conv.weight"], STFT_HOP_SAMPLES)
    hidden_states = np.hypot(*np.split(spectra, 2, axis=-1))
    for name, stride in CONVOLUTION_STRIDES.items():
        padding = np.zeros_like(hidden_states[:, :1])
        padded_states = np.concatenate([padding, hidden_states, padding], axis=1)
        outputs = _convolve(padded_states, weights[f"{name}.weight"], stride) + weights[f"{name}.bias"]
        hidden_states = np.maximum(outputs, 0)
    return hidden_states[:, 0]


def _convolve(inputs: np.ndarray, weight: np.ndarray, stride: int) -> np.ndarray:
    """Convolve `inputs` (batch, time, channels) with `weight` (output_channels, channels, kernel_size)."""
    patches = sliding_window_view(inputs, weight.shape[-1], axis=1)[:, ::stride]
    return np.tensordot(patches, weight, axes=([2, 3], [1, 2]))


@cache
def _load_weights() -> dict[str, np.ndarray]:
    return load_file(str(distribution("silero-vad").locate_file(WEIGHTS_PATH)))
