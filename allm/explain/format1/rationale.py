"""Assembly of a format-1 rationale from single-feature attributions."""

from pathlib import Path
from typing import Any

from allm.explain.ablation import AblationScorer, EncodedWindow
from allm.explain.explainer import serialize_attribution
from allm.explain.format1.attribution import FeatureAttributor
from allm.explain.format1.generator import RationaleGenerator, render_fallback_sentence
from allm.explain.format1.statements import build_evidence_statements, build_verdict_statements
from allm.explain.statements import format_answer_tag
from allm.results import Result
from allm.scoring.postprocessing import get_decisive_segment


def build_format1_explanation(
    scorer: AblationScorer, model_directory: Path, window: EncodedWindow, result: Result
) -> dict[str, Any]:
    """Return the `rationale`, `rationale_source` and `evidence` that release 0.1.0 gives for the decisive `window`."""
    evidence = None
    if scorer.features:
        (evidence,) = FeatureAttributor(scorer).compute_evidence([window], [str(result.verdict)])
    statements = build_verdict_statements(result) + build_evidence_statements(result, evidence)
    generator = RationaleGenerator.load(scorer.model, scorer.processor.tokenizer, model_directory)
    sentences = (
        generator.generate_sentences(statements) if generator else list(map(render_fallback_sentence, statements))
    )
    attributions = evidence.supporting + evidence.opposing if evidence else []
    return {
        "rationale": " ".join([*(sentence.text for sentence in sentences), format_answer_tag(result.verdict)]),
        "rationale_source": "llm" if all(sentence.by_llm for sentence in sentences) else "template",
        "evidence": [serialize_attribution(attribution, get_decisive_segment(result)) for attribution in attributions],
    }
