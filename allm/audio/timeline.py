"""Mapping of a container's timestamps to the positions that a player shows."""

from dataclasses import dataclass

MIN_GAP_SECONDS = 0.1  # smaller deviations are jitter; FFmpeg's resampler has the same default for `min_hard_comp`
MIN_RESET_SECONDS = 1.0  # a timestamp this far behind the position starts a new time base
MAX_TOTAL_GAP_SECONDS = 4 * 3600  # bounds the silence that a corrupt timestamp can insert


@dataclass(slots=True)
class Timeline:
    """The position of a decoder in a recording. No frame is dropped, so the position never decreases.

    Attributes:
        position: The end of the last frame, in seconds from the start of the recording.
        timestamp_offset: The position minus the timestamp that corresponds to it, in seconds.
        total_gap_seconds: The total duration of the gaps before `position`.
    """

    position: float = 0.0
    timestamp_offset: float = 0.0
    total_gap_seconds: float = 0.0

    def rebase(self, timestamp: float) -> None:
        """Make `timestamp`, in seconds, correspond to the current position."""
        self.timestamp_offset = self.position - timestamp

    def append_frame(self, timestamp: float | None, num_samples: int, sampling_rate: int) -> range:
        """Advance past one frame.

        Args:
            timestamp: The start of the frame in seconds, or None if it directly follows the previous frame.
            num_samples: The length of the frame.
            sampling_rate: Its sampling rate.

        Returns:
            The sample indices of the gap before the frame, which is usually empty. The frame starts at its `stop`.
        """
        gap_start = round(self.position * sampling_rate)
        gap_seconds = 0.0 if timestamp is None else self._measure_gap(timestamp)
        frame_start = gap_start + round(gap_seconds * sampling_rate)
        self.total_gap_seconds += gap_seconds
        self.position = (frame_start + num_samples) / sampling_rate
        return range(gap_start, frame_start)

    def _measure_gap(self, timestamp: float) -> float:
        """Return the seconds of silence to insert before `timestamp`, and rebase if it is a discontinuity."""
        deviation = timestamp + self.timestamp_offset - self.position
        if not -MIN_RESET_SECONDS < deviation <= max(MIN_GAP_SECONDS, MAX_TOTAL_GAP_SECONDS - self.total_gap_seconds):
            self.rebase(timestamp)
            return 0.0
        return deviation if deviation > MIN_GAP_SECONDS else 0.0
