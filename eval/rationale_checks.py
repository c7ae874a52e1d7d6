"""Faithfulness checks of an audio LLM's rationale against the audio and the model's scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from allm.audio import Audio
from allm.explain.ablation import VERDICT_SIGNS, AblationScorer, EncodedWindow
from allm.explain.explainer import Explainer
from allm.explain.features import AcousticFeature, describe_value, find_feature_mentions
from allm.explain.findings import Findings
from allm.explain.format1.validation import matches_verdict
from allm.explain.groups import EMBEDDING_GROUP, FeatureGroup
from allm.explain.statements import OPPOSITE_VERDICTS, format_answer_tag
from allm.explain.verification import Verifier, split_sentences
from allm.results import Result
from allm.scoring.postprocessing import get_decisive_segment


def check_explanation(
    explainer: Explainer, audio: Audio, result: Result, explanation: dict[str, Any], seed: int
) -> dict[str, Any]:
    """Check `explanation` using only its user-visible fields: the decisive window is decoded and scored again.

    Args:
        explainer: The explainer of the detector that produced `result`.
        audio: The explained recording.
        result: The scored result of `audio`.
        explanation: The `rationale` and `evidence` to check, and the `attributions` if the model has them.
        seed: Random seed of the controls.

    Returns:
        `agrees`: whether the rationale states the verdict. `values_match`: for each cited feature, whether the text
        and the evidence have the recomputed value. `cited`: the keys of the groups that the rationale gives as
        reasons, or without `attributions` those of the cited features. `moved`: the absolute score change when the
        `cited` ones, or equally many `random` others, are ablated; None if there is nothing to compare.
    """
    scorer = explainer.scorer
    rationale, evidence = explanation["rationale"], explanation["evidence"]
    segment = get_decisive_segment(result)
    start, end = (evidence[0]["start"], evidence[0]["end"]) if evidence else (segment.start, segment.end)
    waveform = explainer.windowing.read_window(audio, start, end)
    (window,) = scorer.encode_windows([waveform])
    features_by_key = {feature.key: feature for feature in scorer.features}
    value_matches = [
        _matches_value(rationale, citation["value"], features_by_key[citation["feature"]], window)
        for citation in evidence
    ]

    if "attributions" in explanation:
        effects = {attribution["group"]: attribution["effect"] for attribution in explanation["attributions"]}
        group_effects = {group: effects[group.key] for group in explainer.groups}
        agrees = _agrees_with_verdict(
            rationale, Findings(result, scorer.features, window.feature_values, group_effects)
        )
        groups = explainer.groups
        sign = VERDICT_SIGNS[str(result.verdict)]
        cited = [group.key for group in groups if sign * effects[group.key] > 0 and group.description in rationale]
    else:
        agrees = matches_verdict(rationale, str(result.verdict))
        groups = [FeatureGroup(feature.key, feature.name, (feature,)) for feature in scorer.features]
        cited = [citation["feature"] for citation in evidence]

    rng = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(waveform.tobytes())])
    score_changes = _compare_with_random_groups(scorer, window, groups, cited, rng)
    return {"agrees": agrees, "values_match": value_matches, "cited": cited, "moved": score_changes}


def _matches_value(rationale: str, cited_value: float, feature: AcousticFeature, window: EncodedWindow) -> bool:
    expected_value = feature.get_value(window.feature_values)
    description = describe_value(feature, expected_value)
    is_in_rationale = all(description[key].lower() in rationale.lower() for key in ("name", "value", "range"))
    return is_in_rationale and bool(np.isclose(cited_value, expected_value, rtol=1e-4, atol=1e-7))


def _agrees_with_verdict(rationale: str, findings: Findings) -> bool:
    """Require the answer tag, and that each negation or mention of the opposite verdict is in a true statement."""
    if not rationale.endswith(format_answer_tag(findings.verdict)):
        return False
    verifier = Verifier(findings)
    for sentence in split_sentences([rationale]):
        if verifier.is_verified(sentence):
            continue
        claims = set(verifier.extract_claims(sentence))
        # A feature's value is compared with "real speech", and `values_match` checks it.
        is_value_statement = any(find_feature_mentions(sentence, findings.features)) and "real speech" in sentence
        if claims & {OPPOSITE_VERDICTS[findings.verdict], "not"} and not is_value_statement:
            return False
    return True


def _compare_with_random_groups(
    scorer: AblationScorer,
    window: EncodedWindow,
    groups: Sequence[FeatureGroup],
    cited_keys: Sequence[str],
    rng: np.random.Generator,
) -> dict[str, float] | None:
    cited_groups = [group for group in groups if group.key in cited_keys]
    other_groups = [group for group in groups if group.key not in cited_keys]
    if not cited_groups or not other_groups:
        return None
    random_groups = [other_groups[index] for index in rng.permutation(len(other_groups))[: len(cited_groups)]]

    def ablate_groups(ablated_groups: Sequence[FeatureGroup]) -> EncodedWindow:
        features = [feature for group in ablated_groups for feature in group.features]
        return scorer.ablate_window(window, features, any(group.key == EMBEDDING_GROUP for group in ablated_groups))

    windows = [window, ablate_groups(cited_groups), ablate_groups(random_groups)]
    score, score_without_cited, score_without_random = scorer.score_windows(windows)
    return {"cited": abs(score - score_without_cited), "random": abs(score - score_without_random)}
