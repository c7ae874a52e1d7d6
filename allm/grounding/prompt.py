"""Prompt templates, and the rendering of a window's acoustic features as prompt text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allm.errors import AllmError
from allm.grounding import artefacts
from allm.grounding.feature_sets import FeatureValues, ReferencePercentiles
from allm.prompts import BUILTIN_PROMPT_NAMES, PROMPTS_DIRECTORY
from allm.utils.formatting import format_truncated_list
from allm.utils.paths import expand_path
from allm.utils.yaml_config import load_yaml

PROMPT_FEATURE_INDICES = [index for index, feature in enumerate(artefacts.FEATURES) if feature.short_name]
REQUIRED_PLACEHOLDERS = {
    "user": ("{audio}",),
    "full": ("{features}",),
    "compact": ("{features}",),
    "full_item": ("{value}",),
    "compact_high": ("{name}",),
    "compact_low": ("{name}",),
}
USER_ONLY_PLACEHOLDERS = ("{audio}", "{grounding}")


def compute_deviation(
    values: np.ndarray | float, low: np.ndarray | float, median: np.ndarray | float, high: np.ndarray | float
) -> np.ndarray:
    """Return the distance of `values` from `median`, scaled so that the percentiles `low` and `high` are at 1."""
    scale = np.where(values > median, high - median, median - low)
    return np.abs(values - median) / np.maximum(scale, 1e-6)


@dataclass(frozen=True)
class Prompt:
    """The templates of a prompt file. The fields are the keys of `prompts/default.yaml`."""

    system: str
    user: str
    full: str
    compact: str
    separator: str
    full_item: str
    compact_high: str
    compact_low: str
    compact_nothing: str
    names: list[list[str]]  # [openSMILE name, full name, compact name] of all 88 features, in openSMILE's order

    @classmethod
    def load(cls, name: str, requires_grounding: bool) -> Prompt:
        """Load a prompt file. Keys that it omits take their values from the default prompt.

        Args:
            name: One of `BUILTIN_PROMPT_NAMES`, or the path of a YAML file.
            requires_grounding: Whether the `user` template must contain `{grounding}`.

        Raises:
            AllmError: If the file has an unknown key, a value of the wrong type or a misplaced placeholder.
        """
        path = PROMPTS_DIRECTORY / f"{name}.yaml" if name in BUILTIN_PROMPT_NAMES else expand_path(name)
        templates = load_yaml(PROMPTS_DIRECTORY / "default.yaml")
        overrides = load_yaml(path)
        if unknown_keys := [key for key in overrides if key not in templates]:
            raise AllmError(
                f"{path}: unknown keys {format_truncated_list(unknown_keys)}. The keys are {', '.join(templates)}."
            )
        templates |= {key: "" if value is None else value for key, value in overrides.items()}
        name_overrides = templates.pop("names") or {}
        for key, template in templates.items():
            _validate_template(path, key, template, requires_grounding)
        return cls(**templates, names=_load_feature_names(path, name_overrides))

    def render_grounding(
        self,
        grounding: str,
        feature_values: FeatureValues,
        reference_percentiles: ReferencePercentiles,
        max_features: int,
    ) -> str:
        """Return the text that replaces `{grounding}` for one window.

        Args:
            grounding: "none", "full" or "compact".
            feature_values: The eGeMAPS features and, optionally, the artefact features. Of the latter, only those in
                `PROMPT_FEATURE_INDICES` are rendered.
            reference_percentiles: The reference ranges that "compact" compares the values with.
            max_features: The maximum number of features that "compact" lists.
        """
        if grounding == "none":
            return ""
        full_names = [full_name for _, full_name, _ in self.names]
        short_names = [short_name for _, _, short_name in self.names]
        values = feature_values["egemaps"]
        has_artefacts = "artefacts" in feature_values
        if has_artefacts:
            full_names += [artefacts.FEATURES[index].name for index in PROMPT_FEATURE_INDICES]
            short_names += [artefacts.FEATURES[index].short_name for index in PROMPT_FEATURE_INDICES]
            values = np.r_[values, feature_values["artefacts"][PROMPT_FEATURE_INDICES]]
        if grounding == "full":
            return self._render_full(full_names, values)

        percentiles = np.array(reference_percentiles["egemaps"])
        if has_artefacts:
            artefact_percentiles = np.array(reference_percentiles["artefacts"])[:, PROMPT_FEATURE_INDICES]
            percentiles = np.c_[percentiles, artefact_percentiles]
        return self._render_compact(short_names, values, percentiles, max_features)

    def _render_full(self, names: list[str], values: np.ndarray) -> str:
        """Render every feature with three decimals, as the paper does."""
        items = [
            self.full_item.replace("{name}", name).replace("{value}", f"{value:.3f}")
            for name, value in zip(names, values, strict=True)
        ]
        return self.full.replace("{features}", self.separator.join(items))

    def _render_compact(self, names: list[str], values: np.ndarray, percentiles: np.ndarray, max_features: int) -> str:
        """Render the `max_features` features that lie furthest outside their reference range."""
        low, median, high = percentiles
        deviations = compute_deviation(values, low, median, high)
        items = []
        for index in np.argsort(-deviations, kind="stable")[:max_features]:
            if deviations[index] > 1:
                template = self.compact_high if values[index] > median[index] else self.compact_low
                items.append(template.replace("{name}", names[index]))
        return self.compact.replace("{features}", self.separator.join(items) or self.compact_nothing)


def _validate_template(path: Path, key: str, template: object, requires_grounding: bool) -> None:
    if not isinstance(template, str):
        raise AllmError(f"{path}: {key} must be a string. Put it in quotes.")
    required_placeholders = list(REQUIRED_PLACEHOLDERS.get(key, ()))
    if requires_grounding and key == "user":
        required_placeholders.append("{grounding}")
    for placeholder in required_placeholders:
        if template.count(placeholder) != 1:
            raise AllmError(f"{path}: {key} must contain {placeholder} exactly once.")
    max_count = 1 if key == "user" else 0
    for placeholder in USER_ONLY_PLACEHOLDERS:
        if template.count(placeholder) > max_count:
            raise AllmError(f"{path}: {placeholder} is allowed only in user, and only once. Remove it from {key}.")


def _load_feature_names(path: Path, overrides: Any) -> list[list[str]]:
    """Return `Prompt.names`: the entries of `features.yaml`, updated with the `overrides` from the file `path`."""
    names = load_yaml(PROMPTS_DIRECTORY / "features.yaml")
    is_valid = isinstance(overrides, dict) and all(
        key in names and _is_string_pair(value) for key, value in overrides.items()
    )
    if not is_valid:
        raise AllmError(f"{path}: each entry of names must be `openSMILE name: [full, compact]`, as in features.yaml.")
    return [[key, *name_pair] for key, name_pair in (names | overrides).items()]


def _is_string_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(item, str) for item in value)
