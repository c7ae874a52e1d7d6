"""Training options of the spectral detectors."""

from dataclasses import dataclass
from typing import Literal

from allm.audio.constants import MIN_DURATION_SECONDS
from allm.audio.spectral import FEATURES
from allm.options import Dtype, WindowOptions, dtype_option, option, validate_option

FEATURES_HELP = f"The input features: any of {', '.join(FEATURES)}."
MFAAN_DEFAULT_FEATURES = ["mfcc", "lfcc", "chroma"]


@dataclass
class SpectralOptions(WindowOptions):
    """Options common to all spectral detectors."""

    features: list[str] = option(["mfcc"], FEATURES_HELP)
    dropout: float = option(0.3, "Dropout probability on the pooled features and in the dense layers.")
    crop_seconds: float = option(1.0, "Train on a random crop of each window of this length, resampled in each epoch.")
    dtype: Dtype = dtype_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        feature_names = ",".join(self.features).lower().split(",")
        self.features = list(dict.fromkeys(name for name in feature_names if name))
        validate_option(
            self.features and set(self.features) <= set(FEATURES), f"features takes any of {', '.join(FEATURES)}"
        )
        validate_option(0 <= self.dropout < 1, "dropout must be at least 0 and less than 1")
        validate_option(
            self.crop_seconds >= MIN_DURATION_SECONDS, f"crop_seconds must be at least {MIN_DURATION_SECONDS}"
        )

    @property
    def feature_sizes(self) -> list[int]:
        """The number of coefficients per frame of each of `features`."""
        return [FEATURES[name].size for name in self.features]


@dataclass
class CnnLstmOptions(SpectralOptions):
    """Training options of `CnnLstmDetector`."""

    features: list[str] = option(["mfcc", "spectrogram"], FEATURES_HELP)
    fusion: Literal["early", "late"] = option(
        "early", "`early` stacks the features into one input; `late` concatenates the outputs of one branch for each."
    )
    architecture: Literal["cnn-lstm", "cnn", "lstm"] = option("cnn-lstm", "The full network, or only its CNN or LSTM.")
    lstm_units: int = option(128, "The hidden size of the LSTM.")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_option(self.lstm_units > 0, "lstm_units must be above 0")


@dataclass
class MfaanOptions(SpectralOptions):
    """Training options of `MfaanDetector`."""

    features: list[str] = option(
        [], f"{FEATURES_HELP} Each has its own branch. Default: {', '.join(MFAAN_DEFAULT_FEATURES)}."
    )
    architecture: Literal["mfaan", "cnn"] = option(
        "mfaan", "`cnn` is the paper's baseline: two convolutions on MFCC only, and no hidden dense layer."
    )

    def __post_init__(self) -> None:
        if not self.features:
            self.features = MFAAN_DEFAULT_FEATURES if self.architecture == "mfaan" else ["mfcc"]
        super().__post_init__()
        validate_option(
            self.architecture == "mfaan" or self.features == ["mfcc"], "architecture cnn supports only --features mfcc"
        )
