"""Alignment of a frequency track with the track of a reference recording of the mains."""

from typing import NamedTuple

import numpy as np
lazy from scipy.signal import correlate

MIN_OVERLAP_FRACTION = 0.9  # of the shorter track
MIN_RUNNER_UP_DISTANCE_FRAMES = 30
MIN_RELIABLE_CORRELATION = 0.9
MIN_RELIABLE_SECONDS = 120


class ReferenceMatch(NamedTuple):
    """The best alignment of a track with a reference.

    Attributes:
        offset_frames: The frame of the reference at which the track starts. It may be negative.
        correlation: The correlation coefficient (CC) at that offset: the paper's equation 10.
        misalignment: The normalized misalignment (NM) at that offset: the paper's equation 9.
        runner_up_correlation: The highest CC more than `MIN_RUNNER_UP_DISTANCE_FRAMES` away, if such an offset exists.
    """

    offset_frames: int
    correlation: float
    misalignment: float
    runner_up_correlation: float | None

    def align_reference(self, track: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Return the value of `reference` at each frame of `track`, with NaN where they do not overlap."""
        track_slice, reference_slice = _get_overlap_slices(track, reference, self.offset_frames)
        aligned = np.full(len(track), np.nan)
        aligned[track_slice] = reference[reference_slice]
        return aligned

    def is_reliable(self, duration_seconds: float) -> bool:
        """Return whether the match is strong, long and unambiguous. `duration_seconds` is of the shorter recording."""
        if self.correlation < MIN_RELIABLE_CORRELATION or duration_seconds < MIN_RELIABLE_SECONDS:
            return False
        return self.runner_up_correlation is None or 1 - self.runner_up_correlation >= 2 * (1 - self.correlation)


def find_best_match(track: np.ndarray, reference: np.ndarray) -> ReferenceMatch:
    """Find the offset with the highest CC between two tracks in Hz. Unlike NM, CC ignores a recorder's clock error."""
    x = track - track.mean()
    y = reference - reference.mean()
    x_mask = np.ones(len(x))
    y_mask = np.ones(len(y))

    # The terms of Pearson's formula over the overlap, at every offset.
    overlap_counts = correlate(y_mask, x_mask)
    sum_x = correlate(y_mask, x)
    sum_y = correlate(y, x_mask)
    x_variation = np.maximum(correlate(y_mask, x**2) - sum_x**2 / overlap_counts, 1e-12)
    y_variation = np.maximum(correlate(y**2, x_mask) - sum_y**2 / overlap_counts, 1e-12)
    covariation = correlate(y, x) - sum_x * sum_y / overlap_counts
    correlations = (covariation / np.sqrt(x_variation * y_variation)).clip(-1, 1)

    has_enough_overlap = overlap_counts >= MIN_OVERLAP_FRACTION * min(len(x), len(y))
    correlations = correlations[has_enough_overlap]
    offsets = np.arange(1 - len(x), len(y))[has_enough_overlap]
    best_offset = int(offsets[correlations.argmax()])
    distant_correlations = correlations[np.abs(offsets - best_offset) > MIN_RUNNER_UP_DISTANCE_FRAMES]

    track_slice, reference_slice = _get_overlap_slices(track, reference, best_offset)
    squared_error = np.sum((track[track_slice] - reference[reference_slice]) ** 2)
    return ReferenceMatch(
        offset_frames=best_offset,
        correlation=float(correlations.max()),
        misalignment=float(squared_error / np.sum(reference[reference_slice] ** 2)),
        runner_up_correlation=float(distant_correlations.max()) if len(distant_correlations) else None,
    )


def _get_overlap_slices(track: np.ndarray, reference: np.ndarray, offset_frames: int) -> tuple[slice, slice]:
    """Return the slices of `track` and `reference` that coincide if `track` starts at `reference[offset_frames]`."""
    start = max(0, -offset_frames)
    end = min(len(track), len(reference) - offset_frames)
    return slice(start, end), slice(start + offset_frames, end + offset_frames)
