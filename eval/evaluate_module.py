"""Shared code of the `evaluate.load` modules. Only they import it, because allm does not depend on `evaluate`."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np

from allm.data.parsing import parse_label, parse_label_map, to_string
from allm.eval.verifiers import DEFAULT_VERIFIER_NAME, load_verifier
from allm.metrics.bootstrap import compute_metrics, select_resampling_groups

INPUTS_DESCRIPTION = """
predictions: natural-log likelihood ratios; higher means real.
references: real, bonafide, fake or spoof; or any other labels, such as 0 and 1, with `label_map="0=real,1=fake"`.
verifier: for t-DCF; asvspoof2019 (the default), asvspoof5, a file of ASV scores, or three rates.
"""


def build_metric_info(description: str) -> evaluate.MetricInfo:
    """Build the `MetricInfo` of a metric that accepts float predictions, and string or integer references."""
    features = [
        datasets.Features({"predictions": datasets.Value("float64"), "references": datasets.Value(reference_dtype)})
        for reference_dtype in ("string", "int64")
    ]
    return evaluate.MetricInfo(description, "", features, INPUTS_DESCRIPTION)


def compute_named_metrics(
    names: Sequence[str],
    predictions: Sequence[float],
    references: Sequence[Any],
    label_map: str | None = None,
    verifier: str = DEFAULT_VERIFIER_NAME,
) -> dict[str, float | None]:
    """Compute the metrics `names`. `INPUTS_DESCRIPTION` describes the other arguments.

    Raises:
        ValueError: If a prediction is not finite, a reference is not a known label, or a class is absent.
    """
    scores = np.array(predictions, float)
    parsed_label_map = parse_label_map(label_map)
    label_by_reference = {
        reference: parse_label(to_string(reference), parsed_label_map) for reference in set(references)
    }
    is_real = np.array([label_by_reference[reference] == "real" for reference in references])
    invalid_indices = np.flatnonzero(~np.isfinite(scores)).tolist()
    if invalid_indices:
        raise ValueError(f"`predictions` has non-finite values at the indices {invalid_indices[:5]}.")
    if is_real.all() or not is_real.any():
        raise ValueError("`references` must contain both real and fake labels.")
    is_correct = (scores >= 0) == is_real
    groups = select_resampling_groups(is_real, {})
    metrics = compute_metrics(scores, is_real, is_correct, groups, load_verifier(verifier))
    return {name: metrics.values[name] for name in names}
