"""What the detector found in a recording. The LLM receives it as text, and its replies are verified against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allm.explain.ablation import MIN_EFFECT, VERDICT_SIGNS
from allm.explain.features import AcousticFeature, describe_value, find_feature_mentions
from allm.explain.groups import FeatureGroup
from allm.grounding.feature_sets import FeatureValues
from allm.results import Result
from allm.scoring.postprocessing import UNCALIBRATED_WARNING
from allm.utils.formatting import format_percent, format_timestamp

MAX_REASONS = 2
MAX_EXAMPLE_CANDIDATES = 4  # per group; each costs a forward pass
MAX_FEATURES_PER_QUESTION = 4


class Reason(NamedTuple):
    """A group of features, its Shapley value, and the feature that is cited as its example, if there is one."""

    group: FeatureGroup
    effect: float
    feature: AcousticFeature | None = None


@dataclass(frozen=True)
class Findings:
    """The verdict on a recording, and the evidence in its decisive window.

    Attributes:
        result: The scored result.
        features: All acoustic features of the model.
        feature_values: Their values in the window.
        group_effects: The Shapley value of each group. Negative means towards fake.
        grounding_text: The model's grounding text for the window.
        generator: The training generator that a fake most resembles, if it resembles one.
        excluded_features: Features that are not cited as examples, because ablating them does not support the verdict.
    """

    result: Result
    features: Sequence[AcousticFeature]
    feature_values: FeatureValues
    group_effects: Mapping[FeatureGroup, float]
    grounding_text: str = ""
    generator: str | None = None
    excluded_features: frozenset[AcousticFeature] = frozenset()

    @property
    def verdict(self) -> str:
        """`real` or `fake`."""
        return str(self.result.verdict)

    @property
    def is_calibrated(self) -> bool:
        """Whether the result's `p_fake` is a probability."""
        return UNCALIBRATED_WARNING not in self.result.warnings

    @property
    def probability_text(self) -> str:
        """The probability of the verdict under equal priors, as a percentage. Only a calibrated model has one."""
        if not self.is_calibrated:
            return "not calibrated"
        p_fake = self.result.p_fake or 0.0
        return format_percent(p_fake if self.verdict == "fake" else 1 - p_fake)

    @property
    def suspect_range_text(self) -> str:
        """The time range that is most likely to be fake."""
        segment = self.result.suspect() or max(self.result.segments, key=lambda segment: segment.p_fake)
        return f"{format_timestamp(segment.start)} to {format_timestamp(segment.end)}"

    @property
    def fake_window_count(self) -> int:
        """The number of windows with `p_fake` above 0.5."""
        return sum(segment.p_fake > 0.5 for segment in self.result.segments)

    @property
    def reasons(self) -> list[Reason]:
        """The groups that most support the verdict, strongest first."""
        groups = self._rank_groups(VERDICT_SIGNS[self.verdict])[:MAX_REASONS]
        return [Reason(group, self.group_effects[group], self._select_feature(group)) for group in groups]

    @property
    def objection(self) -> Reason | None:
        """The group that most opposes the verdict."""
        groups = self._rank_groups(-VERDICT_SIGNS[self.verdict])
        return Reason(groups[0], self.group_effects[groups[0]]) if groups else None

    def render_context(self) -> str:
        """Return the text that follows the audio tokens in the first user message."""
        lines = [
            *self.grounding_text.splitlines(),
            f"Verdict: {self.verdict}, {self.probability_text}",
            f"Suspect: {self.suspect_range_text}",
            f"Windows: {self.fake_window_count} of {len(self.result.segments)}",
        ]
        for reason in self.reasons:
            lines.append(f"Reason: {reason.group.description}, {abs(reason.effect):.2f}")
            if reason.feature:
                lines.append(self._render_feature("Example", reason.feature))
        objection = self.objection
        lines.append(
            f"Against: {objection.group.description}, {abs(objection.effect):.2f}" if objection else "Against: none"
        )
        lines.append(f"Generator: {self.generator or 'none'}")
        return "\n" + "\n".join(lines) + "\n\n"

    def render_lookup(self, question: str) -> str:
        """Return the values of the features that `question` names, as text to append to it.

        A model has up to 400 features, too many for the context.
        """
        features = list(dict.fromkeys(feature for _, feature in find_feature_mentions(question, self.features)))
        return "".join(
            "\n" + self._render_feature("Measured", feature) for feature in features[:MAX_FEATURES_PER_QUESTION]
        )

    def describe_feature(self, feature: AcousticFeature) -> dict[str, str]:
        """Return the `name`, `value`, `comparison` and `range` of `feature` in the window, as text."""
        return describe_value(feature, feature.get_value(self.feature_values))

    def list_example_candidates(self, group: FeatureGroup) -> list[AcousticFeature]:
        """Return the group's most unusual features for a fake, and its first normal ones for a real recording.

        Some of a group's many features are unusual by chance, and an unusual value is no example of real speech.
        """
        deviations = {feature: feature.compute_deviation(self.feature_values) for feature in group.features}
        if self.verdict == "real":
            candidates = [feature for feature, deviation in deviations.items() if deviation <= 1]
        else:
            candidates = sorted(deviations, key=lambda feature: -deviations[feature])
        return candidates[:MAX_EXAMPLE_CANDIDATES]

    def _render_feature(self, heading: str, feature: AcousticFeature) -> str:
        return "{heading}: {name} is {value}, {comparison} ({range})".format(
            heading=heading, **self.describe_feature(feature)
        )

    def _rank_groups(self, sign: int) -> list[FeatureGroup]:
        groups = [group for group, effect in self.group_effects.items() if sign * effect >= MIN_EFFECT]
        return sorted(groups, key=lambda group: -abs(self.group_effects[group]))

    def _select_feature(self, group: FeatureGroup) -> AcousticFeature | None:
        candidates = self.list_example_candidates(group)
        return next((feature for feature in candidates if feature not in self.excluded_features), None)
