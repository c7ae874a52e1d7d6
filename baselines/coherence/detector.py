"""The temporal-coherence detector of Norman and Barrington (2026)."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy from datasets import Dataset, DatasetDict
lazy from transformers import TrainingArguments

from allm.audio import Audio
from allm.audio.speech import NO_SPEECH_REASON, contains_speech
from allm.baselines.coherence.classifier import TreeClassifier, load_classifier, pop_source_transform
from allm.baselines.coherence.embedders import build_embedder
from allm.baselines.coherence.features import CoherenceFeatureExtractor, SegmentFeatures
from allm.baselines.coherence.options import CoherenceOptions
from allm.baselines.coherence.statistics import MEAN_INDEX, STATISTIC_NAMES
from allm.baselines.frozen_encoder import load_frozen_encoder
from allm.detector import Detector, build_template_explanation
from allm.results import Reading, Result, Span
from allm.scoring.aggregation import compute_time_weighted_mean
from allm.storage.config import DETECTOR_CONFIG_NAME
from allm.utils.devices import resolve_device, resolve_inference_dtype
from allm.utils.error_handling import wrap_model_read_errors
from allm.utils.formatting import format_timestamp
lazy from allm.baselines.coherence.training import train_coherence_detector

MAX_CITED_STATISTICS = 3
BATCH_DEPENDENCE_WARNING = "This model ranks the files of a batch, so each verdict depends on the other files."
SINGLE_FILE_REASON = "alone: this model ranks files against each other, and needs at least two"


class CoherenceDetector(Detector):
    """Classifies a recording by the statistics of the cosine similarities between its window embeddings."""

    Options = CoherenceOptions

    @classmethod
    def fit(cls, data: DatasetDict, options: CoherenceOptions, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Fit the decision rule on the main process, and save it with the embedder to `folder`."""
        return train_coherence_detector(data, options, args, folder) if args.should_save else {}

    def restore(self, device: str, dtype: str) -> None:
        """Load the embedder and the decision rule."""
        torch_device = resolve_device(device)
        torch_dtype = resolve_inference_dtype(dtype, self.options.dtype, torch_device)
        embedder = load_frozen_encoder(self.folder, build_embedder)
        self.feature_extractor = CoherenceFeatureExtractor(embedder, self.options, torch_device, torch_dtype)
        with wrap_model_read_errors(self.folder):
            self.classifier, self.min_segment_windows = load_classifier(self.folder, self.options.rule)

    def read(self, audios: Iterable[Audio]) -> Iterator[Reading]:
        """Score each segment of each input. The `batch_percentile` rule scores all inputs before it yields any."""
        readings = map(self._score_recording, audios)
        if self.options.rule == "batch_percentile":
            return self._apply_batch_threshold(list(readings))
        return readings

    def _score_recording(self, audio: Audio) -> Reading:
        reading, segments = self.feature_extractor(audio, self.min_segment_windows)
        is_speech_detector = self.options.rule == "trees"  # the percentile rules are for music
        if segments and is_speech_detector and not contains_speech(audio):
            return Reading(reason=NO_SPEECH_REASON)
        if segments:
            scores = self.classifier.score_segments(segments).tolist()
            reading.spans = [
                Span(segment.start, segment.end, score) for segment, score in zip(segments, scores, strict=True)
            ]
        return reading

    def _apply_batch_threshold(self, readings: list[Reading]) -> Iterator[Reading]:
        """Apply the paper's rule for music, whose decision threshold is a percentile of the batch's own scores."""
        file_scores = [compute_time_weighted_mean(reading.spans) for reading in readings if reading.spans]
        threshold = float(np.percentile(file_scores, self.options.percentile)) if file_scores else 0.0
        for reading in readings:
            if reading.spans and len(file_scores) == 1:
                reading = Reading(reason=SINGLE_FILE_REASON)
            spans = [span._replace(score=span.score - threshold) for span in reading.spans]
            yield replace(reading, spans=spans, warnings=[BATCH_DEPENDENCE_WARNING])

    def calibrate(self, rows: Dataset, seed: int = 0) -> dict[str, float]:
        """Fit the calibration to labelled `rows`, and return its metrics.

        The calibration that ends training is a special case: `rows` get the same domain adaptation as the training
        rows, and a percentile rule retains its own decision threshold. Later calibrations do neither.
        """
        if isinstance(self.classifier, TreeClassifier):
            self.classifier.input_transform = pop_source_transform(self.folder)
            metrics = super().calibrate(rows, seed)
            self.classifier.input_transform = None
            return metrics
        metrics = super().calibrate(rows, seed)
        is_training = not (self.folder / DETECTOR_CONFIG_NAME).exists()
        if is_training:
            # The rule's threshold is a raw score of 0, which calibration maps to `offset`.
            calibration = self.config.calibration
            self.config = replace(self.config, calibration=replace(calibration, threshold=calibration.offset))
        return metrics

    def explain(self, audio: Audio, result: Result, plots: Path | None) -> dict[str, Any]:
        """Explain the segment that most supports the verdict.

        For the trees, each evidence entry has a `contribution`: its TreeSHAP value, in units of `score`.
        """
        _, segments = self.feature_extractor(audio, self.min_segment_windows)
        scores = self.classifier.score_segments(segments)
        segment = segments[scores.argmin() if result.verdict == "fake" else scores.argmax()]
        if isinstance(self.classifier, TreeClassifier):
            evidence = _build_tree_evidence(self.classifier, segment, self.config.calibration.scale)
            finding = _format_contributions(evidence)
        else:
            evidence = [_build_evidence_entry(segment, MEAN_INDEX)]
            is_fixed = self.options.rule == "percentile"
            threshold_text = f"{self.classifier.threshold:.4g}" if is_fixed else "a percentile of the batch"
            finding = f"the mean is {segment.statistics[MEAN_INDEX]:.4g}; a mean below {threshold_text} indicates fake"
        time_range = f"{format_timestamp(segment.start)}-{format_timestamp(segment.end)}"
        text = f"Of the similarities between its {segment.window_count} windows at {time_range}, {finding}"
        return build_template_explanation(text, result, evidence)


def _build_evidence_entry(segment: SegmentFeatures, statistic_index: int) -> dict[str, Any]:
    return {
        "feature": STATISTIC_NAMES[statistic_index],
        "value": float(segment.statistics[statistic_index]),
        "start": round(segment.start, 3),
        "end": round(segment.end, 3),
    }


def _build_tree_evidence(
    classifier: TreeClassifier, segment: SegmentFeatures, calibration_scale: float
) -> list[dict[str, Any]]:
    """Build an entry for each input statistic that is defined, in descending order of absolute contribution."""
    contributions = classifier.compute_contributions(segment)
    ranked_indices = sorted(contributions, key=lambda index: abs(contributions[index]), reverse=True)
    return [
        {**_build_evidence_entry(segment, index), "contribution": calibration_scale * contributions[index]}
        for index in ranked_indices
        if not np.isnan(segment.statistics[index])
    ]


def _format_contributions(evidence: list[dict[str, Any]]) -> str:
    nonzero_entries = [entry for entry in evidence if entry["contribution"]]
    if not nonzero_entries:
        return "no statistic affects the score"
    clauses = []
    for entry in nonzero_entries[:MAX_CITED_STATISTICS]:
        label = "real" if entry["contribution"] > 0 else "fake"
        clauses.append(f"{entry['feature']} = {entry['value']:.4g} points to {label} ({entry['contribution']:+.2f})")
    return f"these statistics contribute most: {'; '.join(clauses)}"
