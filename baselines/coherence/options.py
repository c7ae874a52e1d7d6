"""Training options of the coherence detector."""

from dataclasses import dataclass
from typing import Literal

from allm.audio.constants import MIN_DURATION_SECONDS
from allm.baselines.coherence.statistics import STATISTIC_NAMES
from allm.options import Dtype, cache_option, dtype_option, option, parse_layer_count, validate_option

MAX_WINDOW_SECONDS = 7  # the input length of MS-CLAP
MIN_HOP_SECONDS = 0.1


@dataclass
class CoherenceOptions:
    """Training options of `CoherenceDetector`."""

    encoder: str = option(
        "openai/whisper-tiny",
        "The embedding model: microsoft/msclap (the paper's) or its .pth file, a LAION CLAP, or any audio encoder.",
        path=True,
    )
    encoder_layers: str = option("2", "Use at most the first N layers of the encoder, or `all`. A CLAP uses all.")
    window_seconds: float = option(2.0, "The length of the compared windows. A recording needs at least three.")
    hop_seconds: float | None = option(None, "The time between the starts of two windows. Default: half a window.")
    rule: Literal["trees", "percentile", "batch_percentile"] = option(
        "trees",
        "The decision rule. `trees` is XGBoost. The others, for music, predict real when the mean similarity reaches a "
        "percentile: of the training audio or --target_data (`percentile`), or of the files that are scored together "
        "(`batch_percentile`, which makes verdicts depend on each other).",
    )
    percentile: float = option(50.0, "For the two percentile rules: the percentage of audio classified as fake.")
    selection: Literal["forward", "rfe", "none"] = option(
        "forward", "Feature selection for the trees: greedy forward selection, recursive feature elimination, or none."
    )
    selected_features: int = option(8, "The number of statistics that `rfe` selects, and the minimum for `forward`.")
    adaptation: Literal["none", "coral", "mmd"] = option(
        "none", "The domain adaptation method that aligns the training statistics with those of --target_data."
    )
    target_data: str | None = option(
        None,
        "Audio from the target domain; labels are not needed. Default for adaptation: the validation split.",
        path=True,
    )
    dtype: Dtype = dtype_option()
    cache_dir: str | None = cache_option()

    def __post_init__(self) -> None:
        parse_layer_count(self.encoder_layers)  # raises if the value is invalid
        validate_option(
            MIN_DURATION_SECONDS <= self.window_seconds <= MAX_WINDOW_SECONDS,
            f"window_seconds must be from {MIN_DURATION_SECONDS} to {MAX_WINDOW_SECONDS}",
        )
        validate_option(
            MIN_HOP_SECONDS <= self.effective_hop_seconds <= self.window_seconds,
            f"hop_seconds must be from {MIN_HOP_SECONDS} to window_seconds",
        )
        validate_option(0 < self.percentile < 100, "percentile must be between 0 and 100")
        validate_option(
            1 <= self.selected_features <= len(STATISTIC_NAMES),
            f"selected_features must be from 1 to {len(STATISTIC_NAMES)}",
        )
        validate_option(self.adaptation == "none" or self.rule == "trees", "adaptation requires --rule trees")
        validate_option(
            not self.target_data or self.adaptation != "none" or self.rule == "percentile",
            "target_data requires --adaptation coral or mmd, or --rule percentile",
        )

    @property
    def effective_hop_seconds(self) -> float:
        """`hop_seconds`, or half a window if it is not set."""
        return self.window_seconds / 2 if self.hop_seconds is None else self.hop_seconds
