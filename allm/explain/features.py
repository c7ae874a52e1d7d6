"""The acoustic features of a model, with the names and reference ranges that rationales cite."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from allm.grounding import artefacts
from allm.grounding.feature_sets import FeatureValues
from allm.grounding.prompt import compute_deviation
from allm.model.processing import AllmProcessor
from allm.prompts import PROMPTS_DIRECTORY
from allm.utils.yaml_config import load_yaml

MAX_DEFAULT_DECIMALS = 6


class AcousticFeature(NamedTuple):
    """One scalar feature.

    Attributes:
        feature_set: A key of `FEATURE_SETS`.
        column: The feature's index within its set.
        key: The identifier in JSON output.
        name: The name in rationales.
        unit: The unit in rationales, or an empty string.
        aliases: Every name by which a text may mention the feature.
        low: The 5th percentile on real training speech.
        median: The median on real training speech.
        high: The 95th percentile on real training speech.
    """

    feature_set: str
    column: int
    key: str
    name: str
    unit: str
    aliases: tuple[str, ...]
    low: float
    median: float
    high: float

    def get_value(self, feature_values: FeatureValues) -> float:
        """Return this feature's entry in a window's `feature_values`."""
        return float(feature_values[self.feature_set][self.column])

    def compute_deviation(self, feature_values: FeatureValues) -> float:
        """Return the value's distance from the median, scaled so that 1 is the edge of the reference range."""
        return float(compute_deviation(self.get_value(feature_values), self.low, self.median, self.high))


def list_acoustic_features(processor: AllmProcessor) -> list[AcousticFeature]:
    """Return every feature that `processor` extracts."""
    features = []
    for feature_set in (name for name in processor.feature_extractors if name in processor.usual):
        columns = zip(_load_feature_names(feature_set), *processor.usual[feature_set], strict=True)
        for column, (names, low, median, high) in enumerate(columns):
            key, name, unit, *other_names = names
            aliases = tuple(alias for alias in (key, name, *other_names) if alias)
            features.append(AcousticFeature(feature_set, column, key, name, unit, aliases, low, median, high))
    return features


def ablate_features(feature_values: FeatureValues, features: Sequence[AcousticFeature]) -> FeatureValues:
    """Return a copy of `feature_values` in which each of `features` is replaced with its median."""
    ablated_values = {feature_set: values.copy() for feature_set, values in feature_values.items()}
    for feature in features:
        ablated_values[feature.feature_set][feature.column] = feature.median
    return ablated_values


def find_feature_mentions(
    text: str, features: Sequence[AcousticFeature]
) -> Iterator[tuple[re.Match[str], AcousticFeature]]:
    """Yield each mention of a feature in `text`. The longest alias matches, so `pitch range` is not also `pitch`."""
    features_by_alias = {}
    for feature in features:
        for alias in feature.aliases:
            features_by_alias[alias.lower()] = feature
    lowercase_text = text.lower()
    candidate_aliases = [alias for alias in features_by_alias if alias in lowercase_text]
    if not candidate_aliases:
        return
    candidate_aliases.sort(key=len, reverse=True)
    alternatives = "|".join(map(re.escape, candidate_aliases))
    for match in re.finditer(rf"(?<!\w)({alternatives})(?!\w)", text, re.IGNORECASE | re.ASCII):
        yield match, features_by_alias[match[0].lower()]


def describe_value(feature: AcousticFeature, value: float) -> dict[str, str]:
    """Return the feature's `name`, `value` with its unit, reference `range`, and `comparison` with that range."""
    value_text, low_text, high_text, _ = format_feature_values(feature, value)
    comparison = "within"
    if not feature.low <= value <= feature.high:
        comparison = "above" if value > feature.high else "below"
    return {
        "name": feature.name,
        "value": f"{value_text} {feature.unit}".strip(),
        "range": f"{low_text} to {high_text}",
        "comparison": comparison,
    }


def format_feature_values(feature: AcousticFeature, value: float) -> list[str]:
    """Format `value` and the feature's `low`, `high` and `median`, with enough decimals to preserve their order."""
    value_decimals = _count_decimals(abs(value), significant_digits=3)
    range_decimals = _count_decimals(feature.high - feature.low, significant_digits=2)
    decimals = min(MAX_DEFAULT_DECIMALS, max(value_decimals, range_decimals))
    if not feature.low <= value <= feature.high:
        while round(value, decimals) in (round(feature.low, decimals), round(feature.high, decimals)):
            decimals += 1
    return [f"{number:z.{decimals}f}" for number in (value, feature.low, feature.high, feature.median)]


def _count_decimals(magnitude: float, significant_digits: int) -> int:
    """Return the number of decimals that shows `significant_digits` digits of `magnitude`."""
    if magnitude > 0:
        return max(0, significant_digits - 1 - math.floor(math.log10(magnitude)))
    return 0


@cache
def _load_feature_names(feature_set: str) -> list[tuple[str, ...]]:
    """Return the key, the name, the unit and the other names of each column of `feature_set`."""
    if feature_set == "artefacts":
        return [(spec.key, spec.name, spec.unit, spec.short_name) for spec in artefacts.FEATURES]
    names_and_units = load_yaml(PROMPTS_DIRECTORY / "explain/names.yaml")
    prompt_names = load_yaml(PROMPTS_DIRECTORY / "features.yaml")
    return [(key, *names_and_units[key], *other_names) for key, other_names in prompt_names.items()]
