"""The pass rates of the checks in `rationale_checks`."""

from typing import Any

from allm.eval.reply_metrics import summarize_outcomes

CHECK_DESCRIPTIONS = {
    "values_match": "cited values match a fresh measurement",
    "agrees": "rationales agree with the verdict",
    "by_llm": "clips explained by the LLM",
    "beats_random": "clips where the cited evidence outweighs random evidence",
}


def summarize_checks(explanations: list[dict[str, Any] | None], file_name: str) -> dict[str, Any]:
    """Compute the pass rate of each check in `CHECK_DESCRIPTIONS`.

    `by_llm` and `beats_random` count every clip. A clip without a score fails both, and a clip that cites nothing
    fails `beats_random`.

    Args:
        explanations: The checked explanation of each clip, or None for a clip without a score.
        file_name: Name of the rationales file, which is stored under `file`.
    """
    outcomes: dict[str, list[bool]] = {name: [] for name in CHECK_DESCRIPTIONS}
    num_citing = 0
    for explanation in explanations:
        if not explanation:
            outcomes["by_llm"].append(False)
            outcomes["beats_random"].append(False)
            continue
        score_changes = explanation["moved"]
        outcomes["values_match"].extend(explanation["values_match"])
        outcomes["agrees"].append(explanation["agrees"])
        outcomes["by_llm"].append(explanation["rationale_source"] == "llm")
        outcomes["beats_random"].append(bool(score_changes) and score_changes["cited"] > score_changes["random"])
        num_citing += bool(explanation["cited"])

    pass_rates = {name: summarize_outcomes(passed) for name, passed in outcomes.items()}
    return {**pass_rates, "citing": num_citing, "file": file_name}
