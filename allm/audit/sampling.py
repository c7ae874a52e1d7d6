"""The shortcut audit of an evaluation, which runs on a fixed-size sample of the dataset."""

from typing import Any

import numpy as np
from datasets import Dataset

from allm.audit.features import ClipFeatures, extract_dataset_features
from allm.audit.shortcuts import MIN_CLIPS_PER_CLASS, build_shortcut_warnings, find_shortcuts
from allm.data.rows import get_column, select_rows

MAX_CLIPS_PER_CLASS = 100


class AuditSample:
    """A stratified random sample of `rows`. It is empty if a class has fewer than `MIN_CLIPS_PER_CLASS` clips.

    Attributes:
        features_by_id: The features of each sampled clip, or None until they are extracted. `predict_trials` fills
            in the clips that the detector decodes completely.
    """

    def __init__(self, rows: Dataset, seed: int) -> None:
        is_real = np.array(get_column(rows, "label")) == "real"
        rng = np.random.default_rng(seed)
        real_indices = rng.permutation(np.flatnonzero(is_real))[:MAX_CLIPS_PER_CLASS]
        fake_indices = rng.permutation(np.flatnonzero(~is_real))[:MAX_CLIPS_PER_CLASS]
        indices = np.sort(np.concatenate([real_indices, fake_indices]))
        if min(len(real_indices), len(fake_indices)) < MIN_CLIPS_PER_CLASS:
            indices = indices[:0]
        self._rows = select_rows(rows, indices)
        self._is_real = is_real[indices]
        self._seed = seed
        self.features_by_id: dict[str, ClipFeatures | None] = dict.fromkeys(get_column(self._rows, "id"))

    def is_pending(self, clip_id: str) -> bool:
        """Return whether `clip_id` is in the sample and has no features yet."""
        return clip_id in self.features_by_id and self.features_by_id[clip_id] is None

    def run_audit(self) -> dict[str, Any]:
        """Extract the pending features, and return the `find_shortcuts` report with its `warnings`."""
        pending_indices = np.flatnonzero([features is None for features in self.features_by_id.values()])
        pending_rows = select_rows(self._rows, pending_indices)
        new_features = iter(extract_dataset_features(pending_rows, "Testing for shortcuts"))
        clips = [features or next(new_features) for features in self.features_by_id.values()]
        report = find_shortcuts(clips, self._is_real, self._seed)
        return report | {"warnings": build_shortcut_warnings({"sample": report})}
