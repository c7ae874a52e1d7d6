"""The minimum detection cost (minDCF) of ASVspoof 5, over all thresholds."""

from typing import Any

import evaluate

from allm.eval import evaluate_module


class MinDcf(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate_module.build_metric_info(__doc__)

    def _compute(self, **inputs: Any) -> dict[str, float | None]:
        return evaluate_module.compute_named_metrics(["min_dcf"], **inputs)
