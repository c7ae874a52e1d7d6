"""Buffering of the samples that a detector decodes, so that fingerprints and the audit need no second decoding."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from allm.audio import Audio
from allm.audio.constants import SAMPLING_RATE, VAD_FRAME_SAMPLES
from allm.audio.fingerprint import EMPTY_FINGERPRINT, HEAD_SAMPLES, compute_fingerprint, read_head
from allm.errors import AudioError


@dataclass
class DecodeBuffer:
    """The first 16 kHz samples of `audio`, recorded while a detector decodes it.

    Attributes:
        audio: The trial's audio.
        max_samples: The sample count at which buffering stops.
        chunks: The buffered samples.
        is_complete: Whether `chunks` contains all of `audio`.
    """

    audio: Audio
    max_samples: int
    chunks: list[np.ndarray] = field(default_factory=list)
    is_complete: bool = False

    def wrap_audio(self) -> Audio:
        """Return a copy of `audio` that fills this buffer when it is decoded. A subclass instance is not wrapped."""
        if type(self.audio) is not Audio:
            return self.audio
        return _BufferedAudio(**vars(self.audio), buffer=self)

    def compute_fingerprint(self) -> bytes:
        """Compute the fingerprint of `audio`, decoding it again only if the buffer has too few samples."""
        has_head = self.is_complete or sum(map(len, self.chunks)) >= HEAD_SAMPLES
        try:
            chunks = self.chunks if has_head else self.audio.iter_chunks(SAMPLING_RATE)
            return compute_fingerprint(read_head(chunks))
        except AudioError:
            return EMPTY_FINGERPRINT


@dataclass(frozen=True, eq=False, kw_only=True)
class _BufferedAudio(Audio):
    """Appends to `buffer` during the first 16 kHz read that begins at the start of `buffer.audio`."""

    buffer: DecodeBuffer

    def iter_chunks(self, sampling_rate: int) -> Iterator[np.ndarray]:
        buffer = self.buffer
        # A detector may read a later time range, or one of several tracks and channels.
        is_same_input = all(
            getattr(self, name) == getattr(buffer.audio, name) for name in ("start", "track", "channel")
        )
        is_buffering = sampling_rate == SAMPLING_RATE and is_same_input and not buffer.chunks
        num_buffered = 0
        for chunk in super().iter_chunks(sampling_rate):
            if is_buffering and num_buffered < buffer.max_samples:
                buffer.chunks.append(chunk)
                num_buffered += len(chunk)
            yield chunk

        # A time slice of `buffer.audio` contains the whole clip only if the clip ends before the slice does.
        num_slice_samples = ((self.end or 0) - self.start) * SAMPLING_RATE
        is_truncated = self.end != buffer.audio.end and num_buffered + VAD_FRAME_SAMPLES > num_slice_samples
        if is_buffering and num_buffered < buffer.max_samples and not is_truncated:
            buffer.is_complete = True
