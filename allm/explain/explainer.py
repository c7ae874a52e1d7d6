"""Computation of the findings for a scored recording, and of the evidence that accompanies a rationale."""

from dataclasses import replace
from typing import Any

import torch

from allm.audio import Audio
from allm.audio.windowing import Windowing
from allm.explain.ablation import VERDICT_SIGNS, AblationScorer, Attribution, EncodedWindow
from allm.explain.features import AcousticFeature
from allm.explain.findings import Findings
from allm.explain.groups import compute_shapley_values, group_features
from allm.results import Result, Segment
from allm.scoring.postprocessing import get_decisive_segment

MIN_GENERATOR_SCORE = 0.5
EFFECT_TOLERANCE = 1e-4  # the rounding error of a float32 score


class Explainer:
    """Finds the evidence for a verdict.

    Args:
        scorer: Wraps the model and the calibration that produced the results.
        windowing: The windowing that produced the results' segments.
    """

    def __init__(self, scorer: AblationScorer, windowing: Windowing) -> None:
        self.scorer = scorer
        self.windowing = windowing
        self.groups = group_features(scorer.features)

    def encode_decisive_window(self, audio: Audio, result: Result) -> EncodedWindow:
        """Decode and encode the window that most supports the verdict."""
        segment = get_decisive_segment(result)
        (window,) = self.scorer.encode_windows([self.windowing.read_window(audio, segment.start, segment.end)])
        return window

    def compute_findings(self, window: EncodedWindow, result: Result) -> Findings:
        """Attribute the score of the decisive `window` to the feature groups."""
        effects, _ = compute_shapley_values(self.scorer, window, self.groups)
        processor = self.scorer.processor
        findings = Findings(
            result,
            self.scorer.features,
            window.feature_values,
            group_effects=dict(zip(self.groups, effects, strict=True)),
            grounding_text=processor.render_grounding(window.feature_values) if processor.chat else "",
            generator=self._identify_generator(window) if result.verdict == "fake" else None,
        )
        return replace(findings, excluded_features=self._find_opposing_examples(window, findings))

    def serialize_evidence(self, window: EncodedWindow, findings: Findings) -> dict[str, Any]:
        """Return the `evidence` and `attributions` entries of an explanation."""
        reasons = [(reason.group, reason.feature) for reason in findings.reasons if reason.feature]
        score, *ablated_scores = self.scorer.score_ablations(window, [[], *([feature] for _, feature in reasons)])
        segment = get_decisive_segment(findings.result)
        evidence = []
        for (group, feature), ablated_score in zip(reasons, ablated_scores, strict=True):
            attribution = Attribution(feature, feature.get_value(window.feature_values), score - ablated_score)
            evidence.append({**serialize_attribution(attribution, segment), "group": group.key})
        attributions = [
            {"group": group.key, "description": group.description, "effect": effect}
            for group, effect in findings.group_effects.items()
        ]
        return {"evidence": evidence, "attributions": attributions}

    def _find_opposing_examples(self, window: EncodedWindow, findings: Findings) -> frozenset[AcousticFeature]:
        """Return the candidate examples whose own effect is towards the other verdict."""
        candidates = [
            feature for reason in findings.reasons for feature in findings.list_example_candidates(reason.group)
        ]
        if not candidates:
            return frozenset()
        score, *ablated_scores = self.scorer.score_ablations(window, [[], *([feature] for feature in candidates)])
        sign = VERDICT_SIGNS[findings.verdict]
        effects = (score - ablated_score for ablated_score in ablated_scores)
        return frozenset(
            feature for feature, effect in zip(candidates, effects, strict=True) if sign * effect < -EFFECT_TOLERANCE
        )

    def _identify_generator(self, window: EncodedWindow) -> str | None:
        model = self.scorer.model
        if not (model.chat_projector and model.config.generator_names):
            return None
        scores = model.chat_projector.classify_generator(torch.from_numpy(window.encoder_features).to(model.device))
        return model.config.generator_names[int(scores.argmax())] if scores.max() >= MIN_GENERATOR_SCORE else None


def serialize_attribution(attribution: Attribution, segment: Segment) -> dict[str, Any]:
    """Return one item of an explanation's `evidence`."""
    feature = attribution.feature
    return {
        "feature": feature.key,
        "value": attribution.value,
        "start": segment.start,
        "end": segment.end,
        "name": feature.name,
        "unit": feature.unit,
        "low": feature.low,
        "typical": feature.median,
        "high": feature.high,
        "effect": attribution.effect,
    }
