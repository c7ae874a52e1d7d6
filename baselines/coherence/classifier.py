"""The saved decision rule, which maps a segment's statistics to a raw score.

`rule.json` has `stretch_windows`, the minimum number of windows per segment. For the trees it also has `selected`, the
names of their input statistics, and `medians`, which replace NaN. For a percentile rule it has `threshold`.
"""

import json
from pathlib import Path

import numpy as np
lazy from xgboost import Booster, DMatrix

from allm.baselines.coherence.adaptation import AffineTransform
from allm.baselines.coherence.features import SegmentFeatures
from allm.baselines.coherence.statistics import MEAN_INDEX, STATISTIC_NAMES

RULE_FILE_NAME = "rule.json"
TREES_FILE_NAME = "trees.json"
SOURCE_TRANSFORM_FILE_NAME = "source_map.npy"  # exists only from training until the first calibration


class ThresholdClassifier:
    """Scores a segment by how far its mean similarity exceeds `threshold`."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def score_segments(self, segments: list[SegmentFeatures]) -> np.ndarray:
        """Return one score per segment; higher means real."""
        return np.array([segment.statistics[MEAN_INDEX] for segment in segments]) - self.threshold


class TreeClassifier:
    """Scores a segment with gradient-boosted trees.

    Args:
        trees_path: The saved XGBoost model.
        statistic_names: The model's inputs, in order.
        medians: The value that replaces NaN in each input.
    """

    def __init__(self, trees_path: Path, statistic_names: list[str], medians: list[float]) -> None:
        self.booster = Booster({"nthread": 1})
        self.booster.load_model(trees_path)  # the constructor would load it on all threads
        self.statistic_indices = [STATISTIC_NAMES.index(name) for name in statistic_names]
        self.medians = np.array(medians)
        self.input_transform: AffineTransform | None = None

    def score_segments(self, segments: list[SegmentFeatures]) -> np.ndarray:
        """Return the log odds of real for each segment."""
        return self.booster.inplace_predict(self._build_inputs(segments), predict_type="margin")

    def compute_contributions(self, segment: SegmentFeatures) -> dict[int, float]:
        """Compute the TreeSHAP value of each input, keyed by its index in `STATISTIC_NAMES`."""
        shap_values = self.booster.predict(DMatrix(self._build_inputs([segment]), nthread=1), pred_contribs=True)
        contributions = shap_values[0, :-1].tolist()  # the last column is the bias
        return dict(zip(self.statistic_indices, contributions, strict=True))

    def _build_inputs(self, segments: list[SegmentFeatures]) -> np.ndarray:
        features = np.array([segment.statistics[self.statistic_indices] for segment in segments])
        features = impute_missing_values(features, self.medians)
        return self.input_transform(features) if self.input_transform else features


def impute_missing_values(features: np.ndarray, medians: np.ndarray) -> np.ndarray:
    """Replace each NaN in `features` with the median of its column."""
    return np.where(np.isnan(features), medians, features)


def load_classifier(model_directory: Path, rule_name: str) -> tuple[TreeClassifier | ThresholdClassifier, int]:
    """Load the classifier for the `--rule` value `rule_name`, and the minimum number of windows per segment."""
    rule = json.loads((model_directory / RULE_FILE_NAME).read_text(encoding="utf-8"))
    min_segment_windows = rule["stretch_windows"]
    if rule_name == "trees":
        return TreeClassifier(model_directory / TREES_FILE_NAME, rule["selected"], rule["medians"]), min_segment_windows
    return ThresholdClassifier(rule["threshold"]), min_segment_windows


def save_source_transform(model_directory: Path, transform: AffineTransform) -> None:
    """Save the domain adaptation transform for the calibration that follows training."""
    np.save(model_directory / SOURCE_TRANSFORM_FILE_NAME, np.vstack([transform.matrix, transform.shift]))


def pop_source_transform(model_directory: Path) -> AffineTransform | None:
    """Load the saved domain adaptation transform and delete its file. Return None if there is none."""
    path = model_directory / SOURCE_TRANSFORM_FILE_NAME
    if not path.exists():
        return None
    parameters = np.load(path)
    path.unlink()
    return AffineTransform(parameters[:-1], parameters[-1])
