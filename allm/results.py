"""Value types for a detector's raw scores (`Reading`) and its calibrated output (`Result`)."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

lazy from allm.audio.source import Audio

Verdict = Literal["real", "fake", "undetermined"]

_PROBABILITY_EPSILON = 1e-15  # keeps the log odds of a saturated probability finite


class Span(NamedTuple):
    """A time range in seconds and its score. A higher score means real."""

    start: float
    end: float
    score: float


@dataclass
class Reading:
    """The uncalibrated output of `Detector.read` for one input.

    Attributes:
        spans: The scored time ranges in time order, on the detector's own scale.
        reason: Why nothing could be scored, if `spans` is empty.
        error: The error that stopped decoding.
        bandwidth_hz: The highest frequency with significant energy, if the detector estimates it.
        warnings: Warnings to copy to the result.
        details: Values for the detector's own `build_result`.
    """

    spans: list[Span] = field(default_factory=list)
    reason: str | None = None
    error: str | None = None
    bandwidth_hz: float | None = None
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Segment:
    """A time range in seconds and the calibrated probability that it is fake."""

    start: float
    end: float
    p_fake: float

    def to_span(self) -> Span:
        """Convert `p_fake` back to a calibrated score, which saturates at about 34.5 in magnitude."""
        p_fake = min(max(self.p_fake, _PROBABILITY_EPSILON), 1 - _PROBABILITY_EPSILON)
        return Span(self.start, self.end, math.log((1 - p_fake) / p_fake))


@dataclass(frozen=True)
class Result:
    """One row of `allm detect --json`. Fields and the keys of `details` are readable as attributes or by subscript.

    Attributes:
        path: The name of the input, or None for audio in memory.
        verdict: None if `error` is set.
        score: The natural-log likelihood ratio. A higher score means real.
        p_fake: `sigmoid(-score)`, which assumes equal priors.
        segments: The scored time ranges.
        reason: Why the verdict is `undetermined`.
        warnings: Conditions that make the verdict less reliable.
        error: Why the input could not be scored.
        details: The explanation, and the values that only some detectors report.
        suspect_segment: The run of `segments` that is most likely to be fake. `suspect` returns it.
    """

    path: str | None
    verdict: Verdict | None = None
    score: float | None = None
    p_fake: float | None = None
    segments: list[Segment] = field(default_factory=list)
    reason: str | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    # Derived from `segments`. `allm.scoring.postprocessing.replace_segments` sets both.
    suspect_segment: Segment | None = field(default=None, kw_only=True)

    @classmethod
    def from_streams(cls, stream_results: Sequence[Result]) -> Result:
        """Return the decisive result of a recording's tracks or channels, with the warnings of all."""
        warnings = dict.fromkeys(warning for result in stream_results for warning in result.warnings)
        return replace(stream_results[find_decisive_index(stream_results)], warnings=list(warnings))

    @classmethod
    def from_channels(cls, channel_results: Sequence[Result]) -> Result:
        """Combine the results of a recording's channels as `from_streams` does, and list them in `channels`."""
        result = cls.from_streams(channel_results)
        return result.add_details(
            channel=None if result.score is None else result.channel,
            channels=[] if result.error else list(channel_results),
        )

    def add_stream(self, stream: Audio) -> Result:
        """Return a copy with the `channel` of `stream`, and with its `track` if the file has several."""
        result = self.add_details(channel=stream.channel)
        return result if stream.track is None else result.add_details(track=stream.track)

    def select_stream(self, audio: Audio) -> Audio:
        """Return the track and channel of the recording `audio` that this result describes."""
        return replace(audio, **{key: self.details[key] for key in ("track", "channel") if key in self.details})

    def add_details(self, **details: Any) -> Result:
        """Return a copy with `details` merged into the existing ones."""
        return replace(self, details={**self.details, **details})

    def to_dict(self) -> dict[str, Any]:
        """Convert to a JSON-serializable dict, with the keys of `details` at the top level."""
        return asdict(self, dict_factory=_build_json_row)

    def suspect(self) -> Segment | None:
        """Return the time range that is most likely to be fake.

        Returns:
            None if there are fewer than two segments, or none has `p_fake` above 0.5.
        """
        return self.suspect_segment

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __getattr__(self, key: str) -> Any:
        # `copy` and `pickle` look up attributes before `details` is set.
        if key not in vars(self).get("details", ()):
            raise AttributeError(key)
        return self.details[key]


def find_decisive_index(stream_results: Sequence[Result]) -> int:
    """Return the index of the result that decides a recording's verdict, among those of its tracks or channels.

    One fake voice makes a call fake, so the lowest score decides. An error in any stream is the recording's error.
    """
    return min(range(len(stream_results)), key=lambda index: _get_stream_sort_key(stream_results[index]))


def _get_stream_sort_key(result: Result) -> tuple[bool, float]:
    """Order errors first, then scores in ascending order, then unscored streams."""
    return not result.error, math.inf if result.score is None else result.score


def _build_json_row(items: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(items)
    details = row.pop("details", {})
    return {**row, **details}
