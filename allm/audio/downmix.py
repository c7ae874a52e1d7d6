"""Downmixing to mono, with correction of polarity-inverted channels."""

from collections.abc import Iterable, Iterator

import numpy as np

MIN_ACTIVE_CHANNEL_RATIO = 1e-4  # -40 dB, relative to the energy of the strongest channel
CANCELLATION_RATIO = 0.1  # the channels cancel if the downmix retains less than this fraction of their energy
MIN_POLARITY_RESET_RATIO = 0.003  # -25 dB, relative to the mean energy of the chunks so far


def count_active_channels(chunk: np.ndarray) -> int:
    """Count the channels of `chunk` (time, channels) within 40 dB of the strongest. Digital silence gives 0."""
    energies = np.ascontiguousarray(chunk.T).var(axis=1, dtype=np.float64)
    return int(np.count_nonzero(energies > MIN_ACTIVE_CHANNEL_RATIO * energies.max()))


def downmix_chunks(chunks: Iterable[np.ndarray], num_active_channels: int) -> Iterator[np.ndarray]:
    """Yield the sum of the channels of each (time, channels) chunk, divided by `num_active_channels`.

    A channel with inverted polarity is sign-flipped first, since it would otherwise cancel the signal.
    """
    covariance: np.ndarray | None = None  # (channels, channels), summed since the polarity last changed
    total_energy = 0.0
    for num_chunks, chunk in enumerate(chunks, 1):
        channels = np.ascontiguousarray(chunk.T)
        centered = channels - channels.mean(axis=1, keepdims=True)
        chunk_covariance = np.einsum("ct,dt->cd", centered, centered, dtype=np.float64)
        chunk_energy = chunk_covariance.trace()
        covariance = chunk_covariance if covariance is None else covariance + chunk_covariance
        total_energy += chunk_energy

        signs = _estimate_polarity(covariance)
        is_canceled = signs @ chunk_covariance @ signs < CANCELLATION_RATIO * chunk_energy
        # Only a loud chunk resets the estimate. Flipping for the mains hum in each pause would break the hum's phase.
        is_loud = chunk_energy > MIN_POLARITY_RESET_RATIO * total_energy / num_chunks
        if is_canceled and is_loud:
            covariance = chunk_covariance
            signs = _estimate_polarity(chunk_covariance)
        yield np.einsum("ct,c->t", channels, signs / num_active_channels)


def _estimate_polarity(covariance: np.ndarray) -> np.ndarray:
    """Return -1 for each channel that is anticorrelated with the reference channel, and 1 for the others.

    The reference is the first strong channel. Unlike the strongest, it is stable when two have similar energy.
    """
    energies = np.diag(covariance)
    reference_index = int(np.argmax(energies > 0.5 * energies.max()))
    is_inverted = covariance[reference_index] < -0.5 * np.sqrt(energies * energies[reference_index])
    return np.where(is_inverted, -1, 1).astype(np.float32)
