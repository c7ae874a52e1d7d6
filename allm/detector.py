"""The base classes of all detectors. A detector is trained on a dataset and saved as one model directory."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, ClassVar, overload

import numpy as np
lazy from datasets import Dataset, DatasetDict
lazy from transformers import TrainingArguments

from allm.audio.source import Audio, AudioLike, is_samples_and_rate
from allm.audio.speech import NO_SPEECH_REASON, iter_speech_windows
from allm.audio.vad import SILENCE_REASON, get_skip_reason
from allm.audio.waveform import estimate_bandwidth_hz
from allm.audio.windowing import Window, Windowing, truncate_audio
from allm.errors import AudioError
from allm.options import DEFAULT_WINDOW_SECONDS
from allm.results import Reading, Result, Span, find_decisive_index
from allm.scoring.calibration import Calibration, is_better_than_chance
from allm.scoring.postprocessing import DEMO_WARNING, build_result, format_top_fake_segment
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.storage.staging import copy_model_directory
from allm.utils.error_handling import wrap_errors
from allm.utils.formatting import format_percent
from allm.utils.logging import track_progress
lazy from allm.data.loading import load_dataset
lazy from allm.data.options import DataOptions
lazy from allm.data.rows import Trial, iter_trials
lazy from allm.metrics.detection import compute_cllr, compute_eer

# The minimum probability of the verdict for each description of the evidence.
EVIDENCE_STRENGTHS = ((0.99, "very strong"), (0.95, "strong"), (0.8, "moderate"), (0.0, "weak"))
PROGRESS_BAR_MIN_WINDOWS = 32  # a recording with more windows gets its own progress bar


@dataclass(frozen=True)
class DetectionTask:
    """What a detector's verdicts mean, and what data it needs.

    Attributes:
        name: The manipulation that a `fake` verdict reports.
        verdict_labels: The display text of the verdicts `real` and `fake`.
        requires_labels: If false, the data is unlabeled real recordings, and `Detector.iter_trials` generates fakes.
        subtype_key: The key of `Result.details` that holds a finer class than the verdict, if there is one.
        subtypes: The values of that key, which are also the values of `Trial.category`.
    """

    name: str
    verdict_labels: dict[str, str] = field(default_factory=lambda: {"real": "real", "fake": "fake"}, hash=False)
    requires_labels: bool = True
    subtype_key: str | None = None
    subtypes: tuple[str, ...] = ()


SYNTHESIS = DetectionTask("synthesis")


class Detector(ABC):
    """The base class of all detectors. A subclass defines `Options`, `fit`, `restore` and `read`.

    An instance is always loaded from a model directory, even at the end of training, so the calibration is fitted to
    the saved weights.

    Attributes:
        Options: A dataclass whose fields become training flags and YAML keys.
        training_defaults: This detector's defaults for `TrainingArguments`.
        task: What the verdicts mean.
        folder: The model directory.
        config: The contents of `detector.json`.
        options: The `Options` that the model was trained with.
    """

    Options: ClassVar[type]
    training_defaults: ClassVar[dict[str, Any]] = {}
    task: DetectionTask = SYNTHESIS

    def __init__(self, folder: Path, config: DetectorConfig, device: str = "auto", dtype: str = "auto") -> None:
        self.folder = folder
        self.config = config
        message = f"Cannot use the options in {folder / DETECTOR_CONFIG_NAME}"
        hint = "If a newer allm wrote it, upgrade; otherwise copy the model again."
        with wrap_errors(message, hint, TypeError, ValueError, AttributeError):
            self.options: Any = self.Options(**config.options)
        self.restore(device, dtype)

    @classmethod
    def get_default_config(cls, use_cpu: bool) -> tuple[str, str] | None:
        """Return the name of the training config to use without `--config`, and the reason for choosing it."""
        return None

    @classmethod
    def get_inherited_options(cls, model: str) -> dict[str, Any]:
        """Return the options that a run takes from `model`, for a detector that has the option `init_from`."""
        return {}

    @classmethod
    def load_dataset(cls, options: DataOptions) -> DatasetDict:
        """Load the training or evaluation data that `options` names."""
        return load_dataset(options, cls.task.requires_labels)

    @classmethod
    def is_demo(cls, options: DataOptions) -> bool:
        """Return whether `load_dataset(options)` loads the bundled demo dataset."""
        return cls.task.requires_labels and options.is_demo

    @classmethod
    @abstractmethod
    def fit(cls, data: DatasetDict, options: Any, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Train the detector and save what `restore` needs.

        Args:
            data: The `train` and `validation` splits.
            options: An instance of `cls.Options`.
            args: The general training arguments, such as the seed and the device.
            folder: The existing directory to write to.

        Returns:
            JSON-serializable training statistics, which are saved in `training.json`.
        """

    @abstractmethod
    def restore(self, device: str, dtype: str) -> None:
        """Load the files that `fit` saved from `self.folder`. `device` and `dtype` are as in `allm.load`."""

    @abstractmethod
    def read(self, audios: Iterable[Audio]) -> Iterator[Reading]:
        """Yield the raw scores of each input, in order. Report an `AudioError` in that input's `Reading.error`."""

    @property
    def max_seconds(self) -> float | None:
        """The duration of each clip that training and `allm eval` use, or None for all of it. `detect` ignores it."""
        return getattr(self.options, "max_seconds", None)

    def iter_trials(self, rows: Dataset, seed: int) -> Iterable[Trial]:
        """Yield the labeled inputs for evaluation and calibration. By default, each row is one trial."""
        return iter_trials(rows)

    def build_result(self, audio: Audio, reading: Reading) -> Result:
        """Calibrate and aggregate `reading`. Override this to add values to `Result.details`."""
        warnings = [DEMO_WARNING, *reading.warnings] if self.config.demo else reading.warnings
        unique_warnings = list(dict.fromkeys(warnings))
        return build_result(reading, self.config.calibration, audio.name, unique_warnings)

    def format_confidence(self, result: Result) -> str:
        """Describe the probability of a scored result's verdict, followed by `format_note`.

        The output of an uncalibrated model is not a probability, so only its score is shown.
        """
        if self.config.calibration.fitted:
            text = self._format_probability(result)
        else:
            text = f"uncalibrated score {result.score:+.2f}, of unknown reliability"
        note = self.format_note(result)
        return f"{text}; {note}" if note else text

    def _format_probability(self, result: Result) -> str:
        p_fake = result.p_fake or 0.0
        verdict = result.verdict or ""
        probability = p_fake if verdict == "fake" else 1 - p_fake
        text = f"{format_percent(probability)} likely"
        if self.task.verdict_labels[verdict] == verdict:
            text += f" {verdict}"
        if probability < 0.5:
            return f"only {text}, but past the model's threshold"
        strength = next(label for min_probability, label in EVIDENCE_STRENGTHS if probability >= min_probability)
        return f"{text}: {strength} evidence"

    def format_note(self, result: Result) -> str | None:
        """Return a short note to display after the verdict and its probability."""
        return format_top_fake_segment(result, include_probability=self.config.calibration.fitted)

    def explain(self, audio: Audio, result: Result, plots: Path | None) -> dict[str, Any]:
        """Explain a scored result.

        Args:
            audio: The input that was scored.
            result: Its result, whose `score` is not None.
            plots: The directory in which to save plots, if the detector draws any.

        Returns:
            The keys `rationale`, `rationale_source` and `evidence`, for `Result.details`.
        """
        fake_count = sum(segment.p_fake > 0.5 for segment in result.segments)
        text = (
            "This detector cites no measurements; "
            f"{fake_count} of the {len(result.segments)} scored segments are more likely fake than real"
        )
        if note := self.format_note(result):
            text += f"; {note}"
        return build_template_explanation(text, result)

    @overload
    def detect(
        self, audio: AudioLike, explain: bool = False, plots: Path | None = None, per_channel: bool = False
    ) -> Result: ...
    @overload
    def detect(
        self, audio: list[Any], explain: bool = False, plots: Path | None = None, per_channel: bool = False
    ) -> list[Result]: ...
    def detect(
        self, audio: Any, explain: bool = False, plots: Path | None = None, per_channel: bool = False
    ) -> Result | list[Result]:
        """Classify one recording or a list of recordings.

        Each audio track is scored separately, and so is each channel of a track whose channels carry different voices.
        The result is that of the stream with the lowest score, which its `track` and `channel` identify.

        Args:
            audio: A path, the bytes of a file, or an `(array, sampling_rate)` pair. A list of these is scored in
                shared batches, which is faster than a loop.
            explain: Whether to add `rationale`, `rationale_source` and `evidence` to each result.
            plots: The directory in which to save the plots of explanations, if the detector draws any.
            per_channel: Whether to score every channel separately, and to list all their results in `channels`.

        Returns:
            One result, or a list of results in input order. An unreadable input has `Result.error` set.
        """
        if isinstance(audio, list | tuple | Iterator) and not is_samples_and_rate(audio):
            return list(self.iter_results(audio, explain, plots, per_channel))
        return self.detect([audio], explain, plots, per_channel)[0]

    def iter_results(
        self, inputs: Iterable[AudioLike], explain: bool = False, plots: Path | None = None, per_channel: bool = False
    ) -> Iterator[Result]:
        """Yield the result of each input as soon as it is available. `detect` documents the parameters."""
        split_audio = Audio.split_channels if per_channel else Audio.split_streams
        groups_to_score, stream_groups = tee(split_audio(Audio.of(item)) for item in inputs)
        readings = iter(self.read(chain.from_iterable(groups_to_score)))
        for streams in stream_groups:
            results = []
            for stream, reading in zip(streams, islice(readings, len(streams)), strict=True):
                result = self.build_result(stream, reading)
                results.append(result.add_stream(stream) if per_channel or len(streams) > 1 else result)
            decisive_index = find_decisive_index(results)
            if explain:
                for index in range(len(streams)) if per_channel else [decisive_index]:
                    results[index] = self._add_explanation(streams[index], results[index], plots)
            yield Result.from_channels(results) if per_channel else Result.from_streams(results)

    def _add_explanation(self, audio: Audio, result: Result, plots: Path | None) -> Result:
        if result.score is None:
            return result.add_details(rationale=None, rationale_source=None, evidence=[])
        return result.add_details(**self.explain(audio, result, plots))

    def calibrate(self, rows: Dataset, seed: int = 0) -> dict[str, float]:
        """Fit the calibration to labeled rows. Call `save` to persist it.

        Args:
            rows: The rows to pass to `iter_trials`.
            seed: The seed of generated trials and augmentations.

        Returns:
            `eer` and `cllr` on the scored trials, their count `scored`, and the count of all trials `clips`. The dict
            is empty if either class has no scored trial.
        """
        trials_to_score, trials = tee(self.iter_trials(rows, seed))
        audios = (truncate_audio(trial.audio, self.max_seconds) for trial in trials_to_score)
        readings, is_real = [], []
        for reading, trial in zip(self.read(audios), trials, strict=True):
            readings.append(reading)
            is_real.append(trial.label == "real")
        calibration = Calibration.fit(self.augment_calibration_readings(readings, rows, seed), is_real)
        self.config = replace(self.config, calibration=calibration)

        scores = np.array([build_result(reading, calibration).score for reading in readings], float)
        scored_mask = ~np.isnan(scores)
        real_mask = np.array(is_real, bool)
        real_scores = scores[scored_mask & real_mask]
        fake_scores = scores[scored_mask & ~real_mask]
        if not len(real_scores) or not len(fake_scores):
            return {}
        if not is_better_than_chance(real_scores, fake_scores):  # augmented views may have passed the test in `fit`
            self.config = replace(self.config, calibration=replace(calibration, fitted=False))
        return {
            "eer": compute_eer(real_scores, fake_scores),
            "cllr": compute_cllr(real_scores, fake_scores),
            "scored": len(real_scores) + len(fake_scores),
            "clips": len(scores),
        }

    def augment_calibration_readings(self, readings: Sequence[Reading], rows: Dataset, seed: int) -> Sequence[Reading]:
        """Return the readings that `calibrate` fits. Override this to add the spans of augmented views of `rows`."""
        return readings

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Copy this model, with its current calibration, to the directory `folder`.

        Raises:
            AllmError: If `folder` already holds a model, or cannot be written.
        """
        copy_model_directory(self.folder, Path(folder), self.config)


def build_template_explanation(text: str, result: Result, evidence: Iterable[dict[str, Any]] = ()) -> dict[str, Any]:
    """Build the return value of `Detector.explain` from a rationale `text` that no LLM generated."""
    rationale = f"{text}. <answer>{result.verdict}</answer>"
    return {"rationale": rationale, "rationale_source": "template", "evidence": list(evidence)}


class WindowDetector(Detector):
    """A detector that scores short windows. A subclass defines `score_windows` in place of `read`.

    Windows without speech are not scored. Windows of different inputs share batches, and memory use does not grow with
    the length of a recording.

    Attributes:
        windowing: How recordings are split into windows. `read` ignores its `max_seconds`.
        batch_size: The maximum number of windows in one call of `score_windows`.
    """

    windowing: Windowing = Windowing(DEFAULT_WINDOW_SECONDS)
    batch_size: int = 16

    @abstractmethod
    def score_windows(self, waveforms: list[np.ndarray]) -> list[float]:
        """Return one raw score for each mono float32 waveform at 16 kHz. A higher score means real."""

    def read(
        self, audios: Iterable[Audio], transform: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Iterator[Reading]:
        """Yield the raw scores of each input, in order. `transform` is applied to each window before scoring."""
        decoded_readings: deque[Reading] = deque()  # fully decoded, but they may still have windows in `batch`
        batch: list[tuple[Reading, Window]] = []
        for audio in audios:
            reading = Reading()
            for window in self._iter_scorable_windows(audio, reading):
                if transform:
                    window = window._replace(waveform=transform(window.waveform))
                batch.append((reading, window))
                if len(batch) == self.batch_size:
                    self._flush_batch(batch)
                    while decoded_readings:
                        yield decoded_readings.popleft()
            decoded_readings.append(reading)
            while decoded_readings and not batch:
                yield decoded_readings.popleft()
        self._flush_batch(batch)
        yield from decoded_readings

    def _iter_scorable_windows(self, audio: Audio, reading: Reading) -> Iterator[Window]:
        """Yield the windows that can be scored, and set `bandwidth_hz`, `error` and `reason` in `reading`."""
        try:
            for window in iter_speech_windows(self._iter_active_windows(audio, reading)):
                reading.bandwidth_hz = max(reading.bandwidth_hz or 0.0, estimate_bandwidth_hz(window.waveform))
                yield window
        except AudioError as error:
            reading.error = str(error)
        if reading.bandwidth_hz is not None:
            reading.reason = None

    def _iter_active_windows(self, audio: Audio, reading: Reading) -> Iterator[Window]:
        """Yield the windows that are neither silent nor too short, and set the `reason` to report if none is scored."""
        has_active_window = False
        longest_skipped = (0.0, SILENCE_REASON)  # duration in seconds and skip reason
        windowing = replace(self.windowing, max_seconds=None)
        for window in _track_window_progress(windowing(audio)):
            if skip_reason := get_skip_reason(window.waveform):
                longest_skipped = max(longest_skipped, (window.end - window.start, skip_reason))
                continue
            has_active_window = True
            yield window
        reading.reason = NO_SPEECH_REASON if has_active_window else longest_skipped[1]

    def _flush_batch(self, batch: list[tuple[Reading, Window]]) -> None:
        """Score the windows in `batch`, append the spans to their readings, and empty `batch`."""
        if not batch:
            return
        scores = self.score_windows([window.waveform for _, window in batch])
        for (reading, window), score in zip(batch, scores, strict=True):
            reading.spans.append(Span(window.start, window.end, score))
        batch.clear()


def _track_window_progress(windows: Iterator[Window]) -> Iterator[Window]:
    """Show a progress bar for a long recording, during which the per-file progress bar does not advance."""
    yield from islice(windows, PROGRESS_BAR_MIN_WINDOWS)
    next_window = next(windows, None)
    if next_window is not None:
        yield from track_progress(chain([next_window], windows), "Further windows of this recording")
