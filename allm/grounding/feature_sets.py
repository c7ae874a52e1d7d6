"""The sets of acoustic features, and their reference percentiles on real speech."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from allm.grounding import artefacts, egemaps

# With wider percentiles, a few mislabeled clips would extend the reference range over the fake clips.
REFERENCE_PERCENTILES = (5, 50, 95)

FeatureValues = dict[str, np.ndarray]  # the features of one window, by feature set name
ReferencePercentiles = dict[str, list[list[float]]]  # (3, num_features) on real training speech, by feature set name


class FeatureSet(NamedTuple):
    """A feature extractor and its dependencies.

    Attributes:
        extract_features: Maps one waveform to a feature vector.
        library: The distribution whose version is part of the cache key.
        code_dependencies: Functions and classes of other modules whose source is part of the cache key.
    """

    extract_features: Callable[[np.ndarray], np.ndarray]
    library: str
    code_dependencies: tuple[object, ...] = ()

    @property
    def cache_key_parts(self) -> tuple[object, ...]:
        """The `key_parts` of this set's `FeatureCache`."""
        return self.extract_features, *self.code_dependencies, version(self.library)


FEATURE_SETS = {
    "egemaps": FeatureSet(egemaps.extract_features, "opensmile"),
    "artefacts": FeatureSet(artefacts.measure, "scipy", artefacts.CODE_DEPENDENCIES),
}


def compute_reference_percentiles(real_features: Sequence[FeatureValues]) -> ReferencePercentiles:
    """Return the `REFERENCE_PERCENTILES` of each feature over `real_features`, one entry per window of real speech."""
    percentiles = {}
    for set_name in real_features[0]:
        values = [window_features[set_name] for window_features in real_features]
        percentiles[set_name] = np.percentile(values, REFERENCE_PERCENTILES, axis=0).tolist()
    return percentiles
