"""The actual detection cost (actDCF) of ASVspoof 5, at the Bayes threshold."""

from typing import Any

import evaluate

from allm.eval import evaluate_module


class ActDcf(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate_module.build_metric_info(__doc__)

    def _compute(self, **inputs: Any) -> dict[str, float | None]:
        return evaluate_module.compute_named_metrics(["act_dcf"], **inputs)
