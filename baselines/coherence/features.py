"""Extraction of similarity statistics from the segments of a recording."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import soxr
import torch

from allm.audio import Audio
from allm.audio.constants import SAMPLING_RATE
from allm.audio.vad import get_skip_reason
from allm.audio.waveform import estimate_bandwidth_hz
from allm.baselines.coherence.embedders import Embedder
from allm.baselines.coherence.options import CoherenceOptions
from allm.baselines.coherence.statistics import compute_statistics
from allm.errors import AudioError
from allm.results import Reading
from allm.storage.feature_cache import FeatureCache
from allm.utils.devices import autocast

MIN_WINDOWS = 3
MAX_SEGMENT_WINDOWS = 600  # the number of pairs is quadratic in this


class SegmentFeatures(NamedTuple):
    """The similarity statistics of a run of consecutive windows."""

    start: float  # seconds
    end: float
    window_count: int
    statistics: np.ndarray  # one value for each of `STATISTIC_NAMES`


class CoherenceFeatureExtractor:
    """Embeds the windows of a recording, and computes the statistics of their similarities.

    A batch contains windows of a single recording, so even rounding errors do not depend on other files.

    Args:
        embedder: A float32 embedder on CPU. It is optimized for inference in place.
        options: Provides the window and hop lengths.
        device: The device on which to run `embedder`.
        dtype: The autocast dtype.
        cache: An optional cache of embeddings, with one entry per batch.
    """

    def __init__(
        self,
        embedder: Embedder,
        options: CoherenceOptions,
        device: torch.device,
        dtype: torch.dtype,
        cache: FeatureCache | None = None,
    ) -> None:
        embedder.eval().optimize_for_inference(dtype)
        self.embedder = embedder.to(device)
        self.device = device
        self.dtype = dtype
        self.cache = cache
        self.sampling_rate = embedder.sampling_rate
        self.window_samples = round(options.window_seconds * self.sampling_rate)
        self.hop_samples = round(options.effective_hop_seconds * self.sampling_rate)
        self.batch_size = embedder.cpu_batch_size if device.type == "cpu" else 32

    def __call__(
        self, audio: Audio, min_segment_windows: int = MAX_SEGMENT_WINDOWS
    ) -> tuple[Reading, list[SegmentFeatures]]:
        """Split `audio` into equal segments of at least `min_segment_windows` windows, and extract their features.

        A recording with fewer windows is a single segment.

        Returns:
            A reading without spans, and the segments. If there are no segments, the reading has the reason or error.
        """
        reading = Reading()
        start_times: list[float] = []
        # A single buffer, because a small array retained from each batch would fragment the heap and prevent the
        # memory of freed activations from being reused.
        embedding_buffer = bytearray()
        windows = self._iter_windows(audio, reading)
        try:
            while batch := list(islice(windows, self.batch_size)):
                start_times += [start_time for start_time, _ in batch]
                waveforms = np.stack([waveform for _, waveform in batch])
                embedding_buffer += self.embed_windows(waveforms).astype(np.float32).tobytes()
        except AudioError as error:
            return Reading(error=str(error)), []

        window_count = len(start_times)
        window_seconds = self.window_samples / self.sampling_rate
        if window_count < MIN_WINDOWS:
            silence_reason = f"silence: fewer than {MIN_WINDOWS} of its {window_seconds:g} s windows have active audio"
            return Reading(reason=reading.reason or silence_reason), []

        embeddings = np.frombuffer(embedding_buffer, np.float32).reshape(window_count, -1)
        segment_count = max(1, window_count // min_segment_windows)
        segments = []
        for indices in np.array_split(np.arange(window_count), segment_count):
            start = start_times[indices[0]]
            end = start_times[indices[-1]] + window_seconds
            segments.append(SegmentFeatures(start, end, len(indices), compute_statistics(embeddings[indices])))
        return reading, segments

    @torch.inference_mode()
    def embed_windows(self, waveforms: np.ndarray) -> np.ndarray:
        """Map `waveforms` of shape (batch, samples) to (batch, embedding_size)."""
        cached_embeddings = self.cache.get(waveforms) if self.cache else None
        if cached_embeddings is not None:
            return cached_embeddings
        with autocast(self.device, self.dtype):
            embeddings = self.embedder(torch.from_numpy(waveforms).to(self.device)).cpu().numpy()
        if self.cache:
            self.cache.put(waveforms, embeddings)
        return embeddings

    def _iter_windows(self, audio: Audio, reading: Reading) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the start time and waveform of each complete, non-silent window, normalized by the recording's peak.

        Updates `reading.reason` and `reading.bandwidth_hz`. The audio is decoded twice so that memory use is constant.
        """
        peak = 0.0
        total_samples = 0
        for chunk in audio.iter_chunks(self.sampling_rate):
            peak = max(peak, float(np.abs(chunk).max(initial=0)))
            total_samples += len(chunk)
        min_samples = self.window_samples + (MIN_WINDOWS - 1) * self.hop_samples
        if total_samples < min_samples:
            duration_seconds = total_samples * 100 // self.sampling_rate / 100  # rounded down
            min_seconds = min_samples / self.sampling_rate
            reading.reason = f"too short: {duration_seconds:g} s of audio, and at least {min_seconds:g} s is needed"
            return

        buffer = np.zeros(0, np.float32)
        offset_samples = 0
        for chunk in audio.iter_chunks(self.sampling_rate):
            buffer = np.concatenate([buffer, chunk])
            while len(buffer) >= self.window_samples:
                waveform = buffer[: self.window_samples]
                vad_waveform = waveform
                if self.sampling_rate != SAMPLING_RATE:
                    vad_waveform = soxr.resample(waveform, self.sampling_rate, SAMPLING_RATE)
                if not get_skip_reason(vad_waveform):
                    reading.bandwidth_hz = max(reading.bandwidth_hz or 0.0, estimate_bandwidth_hz(vad_waveform))
                    yield audio.start + offset_samples / self.sampling_rate, waveform / peak
                buffer = buffer[self.hop_samples :]
                offset_samples += self.hop_samples
