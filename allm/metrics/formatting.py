"""Text formatting of metrics and confidence intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

from allm.utils.formatting import format_count

DECIMAL_METRICS = {"min_dcf", "act_dcf", "cllr", "min_tdcf_2021", "min_tdcf_2019", "roc_auc"}  # others: percentages


def format_metric(name: str, value: float | None, interval: Sequence[float] | None = None) -> str:
    """Format the `value` of metric `name` with its confidence `interval`, as in `12.30% (9.10 to 15.00)`."""
    if value is None:
        return "-"
    scale, num_digits, unit = (1, 4, "") if name in DECIMAL_METRICS else (100, 2, "%")
    text = f"{scale * value:.{num_digits}f}{unit}"
    if not interval:
        return text
    low, high = interval
    return f"{text} ({scale * low:.{num_digits}f} to {scale * high:.{num_digits}f})"


def format_rate(rate: float | None) -> str:
    """Format a fraction as a percentage with one decimal, or as `-` if it is None."""
    return "-" if rate is None else f"{rate:.1%}"


def describe_bootstrap(settings: Mapping[str, Any]) -> str:
    """Return a sentence that describes `settings`, the `bootstrap` entry of `MetricResults.to_dict`."""
    population = format_count(settings["groups"], settings["unit"])
    if settings["clips_too"]:
        population += " and their clips"
    return (
        f"Parentheses show {settings['level']:.0%} confidence intervals, "
        f"from {settings['draws']:,} bootstrap resamples of {population}."
    )
