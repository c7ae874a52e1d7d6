"""Attribution of a window's score to groups of features, by Shapley values.

Features repeat each other, so ablating a single one rarely moves a score. Groups are few enough to be named to a
person, and their Shapley values sum to the score minus the score with every group ablated.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from allm.explain.ablation import AblationScorer, EncodedWindow
from allm.explain.features import AcousticFeature
from allm.prompts import PROMPTS_DIRECTORY
from allm.utils.yaml_config import load_yaml

GROUP_SPECS: dict[str, dict[str, str]] = load_yaml(PROMPTS_DIRECTORY / "explain/groups.yaml")
EMBEDDING_GROUP = "embedding"


class FeatureGroup(NamedTuple):
    """A group's key in JSON output, its description in rationales, and its features. The embedding has no features."""

    key: str
    description: str
    features: tuple[AcousticFeature, ...]


def group_features(features: Sequence[AcousticFeature]) -> list[FeatureGroup]:
    """Return the groups that contain any of `features`, and the embedding group."""
    patterns = {key: spec["pattern"] for key, spec in GROUP_SPECS.items() if key != EMBEDDING_GROUP}
    members: dict[str, list[AcousticFeature]] = {key: [] for key in GROUP_SPECS}
    for feature in features:
        group_key = next(key for key, pattern in patterns.items() if re.match(pattern, feature.key))
        members[group_key].append(feature)
    return [
        FeatureGroup(key, spec["description"], tuple(members[key]))
        for key, spec in GROUP_SPECS.items()
        if members[key] or key == EMBEDDING_GROUP
    ]


def compute_shapley_values(
    scorer: AblationScorer, window: EncodedWindow, groups: Sequence[FeatureGroup]
) -> tuple[list[float], float]:
    """Estimate each group's Shapley value from one ordering of the groups and its reverse.

    This takes 2n forward passes instead of 2^n. It is exact if groups interact only in pairs, and the values always sum
    to the difference between the window's score and the baseline.

    Returns:
        The value of each group in calibrated score, and the baseline: the score with every group ablated.
    """
    forward_order = list(range(len(groups)))
    orders = [forward_order, forward_order[::-1]]
    coalitions = list({frozenset(order[:size]): None for order in orders for size in range(len(groups) + 1)})
    windows = []
    for coalition in coalitions:
        ablated_groups = [group for index, group in enumerate(groups) if index not in coalition]
        ablated_features = [feature for group in ablated_groups for feature in group.features]
        ablate_embedding = any(group.key == EMBEDDING_GROUP for group in ablated_groups)
        windows.append(scorer.ablate_window(window, ablated_features, ablate_embedding))
    scores = dict(zip(coalitions, scorer.score_windows(windows), strict=True))

    values = [0.0] * len(groups)
    for order in orders:
        for position, index in enumerate(order):
            predecessors = frozenset(order[:position])
            values[index] += (scores[predecessors | {index}] - scores[predecessors]) / len(orders)
    return values, scores[frozenset()]
