"""Deterministic benchmark inputs: samples of a dataset, and generated files of any size."""

import argparse
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import soundfile
import soxr
from datasets import Dataset

from allm.audio import Audio
from allm.audio.constants import SAMPLING_RATE
from allm.audio.vad import get_skip_reason
from allm.baselines.enf.baseband import ENF_SAMPLING_RATE
from allm.baselines.enf.simulation import ACOUSTIC_SNR_DB, simulate_hum
from allm.data.arguments import build_data_options
from allm.data.loading import load_dataset
from allm.data.rows import get_column, iter_trials, select_rows
from allm.data.splits import select_evaluation_split
from allm.detector import WindowDetector
from allm.errors import AllmError
from allm.utils.atomic import remove_on_failure

CLIP_SECONDS = 4
RECORDING_SAMPLING_RATE = 44_100
SEGMENTS_PER_RECORDING = 12  # rows in the manifest of a recording
SOURCE_CLIPS_PER_LABEL = 160
# Recordings contain pauses, because windows of many lengths cost more time and memory than windows of one length.
PAUSE_SAMPLES = 6 * SAMPLING_RATE // 10


def load_split(args: argparse.Namespace, default_split: str) -> tuple[str, Dataset]:
    """Return the name and rows of `default_split` of `--data`, or of its only split."""
    return select_evaluation_split(load_dataset(build_data_options(args)), None, default_split)


def sample_audios(args: argparse.Namespace, default_split: str) -> list[Audio]:
    """Return the audio of `--clips` evenly spaced rows of the split that `load_split` selects."""
    _, rows = load_split(args, default_split)
    indices = np.unique(np.linspace(0, len(rows) - 1, args.clips).astype(int))
    return [trial.audio for trial in iter_trials(select_rows(rows, indices))]


def sample_first_windows(detector: WindowDetector, args: argparse.Namespace) -> list[np.ndarray]:
    """Return the first window of each of `--clips` validation clips, except those that cannot be scored."""
    windows = [next(detector.windowing(audio), None) for audio in sample_audios(args, "validation")]
    waveforms = [window.waveform for window in windows if window and not get_skip_reason(window.waveform)]
    if not waveforms:
        raise AllmError(f"None of the {len(windows)} sampled clips of --data starts with speech.")
    return waveforms


def find_label_indices(rows: Dataset, label: str) -> np.ndarray:
    """Return the indices of the rows with `label`."""
    return np.flatnonzero(np.array(get_column(rows, "label")) == label)


def read_clip(audio: Audio) -> np.ndarray:
    """Decode at most the first `CLIP_SECONDS` of `audio`."""
    return audio.slice_time(audio.start, audio.start + CLIP_SECONDS).read(SAMPLING_RATE)


class InputSize(NamedTuple):
    """Either a number of clips, or the length of one recording."""

    clip_count: int = 0
    minutes: float = 0

    def __str__(self) -> str:
        if self.minutes:
            return f"{self.minutes:g} min"
        return "1 clip" if self.clip_count == 1 else f"{self.clip_count:,} clips"


class InputGenerator(ABC):
    """Writes labeled FLAC files to `directory`, each when it is first requested."""

    labels: ClassVar[tuple[str, ...]]  # clips cycle through these, and a recording has equal parts in this order
    clip_sampling_rate: ClassVar[int]

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    @abstractmethod
    def generate_clip(self, index: int) -> np.ndarray:
        """Return a clip that differs from all others, so that no cache is hit."""

    @abstractmethod
    def iter_recording_chunks(self, seconds: float) -> Iterator[np.ndarray]:
        """Yield a recording at `RECORDING_SAMPLING_RATE`."""

    def write_files(self, size: InputSize) -> list[Path]:
        """Return the paths of the clips or the recording of `size`."""
        if size.minutes:
            chunks = self.iter_recording_chunks(60 * size.minutes)
            return [self._write_missing_file(f"{size.minutes:g}-minutes", RECORDING_SAMPLING_RATE, chunks)]
        # `map` is lazy, so a clip whose file exists is not generated.
        return [
            self._write_missing_file(str(index), self.clip_sampling_rate, map(self.generate_clip, [index]))
            for index in range(size.clip_count)
        ]

    def write_manifest(self, size: InputSize, splits: Sequence[str] = ()) -> Path:
        """Write a manifest of the files of `size`. If `splits` is given, it has one entry per row."""
        paths = self.write_files(size)
        if size.minutes:
            segment_seconds = 60 * size.minutes / SEGMENTS_PER_RECORDING
            lines = ["path,label,start,end"]
            for index in range(SEGMENTS_PER_RECORDING):
                label = self.labels[index * len(self.labels) // SEGMENTS_PER_RECORDING]
                lines.append(f"{paths[0].name},{label},{index * segment_seconds},{(index + 1) * segment_seconds}")
        else:
            lines = ["path,label"]
            lines += [f"{path.name},{self.labels[index % len(self.labels)]}" for index, path in enumerate(paths)]
        if splits:
            lines = [f"{line},{split}" for line, split in zip(lines, ["split", *splits], strict=True)]
        manifest_path = self.directory / f"{size}.csv"
        manifest_path.write_text("\n".join(lines) + "\n", "utf-8")
        return manifest_path

    def _write_missing_file(self, stem: str, sampling_rate: int, chunks: Iterable[np.ndarray]) -> Path:
        path = self.directory / f"{stem}.flac"
        if not path.exists():
            with remove_on_failure(path), soundfile.SoundFile(path, "w", sampling_rate, 1, compression_level=0) as file:
                for chunk in chunks:
                    file.write(chunk.clip(-1, 1))
        return path


class SpeechGenerator(InputGenerator):
    """Circularly shifted clips from the largest split of `--data`, repeated to `CLIP_SECONDS` if they are shorter."""

    labels = ("real", "fake")
    clip_sampling_rate = SAMPLING_RATE

    def __init__(self, directory: Path, args: argparse.Namespace) -> None:
        super().__init__(directory)
        self.data_options = build_data_options(args)

    @cached_property
    def _source_clips(self) -> list[list[np.ndarray]]:
        rows = max(load_dataset(self.data_options).values(), key=len)
        clips_by_label = []
        for label in self.labels:
            indices = find_label_indices(rows, label)[:SOURCE_CLIPS_PER_LABEL]
            if not len(indices):
                raise AllmError(f"The largest split of --data has no {label} clips. It needs both classes.")
            clips_by_label.append([read_clip(trial.audio) for trial in iter_trials(select_rows(rows, indices))])
        return clips_by_label

    def generate_clip(self, index: int) -> np.ndarray:
        source_clips = self._source_clips[index % 2]
        repetition, source_index = divmod(index // 2, len(source_clips))
        shifted = np.roll(source_clips[source_index], repetition * SAMPLING_RATE // 7)
        return np.resize(shifted, CLIP_SECONDS * SAMPLING_RATE)

    def iter_recording_chunks(self, seconds: float) -> Iterator[np.ndarray]:
        for label_index in range(2):
            remaining_samples = round(seconds * RECORDING_SAMPLING_RATE / 2)
            for position in count():
                clip = self.generate_clip(2 * position + label_index)[position * 997 % SAMPLING_RATE :]
                clip = np.pad(clip, (0, PAUSE_SAMPLES if position % 2 else 0))
                chunk = soxr.resample(clip, SAMPLING_RATE, RECORDING_SAMPLING_RATE)[:remaining_samples]
                yield chunk
                remaining_samples -= len(chunk)
                if not remaining_samples:
                    break


class HumGenerator(InputGenerator):
    """Simulated mains hum in white noise. Clips last 15 s, which is long enough to edit."""

    labels = ("real",)
    clip_sampling_rate = 8000

    def generate_clip(self, index: int) -> np.ndarray:
        return np.concatenate(list(_iter_hum_chunks(15, self.clip_sampling_rate, seed=index)))

    def iter_recording_chunks(self, seconds: float) -> Iterator[np.ndarray]:
        return _iter_hum_chunks(seconds, RECORDING_SAMPLING_RATE, seed=0)


def _iter_hum_chunks(seconds: float, sampling_rate: int, seed: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    hum = simulate_hum(round(seconds * ENF_SAMPLING_RATE), 50, ACOUSTIC_SNR_DB + 9, rng, 0.02).astype(np.float32)
    noise_std = (sampling_rate / ENF_SAMPLING_RATE) ** 0.5
    for chunk in Audio((hum, ENF_SAMPLING_RATE)).iter_chunks(sampling_rate):
        yield 0.01 * (chunk + noise_std * rng.standard_normal(len(chunk), np.float32))
