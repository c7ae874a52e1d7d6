"""Attribution of a window's score to its acoustic features, by ablation (median imputation).

Scoring the ablation of each of several hundred features would take many seconds. A first-order estimate from the
gradient therefore selects a few candidates, and only effects that were verified by rescoring are cited.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np
import torch
from torch import Tensor

from allm.explain.ablation import MIN_EFFECT, VERDICT_SIGNS, AblationScorer, Attribution, EncodedWindow
from allm.explain.features import AcousticFeature, ablate_features
from allm.grounding.feature_sets import FeatureValues

DEFAULT_CITATION_COUNT = 3  # supporting features per verdict
MAX_CITATION_COUNT = 5  # reached only if an opposing feature is strong
NUM_PROMPT_CANDIDATES = 3  # candidates among the features that appear in the prompt
NUM_OPPOSING_CANDIDATES = 2

type FeatureEffects = dict[AcousticFeature, float]


@dataclass(frozen=True)
class Evidence:
    """The attributions for one window.

    Attributes:
        feature_values: The window's acoustic features.
        supporting: The attributions that support the verdict, strongest first.
        opposing: The strongest attribution that opposes the verdict, if there is one.
        baseline_score: The calibrated score with every feature ablated.
        total_effect: The calibrated score minus `baseline_score`.
    """

    feature_values: FeatureValues
    supporting: list[Attribution]
    opposing: list[Attribution]
    baseline_score: float
    total_effect: float


class FeatureAttributor:
    """Finds the single features whose ablation by `scorer` moves a score most."""

    def __init__(self, scorer: AblationScorer) -> None:
        self.scorer = scorer
        self.model = scorer.model
        self.processor = scorer.processor
        self.features = scorer.features

    def compute_evidence(self, windows: Sequence[EncodedWindow], verdicts: Sequence[str]) -> list[Evidence]:
        """Find the features that most support and oppose each window's verdict, `real` or `fake`."""
        all_estimates = []
        for batch in batched(windows, self.scorer.batch_size, strict=False):
            all_estimates += self._estimate_effects(batch)
        return [
            self._verify_effects(window, estimates, VERDICT_SIGNS[verdict])
            for window, estimates, verdict in zip(windows, all_estimates, verdicts, strict=True)
        ]

    @torch.inference_mode(False)
    def _estimate_effects(self, windows: Sequence[EncodedWindow]) -> list[FeatureEffects]:
        """Estimate each artefact feature's effect as the score's gradient times the change in the audio tokens."""
        features = [feature for feature in self.features if feature.feature_set == "artefacts"]
        if not features:
            return [{} for _ in windows]
        inputs = self.scorer.collate_windows(windows)
        audio_tokens = self._project_audio(inputs["audio"], inputs["audio_lengths"], inputs["artefacts"])
        with torch.enable_grad():
            audio_tokens = [tokens.detach().requires_grad_() for tokens in audio_tokens]
            scores, _ = self.scorer.float32_model.compute_scores_and_loss(
                inputs.get("input_ids"), inputs.get("attention_mask"), audio_tokens, labels=None
            )
            gradients = torch.autograd.grad(self.scorer.calibration.scale * scores.sum(), audio_tokens)
        all_estimates = []
        for window, gradient in zip(windows, gradients, strict=True):
            effects = self._compute_token_deltas(window, features) @ gradient.sum(dim=0)
            all_estimates.append(dict(zip(features, effects.tolist(), strict=True)))
        return all_estimates

    @torch.no_grad()
    def _project_audio(self, encoder_features: Tensor, lengths: Tensor, artefacts: Tensor) -> list[Tensor]:
        audio_tokens, _ = self.model.project_audio(encoder_features, lengths, artefacts)
        return audio_tokens

    def _compute_token_deltas(self, window: EncodedWindow, features: list[AcousticFeature]) -> Tensor:
        """Return each feature's contribution to the window's mean token, of shape (num_features, llm_hidden_size)."""
        device = self.model.device
        variants = [window.feature_values]
        variants += [ablate_features(window.feature_values, [feature]) for feature in features]
        artefacts = torch.from_numpy(np.stack([values["artefacts"] for values in variants])).to(device)
        mean_features = torch.from_numpy(window.encoder_features.mean(axis=0)).to(device)
        lengths = torch.ones(len(variants), dtype=torch.long)
        tokens = torch.cat(self._project_audio(mean_features.expand(len(variants), 1, -1), lengths, artefacts))
        return tokens[0] - tokens[1:]

    def _select_prompt_candidates(self, feature_values: FeatureValues) -> list[AcousticFeature]:
        """Return the features furthest from their medians among those whose ablation changes the prompt."""
        if self.processor.grounding == "none":
            return []
        prompt = self.processor.build_prompt(feature_values)
        ranked_features = sorted(self.features, key=lambda feature: -feature.compute_deviation(feature_values))
        prompt_features = (
            feature
            for feature in ranked_features
            if self.processor.build_prompt(ablate_features(feature_values, [feature])) != prompt
        )
        return list(islice(prompt_features, NUM_PROMPT_CANDIDATES))

    def _verify_effects(self, window: EncodedWindow, estimates: FeatureEffects, verdict_sign: int) -> Evidence:
        """Rescore `window` with each candidate ablated, and keep the strongest effects."""
        feature_values = window.feature_values
        min_estimate = MIN_EFFECT / 4
        num_supporting_candidates = _compute_citation_count(estimates, verdict_sign) + 1
        candidates = self._select_prompt_candidates(feature_values)
        candidates += _rank_features(estimates, verdict_sign, min_estimate)[:num_supporting_candidates]
        candidates += _rank_features(estimates, -verdict_sign, min_estimate)[:NUM_OPPOSING_CANDIDATES]
        candidates = list(dict.fromkeys(candidates))

        single_ablations = [[feature] for feature in candidates]
        score, baseline_score, *ablated_scores = self.scorer.score_ablations(
            window, [[], self.features, *single_ablations]
        )
        effects = {
            feature: score - ablated_score for feature, ablated_score in zip(candidates, ablated_scores, strict=True)
        }

        def build_attributions(sign: int, max_count: int) -> list[Attribution]:
            features = _rank_features(effects, sign, MIN_EFFECT)[:max_count]
            return [Attribution(feature, feature.get_value(feature_values), effects[feature]) for feature in features]

        supporting = build_attributions(verdict_sign, _compute_citation_count(effects, verdict_sign))
        opposing = build_attributions(-verdict_sign, 1)
        return Evidence(feature_values, supporting, opposing, baseline_score, score - baseline_score)


def _rank_features(effects: FeatureEffects, sign: int, min_effect: float) -> list[AcousticFeature]:
    """Return the features whose effect is at least `min_effect` in the direction `sign`, strongest first."""
    features = [feature for feature, effect in effects.items() if sign * effect >= min_effect]
    return sorted(features, key=lambda feature: -abs(effects[feature]))


def _compute_citation_count(effects: FeatureEffects, verdict_sign: int) -> int:
    """Return how many supporting features to cite: enough that their sum is twice the strongest opposing effect.

    Supporting effects that the opposing one cancels would not explain the verdict.
    """
    supporting_effects = [abs(effects[feature]) for feature in _rank_features(effects, verdict_sign, 0)]
    max_opposing_effect = max((-verdict_sign * effect for effect in effects.values()), default=0)
    for count in range(DEFAULT_CITATION_COUNT, MAX_CITATION_COUNT):
        if sum(supporting_effects[:count]) >= 2 * max_opposing_effect:
            return count
    return MAX_CITATION_COUNT
