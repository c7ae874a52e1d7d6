"""The true statements about a recording, one sentence each."""

from typing import Any

from allm.explain.features import AcousticFeature
from allm.explain.findings import Findings, Reason
from allm.prompts import PROMPTS_DIRECTORY
from allm.utils.yaml_config import load_yaml

TEMPLATES: dict[str, Any] = load_yaml(PROMPTS_DIRECTORY / "explain/sentences.yaml")
OPPOSITE_VERDICTS = {"real": "fake", "fake": "real"}


def format_answer_tag(verdict: str | None) -> str:
    """Return `verdict` in answer tags."""
    return f"<answer>{verdict}</answer>"


def state_verdict(findings: Findings) -> str:
    """State the verdict and its probability."""
    template = TEMPLATES["verdict" if findings.is_calibrated else "uncalibrated_verdict"]
    return template.format(verdict=findings.verdict, probability=findings.probability_text)


def state_value(findings: Findings, feature: AcousticFeature) -> str:
    """State a feature's value, and how it compares with real speech."""
    return TEMPLATES["value"].format(**findings.describe_feature(feature))


def state_reasons(findings: Findings) -> list[str]:
    """State what supports the verdict. The first sentence has no figures or technical terms."""
    if not findings.reasons:
        opposite_voice = TEMPLATES["voices"][OPPOSITE_VERDICTS[findings.verdict]]
        return [TEMPLATES["no_reason"].format(opposite_voice=opposite_voice)]
    sentences = []
    for index, reason in enumerate(findings.reasons):
        template_keys = ["further_reason"] if index else ["main_reason", "main_effect"]
        sentences += [_format_reason(key, reason) for key in template_keys]
        if reason.feature:
            sentences.append(state_value(findings, reason.feature))
    return sentences


def state_objection(findings: Findings) -> str:
    """State what most opposes the verdict."""
    return _format_reason("objection", findings.objection) if findings.objection else TEMPLATES["no_objection"]


def state_timeline(findings: Findings) -> list[str]:
    """State the most suspect time range, and how many windows are probably fake."""
    window_count = len(findings.result.segments)
    return [
        TEMPLATES["suspect_part"].format(time_range=findings.suspect_range_text),
        TEMPLATES["window_count"].format(fake_count=findings.fake_window_count, count=window_count),
    ]


def state_generator(findings: Findings) -> str:
    """State which training generator the recording resembles."""
    if findings.generator:
        return TEMPLATES["generator"].format(generator=findings.generator)
    return TEMPLATES["no_generator"]


def state_rationale(findings: Findings) -> list[str]:
    """Return the sentences of the complete rationale, ending with the answer tag."""
    sentences = [state_verdict(findings), *state_reasons(findings)]
    if findings.objection:
        sentences.append(state_objection(findings))
    return [*sentences, format_answer_tag(findings.verdict)]


def _format_reason(template_key: str, reason: Reason) -> str:
    direction = "fake" if reason.effect < 0 else "real"
    return TEMPLATES[template_key].format(
        group=reason.group.description,
        effect=f"{abs(reason.effect):.2f}",
        direction=direction,
        voice=TEMPLATES["voices"][direction],
    )
