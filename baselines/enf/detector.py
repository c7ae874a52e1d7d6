"""The detector that finds cuts and splices from discontinuities in the mains hum."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched, groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
lazy from datasets import Dataset, DatasetDict
lazy from transformers import TrainingArguments

from allm.audio import Audio
from allm.baselines.enf.baseband import ENF_SAMPLING_RATE, read_waveform
from allm.baselines.enf.edits import CLIP_SAMPLES, EDIT_TYPES, MIN_SOURCE_SAMPLES, iter_evaluation_clips
from allm.baselines.enf.networks import (
    FEATURE_BATCH_SIZE,
    WEIGHTS_FILE_NAME,
    build_network,
    compute_unedited_llr,
    compute_window_starts,
    predict_edit_type,
)
from allm.baselines.enf.options import EnfOptions
from allm.baselines.enf.presence import MIN_DURATION_SECONDS, NO_HUM_REASON, TOO_SHORT_REASON, detect_hum
from allm.detector import DetectionTask, Detector
from allm.errors import AudioError
from allm.results import Reading, Result, Span
from allm.utils.devices import resolve_device
from allm.utils.error_handling import wrap_model_read_errors
from allm.utils.formatting import format_truncated_list
from allm.utils.logging import logger
lazy from allm.baselines.enf.datasets import build_simulated_corpus, select_unedited_rows
lazy from allm.baselines.enf.explanation import explain_result
lazy from allm.baselines.enf.training import train_enf_detector
lazy from allm.data.options import DataOptions
lazy from allm.data.rows import Trial, iter_trials

TAMPERING = DetectionTask(
    name="edits",
    verdict_labels={"real": "no edit found", "fake": "edited"},
    requires_labels=False,
    subtype_key="tampering",
    subtypes=EDIT_TYPES,
)
# Raw scores grow logarithmically beyond this value, so that a few confident clips do not dominate the calibration.
SCORE_SOFT_LIMIT = 8
EDITS_ONLY_WARNING = "This result is about editing (cuts and splices). It does not say whether the voice is synthetic."
INTERMITTENT_HUM_FRACTION = 0.8
INTERMITTENT_HUM_WARNING = "The hum is missing or too weak in part of this recording, so an edit there may be missed."


@dataclass
class _PendingRecording:
    """An input that waits for its batch. If `nominal_hz` is None, it is not scored."""

    reading: Reading
    waveform: np.ndarray
    nominal_hz: int | None = None
    window_outputs: list[torch.Tensor] = field(default_factory=list)


class _Window(NamedTuple):
    recording: _PendingRecording
    waveform: np.ndarray


class EnfDetector(Detector):
    """A tampering detector: a `fake` verdict means that the recording was cut or spliced."""

    Options = EnfOptions
    task = TAMPERING
    training_defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 4e-3,
        "weight_decay": 0.05,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "num_train_epochs": 6,
        "per_device_train_batch_size": 128,
        "per_device_eval_batch_size": 256,
        "metric_for_best_model": "loss",
        "logging_steps": 200,
    }

    @classmethod
    def load_dataset(cls, options: DataOptions) -> DatasetDict:
        """Load the unedited recordings with hum from `options.data`, or simulate a corpus if it is empty."""
        if not options.data:
            logger.info("Using simulated hum and noise. Pass your own unedited recordings with --data.")
            return build_simulated_corpus()
        return select_unedited_rows(super().load_dataset(options))

    @classmethod
    def fit(cls, data: DatasetDict, options: EnfOptions, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Train a network on generated edits, and save its weights in `folder`."""
        return train_enf_detector(data, options, args, folder)

    def restore(self, device: str, dtype: str) -> None:
        """Load the network. It is small, so it runs in float32 whatever `dtype` is."""
        self.device = resolve_device(device)
        self.network = build_network(self.options)
        with wrap_model_read_errors(self.folder):
            self.network.load_state_dict(load_file(self.folder / WEIGHTS_FILE_NAME))
        self.network.to(self.device).eval()

    def iter_trials(self, rows: Dataset, seed: int) -> Iterator[Trial]:
        """Yield seeded 10 s clips of each edit type. A recording that cannot be edited is one unchanged trial."""
        for source in iter_trials(rows):
            try:
                waveform = read_waveform(source.audio)
            except AudioError:  # the error is reported when the unchanged trial is scored
                waveform = np.zeros(0)
            if source.label == "fake" or len(waveform) < MIN_SOURCE_SAMPLES:
                yield source._replace(category="none" if source.label == "real" else None)
                continue
            for index, clip in enumerate(iter_evaluation_clips(waveform, source.id, seed)):
                trial_id = f"{source.id}/{index // len(EDIT_TYPES)}-{clip.edit_type}"
                audio = Audio((clip.waveform, ENF_SAMPLING_RATE), trial_id)
                label = "real" if clip.edit_type == "none" else "fake"
                yield Trial(trial_id, audio, label, source.row, clip.edit_type)

    def read(self, audios: Iterable[Audio]) -> Iterator[Reading]:
        """Yield one reading per input, in order, with a single span that covers the recording."""
        recordings: list[_PendingRecording] = []
        for audio in audios:
            recordings.append(self._load_recording(audio))
            pending_samples = sum(max(CLIP_SAMPLES, len(recording.waveform)) for recording in recordings)
            if pending_samples >= FEATURE_BATCH_SIZE * CLIP_SAMPLES:
                yield from self._score_recordings(recordings)
                recordings = []
        yield from self._score_recordings(recordings)

    def build_result(self, audio: Audio, reading: Reading) -> Result:
        """Add `tampering`, `edits` and `mains_hz` to the calibrated result, and state what it is about."""
        result = super().build_result(audio, reading)
        details: dict[str, Any] = {"tampering": None, "edits": [], "mains_hz": reading.details.get("nominal_hz")}
        if result.verdict == "fake":
            details["tampering"] = reading.details["edit_type"]
            details["edits"] = [round(seconds, 2) for seconds in reading.details["splice_seconds"]]
        elif result.verdict == "real":
            details["tampering"] = "none"
        return replace(result, warnings=[*result.warnings, EDITS_ONLY_WARNING], details=details)

    def format_note(self, result: Result) -> str | None:
        """Describe the edit type and the times of the splice points."""
        if not result.edits:
            return "synthetic speech is not looked for"
        timestamps = []
        for edit_seconds in result.edits:
            minutes, seconds = divmod(round(edit_seconds, 1), 60)
            timestamps.append(f"{minutes:.0f}:{seconds:04.1f}")
        article = "an" if result.tampering == "insertion" else "a"
        return f"looks like {article} {result.tampering}, at {format_truncated_list(timestamps)}"

    def explain(self, audio: Audio, result: Result, plots: Path | None) -> dict[str, Any]:
        """Report the phase jump at each edit, and save a plot of the phase in the directory `plots` if it is given."""
        return explain_result(read_waveform(audio), result, plots)

    def _load_recording(self, audio: Audio) -> _PendingRecording:
        try:
            waveform = read_waveform(audio)
        except AudioError as error:
            return _PendingRecording(Reading(error=str(error)), np.zeros(0))
        if len(waveform) < MIN_DURATION_SECONDS * ENF_SAMPLING_RATE:
            return _PendingRecording(Reading(reason=TOO_SHORT_REASON), waveform)
        presence = detect_hum(waveform)
        if self.options.hum_test and not presence.has_hum:
            return _PendingRecording(Reading(reason=NO_HUM_REASON), waveform)
        warnings = [INTERMITTENT_HUM_WARNING] if presence.hum_fraction < INTERMITTENT_HUM_FRACTION else []
        return _PendingRecording(Reading(warnings=warnings), waveform, presence.nominal_hz)

    @torch.inference_mode()
    def _score_recordings(self, recordings: list[_PendingRecording]) -> list[Reading]:
        """Complete the reading of each recording. Consecutive windows of equal length share batches across files."""
        scorable_recordings = [recording for recording in recordings if recording.nominal_hz is not None]
        for _, windows in groupby(_iter_windows(scorable_recordings), key=lambda window: len(window.waveform)):
            for batch in batched(windows, FEATURE_BATCH_SIZE, strict=False):
                self._score_window_batch(batch)

        for recording in scorable_recordings:
            sample_count = len(recording.waveform)
            prediction = self.network.predict_recording(torch.stack(recording.window_outputs), sample_count)
            unedited_llr = compute_unedited_llr(prediction.logits)
            score = SCORE_SOFT_LIMIT * float(torch.asinh(unedited_llr / SCORE_SOFT_LIMIT))
            recording.reading.spans.append(Span(0.0, sample_count / ENF_SAMPLING_RATE, score))
            recording.reading.details = {
                "edit_type": predict_edit_type(prediction.logits),
                "splice_seconds": prediction.splice_seconds,
                "nominal_hz": recording.nominal_hz,
            }
        return [recording.reading for recording in recordings]

    def _score_window_batch(self, windows: tuple[_Window, ...]) -> None:
        """Append each window's network output to `window_outputs` of its recording."""
        waveforms = np.stack([window.waveform for window in windows])
        nominal_hz = np.array([window.recording.nominal_hz for window in windows])
        features = torch.from_numpy(self.network.extract_features(waveforms, nominal_hz))
        outputs = self.network.compute_window_outputs(features.to(self.device)).cpu()
        for window, output in zip(windows, outputs, strict=True):
            window.recording.window_outputs.append(output)


def _iter_windows(recordings: list[_PendingRecording]) -> Iterator[_Window]:
    for recording in recordings:
        for start in compute_window_starts(len(recording.waveform)):
            yield _Window(recording, recording.waveform[start : start + CLIP_SAMPLES])
