"""The unit of work of an evaluation: one model on one dataset under one condition."""

import sys
from dataclasses import dataclass, field, replace

import numpy as np
from datasets import Dataset

from allm.audit.sampling import AuditSample
from allm.data.parsing import find_columns
from allm.data.rows import Trial
from allm.detector import DetectionTask
from allm.eval.prediction_cache import PredictionCache, compute_trial_key

BREAKDOWN_COLUMNS = ("generator", "vocoder", "codec", "source", "language")
METADATA_COLUMNS = (*BREAKDOWN_COLUMNS, "speaker", "recording", "utterance", "challenge", "phase")


@dataclass(frozen=True)
class EvaluationDataset:
    """One split of one dataset.

    Attributes:
        source: The `--data` value, or a description of the default data.
        name: A short, unique display name.
        split: The name of the split.
        rows: The rows of the split. With `--explain`, they include conversations without a label.
        audit_sample: The rows to audit for shortcuts. None if the detector generates its own trials.
    """

    source: str
    name: str
    split: str
    rows: Dataset
    audit_sample: AuditSample | None


@dataclass
class TrialTable:
    """Columnar metadata of trials. Strings are interned, because a dataset can have hundreds of thousands of rows.

    Attributes:
        source_columns: The dataset's name for each column of `METADATA_COLUMNS` that it has.
        columns: The values of those columns, with an empty string for a missing value.
        cache_keys: The prediction cache key of each trial.
        ids: The id of each trial.
        labels: The label of each trial, or None if it has only a conversation.
        subtypes: The true subtype of each trial, if the detection task has subtypes.
    """

    source_columns: dict[str, str]
    columns: dict[str, list[str]]
    cache_keys: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    subtypes: list[str | None] = field(default_factory=list)

    @classmethod
    def from_column_names(cls, column_names: list[str]) -> TrialTable:
        """Create an empty table for a dataset that has the columns `column_names`."""
        aliases = find_columns(column_names)
        source_columns = {
            name: aliases.get(name, name) for name in METADATA_COLUMNS if name in aliases or name in column_names
        }
        return cls(source_columns, {name: [] for name in source_columns})

    @property
    def is_real(self) -> list[bool]:
        """Whether each trial's label is real."""
        return [label == "real" for label in self.labels]

    def append_trial(self, trial: Trial) -> str:
        """Append `trial`, and return its cache key."""
        cache_key = compute_trial_key(trial)
        self.cache_keys.append(cache_key)
        self.ids.append(sys.intern(trial.id))
        self.labels.append(trial.label and sys.intern(trial.label))
        self.subtypes.append(trial.category)
        for name, source_name in self.source_columns.items():
            self.columns[name].append(sys.intern(str(trial.row.get(source_name) or "")))
        return cache_key

    def select_trials(self, indices: list[int]) -> TrialTable:
        """Return a table of the trials at `indices`."""

        def select_values[Value](values: list[Value]) -> list[Value]:
            return [values[index] for index in indices]

        return replace(
            self,
            columns={name: select_values(values) for name, values in self.columns.items()},
            cache_keys=select_values(self.cache_keys),
            ids=select_values(self.ids),
            labels=select_values(self.labels),
            subtypes=select_values(self.subtypes),
        )


@dataclass
class EvaluationTask:
    """One model on one dataset under one condition. It has no reference to the detector, which can thus be freed.

    Attributes:
        model: The model directory or Hub id.
        model_name: A short, unique display name of the model.
        dataset: The evaluated split.
        condition: The robustness condition.
        max_seconds: The duration to which each clip is truncated, or None for no limit.
        file_stem: The prefix of this task's output file names.
        detection_task: What the detector detects.
        warnings: Warnings that apply to every trial.
        training_fingerprints: The model's stored fingerprints by split. Empty if overlap is not checked.
        cache: The predictions of this task.
        explain: Whether rationales and replies are generated and checked.
        has_detector: False for an audio LLM that was trained without labels, and so has only replies.
        trials: The metadata of every trial, which is appended during inference.
        num_new_predictions: Number of predictions that this process has computed.
    """

    model: str
    model_name: str
    dataset: EvaluationDataset
    condition: str
    max_seconds: float | None
    file_stem: str
    detection_task: DetectionTask
    warnings: list[str]
    training_fingerprints: dict[str, np.ndarray]
    cache: PredictionCache
    explain: bool
    has_detector: bool
    trials: TrialTable
    num_new_predictions: int = 0

    @property
    def score_file_name(self) -> str:
        """The name of this task's score file."""
        return f"{self.file_stem}.scores.tsv"

    @property
    def rationale_file_name(self) -> str:
        """The name of this task's rationales file."""
        return f"{self.file_stem}.rationales.jsonl"

    @property
    def reply_file_name(self) -> str:
        """The name of this task's replies file."""
        return f"{self.file_stem}.replies.jsonl"
