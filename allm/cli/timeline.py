"""A one-line bar chart of a recording's segment scores, with a time axis and a marker on the top fake segment."""

import math
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.text import Text

from allm.results import Result, Segment
from allm.utils.formatting import format_timestamp
lazy from allm.scoring.postprocessing import is_fake_throughout

UNICODE_BARS = "▁▂▃▄▅▆▇█"
ASCII_BARS = "_.,-=+*#"
MIN_SEGMENT_COUNT = 4
MIN_WIDTH = 24  # terminal columns
MAX_WIDTH = 60
TIMELINE_LEGEND = (
    "Timelines: a higher bar is more likely fake, a gap has no speech, and ^ marks the most suspect segment."
)


def has_timeline(result: Result) -> bool:
    """Return whether `result` has enough segments to be shown as a `Timeline`."""
    return len(result.segments) >= MIN_SEGMENT_COUNT


@dataclass(frozen=True)
class Timeline:
    """A rich renderable that fills the available width, up to `MAX_WIDTH` columns."""

    result: Result

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(MIN_WIDTH, MAX_WIDTH)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(options.max_width, MAX_WIDTH)
        duration_seconds = self.result.segments[-1].end
        column_seconds = duration_seconds / width
        probabilities = _compute_column_probabilities(self.result.segments, column_seconds, width)

        top_segment = None if is_fake_throughout(self.result) else self.result.suspect()
        marked_columns = _get_segment_columns(top_segment, column_seconds, width) if top_segment else range(0)
        if top_segment and len(marked_columns) <= 2:
            # In a one-hour recording a column averages a minute, which would hide a short fake segment.
            for column in marked_columns:
                probabilities[column] = max(probabilities[column] or 0.0, top_segment.p_fake)

        yield _render_bars(probabilities, ASCII_BARS if options.ascii_only else UNICODE_BARS)
        if marked_columns:
            yield Text(" " * marked_columns.start + "^" * len(marked_columns), "red", no_wrap=True)
        yield _render_time_axis(duration_seconds, width)


def _get_segment_columns(segment: Segment, column_seconds: float, width: int) -> range:
    """Return the columns whose centers lie in `segment`, or else the column that contains its midpoint."""
    start_column = math.ceil(segment.start / column_seconds - 0.5)
    end_column = math.ceil(segment.end / column_seconds - 0.5)
    if start_column < end_column:
        return range(start_column, end_column)
    midpoint_seconds = (segment.start + segment.end) / 2
    midpoint_column = min(int(midpoint_seconds / column_seconds), width - 1)
    return range(midpoint_column, midpoint_column + 1)


def _compute_column_probabilities(segments: list[Segment], column_seconds: float, width: int) -> list[float | None]:
    """Return the mean `p_fake` of each column, or None for a column without scored segments."""
    values_by_column: list[list[float]] = [[] for _ in range(width)]
    for segment in segments:
        for column in _get_segment_columns(segment, column_seconds, width):
            values_by_column[column].append(segment.p_fake)
    return [sum(values) / len(values) if values else None for values in values_by_column]


def _render_bars(probabilities: list[float | None], bar_characters: str) -> Text:
    level_count = len(bar_characters)
    line = Text(no_wrap=True)
    for p_fake in probabilities:
        if p_fake is None:
            line.append(" ")
            continue
        level = min(int(p_fake * level_count), level_count - 1)
        line.append(bar_characters[level], "red" if p_fake > 0.5 else "green")
    return line


def _render_time_axis(duration_seconds: float, width: int) -> Text:
    axis = format_timestamp(0)
    if width >= MIN_WIDTH:
        midpoint_label = format_timestamp(duration_seconds / 2)
        axis = axis.ljust((width - len(midpoint_label)) // 2) + midpoint_label
    axis += format_timestamp(duration_seconds).rjust(width - len(axis))
    return Text(axis, "dim", no_wrap=True)
