"""The content of a rationale, as statements. Each statement is rendered as one sentence.

`Statement.prompt` is the input on which saved rationale adapters were trained, and the adapters generate the slot
names. The template keys, the keys of `slots` and `comparisons`, and their order are therefore a stored format.
"""

from dataclasses import dataclass, field
from string import Template

from allm.explain.ablation import MIN_EFFECT, Attribution
from allm.explain.features import AcousticFeature, describe_value, format_feature_values
from allm.explain.format1.attribution import Evidence
from allm.explain.statements import OPPOSITE_VERDICTS
from allm.prompts import PROMPTS_DIRECTORY
from allm.results import Result, Segment
from allm.scoring.postprocessing import get_decisive_segment
from allm.utils.formatting import format_percent, format_timestamp
from allm.utils.yaml_config import load_yaml

SENTENCE_TEMPLATES: dict[str, str] = load_yaml(PROMPTS_DIRECTORY / "explain/format1.yaml")


@dataclass(frozen=True)
class Statement:
    """One claim of a rationale.

    Attributes:
        template_key: A key of `prompts/explain/format1.yaml`.
        verdict: `real` or `fake`.
        slots: Names and numbers. The generator outputs `{slot}` placeholders, and these values are substituted.
        comparisons: Words such as `above` and `fake`, which the generator outputs itself.
    """

    template_key: str
    verdict: str
    slots: dict[str, str] = field(default_factory=dict)
    comparisons: dict[str, str] = field(default_factory=dict)

    @property
    def prompt(self) -> str:
        """The generator's input. The verdict is last, where an adapter attends to it after few training steps."""
        fields = {**self.slots, **self.comparisons, "tell": self.template_key, "verdict": self.verdict}
        return "; ".join(f"{name} {value}" for name, value in fields.items())

    @property
    def default_template(self) -> str:
        """The fallback sentence, with its `{slot}` placeholders."""
        return Template(SENTENCE_TEMPLATES[self.template_key]).substitute(self.comparisons, verdict=self.verdict)

    def fill_slots(self, template: str) -> str:
        """Substitute `slots` into `template`, and capitalize the sentence."""
        text = template.format_map(self.slots)
        return text[0].upper() + text[1:]


def build_verdict_statements(result: Result) -> list[Statement]:
    """State the verdict and its probability."""
    verdict = str(result.verdict)
    p_fake = result.p_fake or 0.0
    probability = p_fake if verdict == "fake" else 1 - p_fake
    template_key = "chance" if probability >= 0.5 else "threshold"
    return [Statement("verdict", verdict), Statement(template_key, verdict, {"chance": format_percent(probability)})]


def build_timeline_statement(result: Result) -> Statement:
    """State how many segments have `p_fake` above 0.5, and which time range is most likely to be fake."""
    verdict = str(result.verdict)
    top_segment = result.suspect() or max(result.segments, key=lambda segment: segment.p_fake)
    time_range = _format_time_range(top_segment)
    if len(result.segments) == 1:
        return Statement("stretch", verdict, {"when": time_range})
    fake_count = sum(segment.p_fake > 0.5 for segment in result.segments)
    slots = {
        "count": f"{len(result.segments):,}",
        "leaning": f"{fake_count:,}" if fake_count else "none",
        "when": time_range,
    }
    return Statement("timeline", verdict, slots)


def build_window_statements(result: Result) -> list[Statement]:
    """State which window the features were extracted from, if the recording has more than one."""
    if len(result.segments) <= 1:
        return []
    time_range = _format_time_range(get_decisive_segment(result))
    return [Statement("window", str(result.verdict), {"when": time_range})]


def build_evidence_statements(result: Result, evidence: Evidence | None) -> list[Statement]:
    """State everything that follows the verdict. `evidence` is None for a model without acoustic features."""
    verdict = str(result.verdict)
    if evidence is None:
        return [build_timeline_statement(result), Statement("unmeasured", verdict)]
    statements = []
    if len(result.segments) > 1:
        statements += [build_timeline_statement(result), *build_window_statements(result)]
    statements += build_attribution_statements(verdict, verdict, evidence)
    statements += build_attribution_statements(OPPOSITE_VERDICTS[verdict], verdict, evidence)
    slots = {"alone": f"{abs(evidence.baseline_score):.2f}", "together": f"{abs(evidence.total_effect):.2f}"}
    comparisons = {"first": _get_direction(evidence.baseline_score), "second": _get_direction(evidence.total_effect)}
    statements.append(Statement("sound", verdict, slots, comparisons))
    return statements


def build_attribution_statements(direction: str, verdict: str, evidence: Evidence) -> list[Statement]:
    """State which features move the score towards the label `direction`, or that none does."""
    template_key = "support" if direction == verdict else "against"
    attributions = evidence.supporting if direction == verdict else evidence.opposing
    if not attributions:
        return [Statement("none", verdict, {"least": f"{MIN_EFFECT:g}"}, {"side": direction})]
    return [_build_effect_statement(template_key, verdict, attribution) for attribution in attributions]


def build_value_statement(verdict: str, feature: AcousticFeature, value: float) -> Statement:
    """State a feature's value, and how it compares with the reference range."""
    slots = describe_value(feature, value)
    comparison = slots.pop("comparison")
    slots["range"] += f", typically {format_feature_values(feature, value)[-1]}"
    return Statement("reading", verdict, slots, {"place": comparison})


def _build_effect_statement(template_key: str, verdict: str, attribution: Attribution) -> Statement:
    value_statement = build_value_statement(verdict, attribution.feature, attribution.value)
    slots = {**value_statement.slots, "effect": f"{abs(attribution.effect):.2f}"}
    comparisons = {**value_statement.comparisons, "side": _get_direction(attribution.effect)}
    return Statement(template_key, verdict, slots, comparisons)


def _get_direction(score: float) -> str:
    return "fake" if score < 0 else "real"


def _format_time_range(segment: Segment) -> str:
    return f"from {format_timestamp(segment.start)} to {format_timestamp(segment.end)}"
