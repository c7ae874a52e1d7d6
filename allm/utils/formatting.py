"""Formatting of values for messages and tables."""

from collections.abc import Sequence


def format_percent(probability: float) -> str:
    """Format a probability as an integer percentage, with `over 99%` and `under 1%` at the extremes."""
    if probability > 0.99:
        return "over 99%"
    if probability < 0.01:
        return "under 1%"
    return f"{probability:.0%}"


def format_timestamp(seconds: float) -> str:
    """Format a time as `M:SS`, or as `H:MM:SS` from one hour."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours > 0:
        return f"{hours}:{minutes:02}:{seconds:02}"
    return f"{minutes}:{seconds:02}"


def format_truncated_list(items: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and give the number of omitted items."""
    text = ", ".join(items[:max_count])
    if len(items) > max_count:
        text += f" and {len(items) - max_count} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, which gets a plural `s` unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
