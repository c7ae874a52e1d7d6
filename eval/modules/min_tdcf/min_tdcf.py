"""The minimum tandem detection cost (min t-DCF), in the forms of ASVspoof 2021 and 2019."""

from typing import Any

import evaluate

from allm.eval import evaluate_module


class MinTdcf(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate_module.build_metric_info(__doc__)

    def _compute(self, **inputs: Any) -> dict[str, float | None]:
        return evaluate_module.compute_named_metrics(["min_tdcf_2021", "min_tdcf_2019"], **inputs)
