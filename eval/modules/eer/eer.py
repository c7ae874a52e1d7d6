"""The equal error rate, as ASVspoof computes it."""

from typing import Any

import evaluate

from allm.eval import evaluate_module


class Eer(evaluate.Metric):
    def _info(self) -> Any:
        return evaluate_module.info(__doc__)

    def _compute(self, **inputs: Any) -> dict[str, float | None]:
        return evaluate_module.compute(["eer", "eer_threshold"], **inputs)
