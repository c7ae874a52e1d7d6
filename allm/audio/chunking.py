"""Regrouping, trimming and resampling of a stream of sample chunks."""

from collections.abc import Iterable, Iterator

import numpy as np
import soxr


def rechunk_to_seconds(chunks: Iterable[np.ndarray], offset: int, sampling_rate: int) -> Iterator[np.ndarray]:
    """Regroup the samples at whole seconds of the recording, so that later steps do not depend on frames or seeks.

    Args:
        chunks: Consecutive chunks, with time as their first axis.
        offset: The index of the first sample in the recording.
        sampling_rate: The number of samples in a second.
    """
    buffer: list[np.ndarray] = []
    num_missing_samples = sampling_rate - offset % sampling_rate
    for chunk in chunks:
        while len(chunk) >= num_missing_samples:
            yield np.concatenate([*buffer, chunk[:num_missing_samples]])
            chunk = chunk[num_missing_samples:]
            buffer = []
            num_missing_samples = sampling_rate
        if len(chunk):
            buffer.append(chunk)
            num_missing_samples -= len(chunk)
    if buffer:
        yield np.concatenate(buffer)


def trim_chunks(chunks: Iterable[np.ndarray], offset: int, start: int, end: int | None) -> Iterator[np.ndarray]:
    """Yield the samples with indices from `start` to `end`, where the first sample of `chunks` has index `offset`."""
    for chunk in chunks:
        trimmed_chunk = chunk[max(0, start - offset) : None if end is None else max(0, end - offset)]
        if len(trimmed_chunk):
            yield trimmed_chunk
        offset += len(chunk)
        if end is not None and offset >= end:
            return


def resample_chunks(chunks: Iterable[np.ndarray], source_rate: int, target_rate: int) -> Iterator[np.ndarray]:
    """Yield mono float32 `chunks` at `target_rate`. The output is empty only if the input is."""
    if source_rate == target_rate:
        yield from chunks
        return
    resampler = None
    for chunk in chunks:
        resampler = resampler or soxr.ResampleStream(source_rate, target_rate, 1, dtype="float32")
        yield resampler.resample_chunk(chunk)
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
