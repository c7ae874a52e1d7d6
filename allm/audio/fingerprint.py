"""Audio fingerprints that survive a change of format, sampling rate, level or leading silence.

The magnitude of one long Fourier transform varies like noise from one hertz to the next. A delay, a filter or a gain
preserves that pattern and a lossy codec perturbs it slightly, whereas another recording of the same words, or a vocoder
that generates its own phase, replaces it. Each bit encodes which of two neighboring frequencies has more energy.
"""

from collections.abc import Iterable

import numpy as np
from scipy import fft

from allm.audio.constants import SAMPLING_RATE, VAD_FRAME_SAMPLES
from allm.audio.waveform import split_frames

FINGERPRINT_BYTES = 128
HEAD_SAMPLES = 7 * SAMPLING_RATE  # the input of a fingerprint: up to 3 s of silence, then 4 s of active audio
MAX_BIT_ERROR_RATE = 0.3  # unrelated recordings have 0.5
# For audio that is silent, too short, or has no energy in the analyzed band. It matches nothing.
EMPTY_FINGERPRINT = bytes(FINGERPRINT_BYTES)

_ANALYZED_SAMPLES = 4 * SAMPLING_RATE
_FFT_SIZE = 16_384  # summing blocks of this length samples the long spectrum about once per hertz
_NUM_BLOCKS = 4
_FIRST_BIN = 310  # about 300 Hz, the lower edge of the telephone band
_MIN_ACTIVE_FRAMES = 5
_MIN_BAND_MAGNITUDE_RATIO = 1e-4
_FADE_IN = np.hanning(4 * VAD_FRAME_SAMPLES)[: 2 * VAD_FRAME_SAMPLES].astype(np.float32)


def read_head(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the first `HEAD_SAMPLES` samples of `chunks`, without consuming later chunks."""
    buffer = [np.zeros(0, np.float32)]
    num_samples = 0
    for chunk in chunks:
        buffer.append(chunk)
        num_samples += len(chunk)
        if num_samples >= HEAD_SAMPLES:
            break
    return np.concatenate(buffer)[:HEAD_SAMPLES]


def compute_fingerprint(head: np.ndarray) -> bytes:
    """Return the `FINGERPRINT_BYTES`-byte fingerprint of `head`, the output of `read_head`."""
    frames = split_frames(head)
    energies = np.einsum("ft,ft->f", frames, frames)
    peak_energy = energies[: _ANALYZED_SAMPLES // VAD_FRAME_SAMPLES].max(initial=1e-6)
    active_frames = np.flatnonzero(energies > peak_energy / 300)
    if len(active_frames) < _MIN_ACTIVE_FRAMES:
        return EMPTY_FINGERPRINT

    onset = max(0, active_frames[0] - 2) * VAD_FRAME_SAMPLES
    segment = head[onset : onset + _ANALYZED_SAMPLES]
    padded = np.zeros(_NUM_BLOCKS * _FFT_SIZE, np.float32)
    padded[: len(segment)] = segment
    # Without fades, the spectral leakage of a stationary tone would give all recordings of it the same bits.
    padded[: len(_FADE_IN)] *= _FADE_IN
    padded[len(segment) - len(_FADE_IN) : len(segment)] *= _FADE_IN[::-1]

    spectrum = np.abs(fft.rfft(padded.reshape(_NUM_BLOCKS, _FFT_SIZE).sum(axis=0)))
    band = spectrum[_FIRST_BIN : _FIRST_BIN + 8 * FINGERPRINT_BYTES + 2]
    if np.median(band) < _MIN_BAND_MAGNITUDE_RATIO * spectrum.max():  # pure hum: the bits would encode only leakage
        return EMPTY_FINGERPRINT
    return np.packbits(band[:-2] > band[2:]).tobytes()


def stack_fingerprints(fingerprints: Iterable[bytes]) -> np.ndarray:
    """Return `fingerprints` as a uint8 array of shape (num_fingerprints, FINGERPRINT_BYTES)."""
    return np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, FINGERPRINT_BYTES)


def find_matches(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Find a matching reference fingerprint for each query.

    Only pairs that share one of 64 16-bit hash keys are compared, which is about one unrelated pair in a thousand.

    Args:
        queries: The output of `stack_fingerprints`.
        references: The output of `stack_fingerprints`.

    Returns:
        For each query, the index of a reference within `MAX_BIT_ERROR_RATE`, or -1.
    """
    matches = np.full(len(queries), -1)
    reference_indices = np.flatnonzero(references.any(axis=1))
    if not len(reference_indices):
        return matches
    references = np.ascontiguousarray(references[reference_indices])
    is_valid_query = queries.any(axis=1)
    query_words = np.ascontiguousarray(queries).view(np.uint64)
    reference_words = references.view(np.uint64)

    for byte_index in range(FINGERPRINT_BYTES // 2):
        query_keys = _compute_hash_keys(queries, byte_index)
        reference_keys = _compute_hash_keys(references, byte_index)
        sort_order = np.argsort(reference_keys, kind="stable")
        sorted_keys = reference_keys[sort_order]
        pending = np.flatnonzero(is_valid_query & (matches < 0))
        positions = np.searchsorted(sorted_keys, query_keys[pending])
        while len(pending):  # advance every pending query through its hash bucket in parallel
            keys_at_positions = sorted_keys[np.minimum(positions, len(sorted_keys) - 1)]
            is_in_bucket = (positions < len(sorted_keys)) & (keys_at_positions == query_keys[pending])
            pending = pending[is_in_bucket]
            positions = positions[is_in_bucket]

            candidates = sort_order[positions]
            hamming_distances = np.bitwise_count(query_words[pending] ^ reference_words[candidates]).sum(axis=1)
            is_match = hamming_distances <= MAX_BIT_ERROR_RATE * 8 * FINGERPRINT_BYTES
            matches[pending[is_match]] = reference_indices[candidates[is_match]]
            pending = pending[~is_match]
            positions = positions[~is_match] + 1
    return matches


def _compute_hash_keys(fingerprints: np.ndarray, byte_index: int) -> np.ndarray:
    """Combine two distant bytes into a uint16 key, since neighboring bits are correlated."""
    high_bytes = fingerprints[:, byte_index].astype(np.uint16)
    low_bytes = fingerprints[:, byte_index + FINGERPRINT_BYTES // 2]
    return high_bytes << 8 | low_bytes
