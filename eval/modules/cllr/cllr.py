"""The cost, in bits, of taking the scores as log likelihood ratios."""

from typing import Any

import evaluate

from allm.eval import evaluate_module


class Cllr(evaluate.Metric):
    def _info(self) -> Any:
        return evaluate_module.info(__doc__)

    def _compute(self, **inputs: Any) -> dict[str, float | None]:
        return evaluate_module.compute(["cllr"], **inputs)
