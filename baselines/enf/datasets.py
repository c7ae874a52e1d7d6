"""Conversion of unedited recordings to the features and targets of edited clips."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import DatasetDict
from scipy.io import wavfile
from scipy.signal import welch

from allm.baselines.enf.baseband import ENF_SAMPLING_RATE, read_waveform
from allm.baselines.enf.edits import (
    CLIP_SAMPLES,
    CROSSFADE_SAMPLES,
    EDIT_TYPES,
    MAX_SPLICE_COUNT,
    MIN_SOURCE_SAMPLES,
    EditedClip,
    generate_clip,
    iter_evaluation_clips,
)
from allm.baselines.enf.networks import FEATURE_BATCH_SIZE, EnfNetwork
from allm.baselines.enf.options import EnfOptions
from allm.baselines.enf.presence import detect_hum
from allm.baselines.enf.simulation import simulate_background, simulate_interference, simulate_recording
from allm.data.rows import build_dataset, get_row_audio, group_by_split
from allm.data.table import RawTable
from allm.errors import AllmError
from allm.utils.distributed import thread_map
from allm.utils.formatting import format_truncated_list
from allm.utils.logging import logger, track_progress

DEFAULT_CLIPS_PER_SECOND = 8  # of training audio
DEFAULT_CLIP_COUNT_RANGE = (40_000, 100_000)
SIMULATED_RECORDING_SECONDS = 30
CLIPS_PER_SIMULATED_RECORDING = 16
MEAN_CLIPS_PER_NOISE_BUFFER = 24
NOISE_BUFFER_SAMPLES = 3 * CLIP_SAMPLES
CROSS_RECORDING_INSERTION_PROBABILITY = 0.12
SIMULATED_ID_PREFIX = "simulated/"
SIMULATED_CORPUS = {"train": (240, 20), "validation": (60, 30), "test": (60, 30)}  # recording count, seconds each

type ClipWithNominalHz = tuple[EditedClip, int]


class Recording(NamedTuple):
    """An unedited recording. For augmentation, its background noise must have about unit variance."""

    recording_id: str
    waveform: np.ndarray
    nominal_hz: int


class ClipFeatures(NamedTuple):
    """Precomputed inputs and targets. The field names are the parameters of `EnfNetwork.forward`.

    Attributes:
        features: Shape (clips, channels, time), in float16.
        edit_type_ids: Indices into `EDIT_TYPES`, of shape (clips,).
        splice_seconds: Shape (clips, `MAX_SPLICE_COUNT`), padded with zeros.
    """

    features: torch.Tensor
    edit_type_ids: torch.Tensor
    splice_seconds: torch.Tensor

    @property
    def clip_count(self) -> int:
        """The number of clips."""
        return len(self.edit_type_ids)


def build_simulated_corpus() -> DatasetDict:
    """Build a deterministic corpus of simulated recordings, with the schema of any other dataset."""
    columns: dict[str, list[str]] = {"path": [], "label": [], "split": []}
    audio_column = []
    for split_index, (split, (recording_count, seconds)) in enumerate(SIMULATED_CORPUS.items()):
        for recording_index in range(recording_count):
            waveform, _ = simulate_recording(seconds, np.random.default_rng([split_index, recording_index, 1]))
            wav_buffer = io.BytesIO()
            wavfile.write(wav_buffer, ENF_SAMPLING_RATE, waveform / np.abs(waveform).max())
            audio_column.append({"bytes": wav_buffer.getvalue(), "path": None})
            columns["path"].append(f"{SIMULATED_ID_PREFIX}{split}-{recording_index}")
            columns["label"].append("real")
            columns["split"].append(split)
    rows = build_dataset(RawTable(columns, "the simulated corpus"), {})
    return group_by_split(rows.add_column("audio", audio_column))


def select_unedited_rows(data: DatasetDict) -> DatasetDict:
    """Drop the rows that are labeled fake or whose `has_hum` column is false, and then any empty split.

    Raises:
        AllmError: If no row remains.
    """
    selected_splits = DatasetDict()
    for split, rows in data.items():
        is_excluded = np.array(rows["label"][:]) == "fake"
        if "has_hum" in rows.column_names:
            is_excluded |= [str(value).casefold() in ("0", "no", "false") for value in rows["has_hum"][:]]
        if is_excluded.any():
            excluded_ids = format_truncated_list(np.array(rows["id"][:])[is_excluded].tolist())
            logger.warning("The %s split excludes rows marked as fake or as without hum: %s.", split, excluded_ids)
        if not is_excluded.all():
            selected_splits[split] = rows.select(np.flatnonzero(~is_excluded), keep_in_memory=True)
    if not selected_splits:
        raise AllmError(
            "The ENF detector needs unedited recordings with mains hum, but every row of --data is labeled fake or "
            "has a false `has_hum` value."
        )
    return selected_splits


def load_recordings(rows: Iterable[Mapping[str, Any]], split: str) -> list[Recording]:
    """Decode the rows that contain hum and are long enough to edit, and normalize their noise level.

    Raises:
        AllmError: If no row qualifies. `split` is named in the message.
    """
    recordings = []
    excluded_ids = []
    for row in rows:
        waveform = read_waveform(get_row_audio(row))
        presence = detect_hum(waveform) if len(waveform) >= MIN_SOURCE_SAMPLES else None
        if presence is not None and presence.has_hum:
            recordings.append(Recording(row["id"], _normalize_noise_level(waveform), presence.nominal_hz))
        else:
            excluded_ids.append(row["id"])

    requirement = f"mains hum and at least {MIN_SOURCE_SAMPLES // ENF_SAMPLING_RATE} s"
    if not recordings:
        raise AllmError(
            f"No {split} recording has {requirement} ({format_truncated_list(excluded_ids)}). "
            "Check one with `allm enf FILE`, or omit --data to train on simulated hum."
        )
    if excluded_ids:
        logger.warning(
            "Recordings need %s, so the %s split excludes %s.", requirement, split, format_truncated_list(excluded_ids)
        )
    return recordings


def resolve_clip_count(recordings: list[Recording], options: EnfOptions) -> int:
    """Return `options.clips`, or by default a count proportional to the total duration of `recordings`."""
    total_seconds = sum(len(recording.waveform) for recording in recordings) // ENF_SAMPLING_RATE
    return options.clips or int(np.clip(DEFAULT_CLIPS_PER_SECOND * total_seconds, *DEFAULT_CLIP_COUNT_RANGE))


def extract_training_features(network: EnfNetwork, recordings: list[Recording], seed: int) -> ClipFeatures:
    """Generate the training clips that `network.options` specifies, and extract their features."""
    clip_count = resolve_clip_count(recordings, network.options)
    clips = _iter_training_clips(recordings, network.options, clip_count, seed)
    return _extract_clip_features(network, clips, clip_count)


def extract_evaluation_features(network: EnfNetwork, recordings: list[Recording], seed: int) -> ClipFeatures:
    """Extract the features of the clips that `EnfDetector.iter_trials` generates from `recordings`."""

    def iter_clips() -> Iterator[ClipWithNominalHz]:
        for recording in recordings:
            for clip in iter_evaluation_clips(recording.waveform, recording.recording_id, seed):
                yield clip, recording.nominal_hz

    return _extract_clip_features(network, iter_clips())


def _normalize_noise_level(waveform: np.ndarray) -> np.ndarray:
    """Scale `waveform` so that its noise density between 80 and 260 Hz equals that of unit-variance white noise."""
    frequencies_hz, density = welch(
        waveform[: 30 * CLIP_SAMPLES], ENF_SAMPLING_RATE, nperseg=ENF_SAMPLING_RATE, average="median"
    )
    noise_variance = np.median(density[(frequencies_hz > 80) & (frequencies_hz < 260)]) * ENF_SAMPLING_RATE / 2
    return waveform / np.float32(np.sqrt(max(noise_variance, 1e-8 * waveform.var())))


def _iter_training_clips(
    recordings: list[Recording], options: EnfOptions, clip_count: int, seed: int
) -> Iterator[ClipWithNominalHz]:
    """Yield the simulated clips, then those of `recordings`, each of which has equal weight whatever its length."""
    rng = np.random.default_rng(seed)
    simulated_count = round(clip_count * options.simulated_share)
    noise_buffers: dict[int, np.ndarray] = {}  # by nominal frequency
    for index in range(clip_count):
        is_simulated = index < simulated_count
        if not is_simulated:
            _, waveform, nominal_hz = recordings[index // len(EDIT_TYPES) % len(recordings)]
        elif index % CLIPS_PER_SIMULATED_RECORDING == 0:
            waveform, nominal_hz = simulate_recording(SIMULATED_RECORDING_SECONDS, rng)

        insertion_source = None
        if rng.random() < CROSS_RECORDING_INSERTION_PROBABILITY:
            insertion_source = recordings[rng.integers(len(recordings))].waveform
        crossfade_samples = int(rng.choice([0, CROSSFADE_SAMPLES, CROSSFADE_SAMPLES, 4 * CROSSFADE_SAMPLES]))
        time_direction = rng.choice([1, -1])
        edit_type = EDIT_TYPES[index % len(EDIT_TYPES)]
        clip = generate_clip(
            waveform[::time_direction], edit_type, rng, CLIP_SAMPLES, crossfade_samples, insertion_source
        )

        if not is_simulated and rng.random() < options.augment_share:
            if nominal_hz not in noise_buffers or rng.random() < 1 / MEAN_CLIPS_PER_NOISE_BUFFER:
                interference = simulate_interference(NOISE_BUFFER_SAMPLES, nominal_hz, rng)
                background = rng.uniform(0, 1.5) * simulate_background(NOISE_BUFFER_SAMPLES, rng)
                noise_buffers[nominal_hz] = interference + background
            noise_start = rng.integers(NOISE_BUFFER_SAMPLES - CLIP_SAMPLES)
            clip.waveform[:] += noise_buffers[nominal_hz][noise_start : noise_start + CLIP_SAMPLES]
        yield clip, nominal_hz


def _extract_clip_features(
    network: EnfNetwork, clips: Iterable[ClipWithNominalHz], clip_count: int | None = None
) -> ClipFeatures:
    """Extract features on several threads. `clip_count` is used only for the progress bar."""

    def extract_batch(batch: Sequence[ClipWithNominalHz]) -> ClipFeatures:
        waveforms = np.stack([clip.waveform for clip, _ in batch])
        nominal_hz = np.array([clip_nominal_hz for _, clip_nominal_hz in batch])
        splice_seconds = torch.zeros(len(batch), MAX_SPLICE_COUNT)
        for index, (clip, _) in enumerate(batch):
            splice_seconds[index, : len(clip.splice_seconds)] = torch.tensor(clip.splice_seconds)
        return ClipFeatures(
            features=torch.from_numpy(network.extract_features(waveforms, nominal_hz)).half(),
            edit_type_ids=torch.tensor([EDIT_TYPES.index(clip.edit_type) for clip, _ in batch]),
            splice_seconds=splice_seconds,
        )

    batch_count = None if clip_count is None else -(-clip_count // FEATURE_BATCH_SIZE)
    batches = thread_map(extract_batch, batched(clips, FEATURE_BATCH_SIZE, strict=False))
    batch_features = list(track_progress(batches, "Generating clips", batch_count))
    return ClipFeatures(*(torch.cat(field_batches) for field_batches in zip(*batch_features, strict=True)))
