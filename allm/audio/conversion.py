"""Conversion of arrays, tensors and lists of any sample type to float32 with a full scale of 1."""

from typing import Any

import numpy as np

from allm.errors import AudioError

INT16_FULL_SCALE = 2**15


def to_float32(samples: np.ndarray, full_scale: int | None = None) -> np.ndarray:
    """Convert `samples` to float32 and divide them by `full_scale`.

    By default, `full_scale` is 1 for floats and the range of the dtype for integers.
    """
    dtype_kind = samples.dtype.kind
    if full_scale is None:
        full_scale = 1 if dtype_kind == "f" else 2 ** (8 * samples.dtype.itemsize - 1)
    with np.errstate(over="ignore"):  # `Audio` rejects infinite samples later
        float_samples = samples.astype(np.float32, copy=False)
    if full_scale == 1:
        return float_samples
    offset = 1 if dtype_kind == "u" else 0
    return float_samples / full_scale - offset


def to_time_major(array_like: Any) -> np.ndarray:
    """Convert an array, a tensor or nested lists to shape (time, channels). The longer axis is taken as time.

    Raises:
        AudioError: If the input is ragged, is not real-valued, or has more than two non-singleton axes.
    """
    if hasattr(array_like, "detach"):  # numpy rejects tensors that require gradients, are on a GPU or are bfloat16
        array_like = array_like.detach().cpu()
        if array_like.is_floating_point():
            array_like = array_like.float()
    try:
        samples = np.atleast_2d(np.squeeze(array_like))
    except ValueError as error:
        raise AudioError("not audio: the channels differ in length") from error
    if samples.dtype.kind not in "fiu":
        raise AudioError(f"not audio: samples must be floats or integers, not {samples.dtype}")
    if samples.ndim > 2:
        raise AudioError(f"not audio: samples must have one or two axes, but their shape is {samples.shape}")
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def infer_full_scale(samples: np.ndarray) -> int | None:
    """Detect 16-bit values in a wider dtype, as `tolist` or `astype` produces them.

    Returns:
        The `full_scale` argument of `to_float32`: 2**15 for such values, otherwise None.

    Raises:
        AudioError: If `samples` are 64-bit integers outside the 16-bit range.
    """
    dtype_kind = samples.dtype.kind
    item_size = samples.dtype.itemsize
    if item_size > 2 and dtype_kind != "u" and _has_int16_values(samples):
        return INT16_FULL_SCALE
    if item_size == 8 and dtype_kind != "f" and np.abs(samples).max() > 1:
        raise AudioError(
            f"not audio: the full scale of these {samples.dtype} samples is unknown; pass floats in [-1, 1]"
        )
    return None


def _has_int16_values(samples: np.ndarray) -> bool:
    peak = max(-float(samples.min()), float(samples.max()))
    if not 1 < peak <= INT16_FULL_SCALE:
        return False
    if samples.dtype.kind == "f":
        return not np.any(samples % 1)
    # In int32, the noise floor of a 24-bit recording has the same range, but all its values are multiples of 256.
    return samples.dtype.itemsize == 8 or bool(np.any(samples % 256))
