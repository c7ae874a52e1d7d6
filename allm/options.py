"""Declaration and validation of training options, and the options that all window-based detectors share."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from allm.audio.augmentation import AUGMENTATION_NAMES, Augmentation
from allm.audio.constants import MIN_DURATION_SECONDS
from allm.audio.windowing import Windowing
from allm.errors import AllmError
from allm.utils.paths import expand_path

DEFAULT_WINDOW_SECONDS = 4.0
MAX_WINDOW_SECONDS = 30
PATH_METAVAR = "PATH"
REDACTED_PATH = "(local)"
RESERVED_VALUES = ("none", "default", "paper")  # never treated as paths, even if such a file exists

Dtype = Literal["auto", "float32", "bfloat16"]


def option(default: Any, help: str, path: bool = False) -> Any:
    """Declare a field of a detector's `Options` dataclass, which becomes a flag and a YAML key.

    Args:
        default: The default value. A list is copied for each instance.
        help: The text that `--help` shows.
        path: Whether the value may be a local path or a Hub id. Local paths are redacted from the saved model.
    """
    metadata = {"help": help}
    if path:
        metadata["metavar"] = PATH_METAVAR
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def dtype_option() -> Any:
    """Declare the `dtype` field."""
    return option("auto", "The compute dtype. auto selects bfloat16 if the device supports it natively.")


def cache_option() -> Any:
    """Declare the `cache_dir` field."""
    return option(None, "The directory of the feature cache. Default: allm in the Hugging Face cache.", path=True)


def get_path_options(options: Any) -> dict[str, Any]:
    """Return the values of the fields that were declared with `path=True`, by name."""
    return {
        option_field.name: getattr(options, option_field.name)
        for option_field in fields(options)
        if option_field.metadata.get("metavar") == PATH_METAVAR
    }


def redact_path(value: Any) -> Any:
    """Return `REDACTED_PATH` if `value` is an existing local path, and `value` otherwise. Lists are mapped."""
    if isinstance(value, list):
        return [redact_path(item) for item in value]
    if value and value not in RESERVED_VALUES and expand_path(value).exists():
        return REDACTED_PATH
    return value


def redact_local_paths(options: Any) -> dict[str, Any]:
    """Convert an `Options` instance to the dict that a model stores, which contains no local path."""
    redacted_values = {name: redact_path(value) for name, value in get_path_options(options).items()}
    return asdict(options) | redacted_values


def validate_option(condition: object, rule: str) -> None:
    """Raise `AllmError` unless `condition` is true. `rule` starts with the option's name, without dashes."""
    if not condition:
        raise AllmError(f"--{rule}.")


def parse_layer_count(encoder_layers: str) -> int | None:
    """Parse one value of `--encoder_layers`. `all` gives None."""
    if encoder_layers == "all":
        return None
    is_positive_integer = encoder_layers.isdecimal() and int(encoder_layers) > 0
    validate_option(is_positive_integer, "encoder_layers must be a number from 1, or all")
    return int(encoder_layers)


def parse_layer_counts(encoders: list[str], encoder_layers: list[str]) -> list[int | None]:
    """Parse `--encoder_layers` into one layer count per encoder. A single value applies to all `encoders`."""
    validate_option(
        len(encoder_layers) in (1, len(encoders)),
        f"encoder_layers has {len(encoder_layers)} values and --encoder has {len(encoders)}. Give one, or one for each",
    )
    layer_counts = [parse_layer_count(value) for value in encoder_layers]
    repeat_count = len(encoders) // len(encoder_layers)
    return layer_counts * repeat_count


def to_list(value: str | list[str]) -> list[str]:
    """Wrap a single string in a list. A caller or a saved model may give one for a list-valued option."""
    return [value] if isinstance(value, str) else value


def format_cli_value(value: Any) -> str:
    """Format an option's value as it is written after its flag."""
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


@dataclass
class WindowOptions:
    """The windowing, class balancing and augmentation options of a `WindowDetector`."""

    window_seconds: float = option(DEFAULT_WINDOW_SECONDS, "The length of the windows into which audio is split.")
    max_seconds: float | None = option(None, "Use only the start of each clip in training and in `allm eval`.")
    balance_classes: bool = option(True, "Oversample the windows of the minority class to match the majority class.")
    augment: list[str] = option(
        [], f"Apply one of these augmentations to each augmented window: {', '.join(AUGMENTATION_NAMES)}; or none."
    )
    augment_share: float = option(0.5, "The probability that a training window is augmented in an epoch.")
    augment_fresh: bool = option(
        True, "Sample augmentations online in each epoch. If false, each window has fixed views, which can be cached."
    )
    augment_copies: int = option(
        4,
        "The maximum number of fixed views of a window: one with the first augmentation, the rest with random others.",
    )
    rawboost_mode: int = option(5, "RawBoost's mode, 1 to 8. Its authors use 5 for ASVspoof LA and 3 for DF.")

    def __post_init__(self) -> None:
        names = ",".join(self.augment).lower().split(",")
        self.augment = [name for name in names if name not in ("", "none")]
        validate_option(
            set(self.augment) <= set(AUGMENTATION_NAMES), f"augment takes {', '.join(AUGMENTATION_NAMES)}, or none"
        )
        validate_option(0 <= self.augment_share <= 1, "augment_share must be from 0 to 1")
        validate_option(self.augment_copies >= 1, "augment_copies must be at least 1")
        validate_option(1 <= self.rawboost_mode <= 8, "rawboost_mode must be from 1 to 8")
        validate_option(
            MIN_DURATION_SECONDS <= self.window_seconds <= MAX_WINDOW_SECONDS,
            f"window_seconds must be from {MIN_DURATION_SECONDS} to {MAX_WINDOW_SECONDS}",
        )
        validate_option(
            self.max_seconds is None or self.max_seconds >= MIN_DURATION_SECONDS,
            f"max_seconds must be at least {MIN_DURATION_SECONDS}",
        )

    @property
    def windowing(self) -> Windowing:
        """The windowing that these options describe."""
        return Windowing(self.window_seconds, self.max_seconds)

    @property
    def augmentation(self) -> Augmentation:
        """The augmentation that these options describe."""
        num_views = min(self.augment_copies, len(self.augment))
        return Augmentation(tuple(self.augment), self.augment_share, self.rawboost_mode, self.augment_fresh, num_views)
