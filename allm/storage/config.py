"""`detector.json`, which identifies a complete model directory."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any

from allm.errors import AllmError
from allm.scoring.calibration import Calibration
from allm.utils.atomic import write_text_atomically
from allm.utils.error_handling import wrap_errors

DETECTOR_CONFIG_NAME = "detector.json"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class DetectorConfig:
    """The contents of `detector.json`.

    Attributes:
        detector_type: The detector's entry-point name, stored under the key `kind`.
        options: The fields of the detector's `Options`, with local paths redacted.
        calibration: The map from raw scores to log likelihood ratios.
        demo: Whether the model was trained on the bundled demo dataset.
        checksums: The XXH3-128 hex digest of each public file, by relative POSIX path. They bind the calibration to the
            weights. None for format 1, and for a model that is not yet committed.
    """

    detector_type: str
    options: dict[str, Any]
    calibration: Calibration = field(default_factory=Calibration)
    demo: bool = False
    checksums: dict[str, str] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def load(cls, model_directory: Path, fake_label: str | None = None) -> DetectorConfig:
        """Load the config of a directory that `resolve_model_directory` returned.

        A transformers classifier has no `detector.json`, and gets an uncalibrated config with `fake_label`.

        Raises:
            AllmError: If the file is invalid, or its format version is above `FORMAT_VERSION`.
        """
        path = model_directory / DETECTOR_CONFIG_NAME
        if not path.exists():
            return cls("classifier", {"fake_label": fake_label})
        with wrap_errors(f"{path} is damaged", "Copy the model again.", Exception):
            values = json.loads(path.read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                raise AllmError(
                    f"{model_directory} has format version {values['format_version']}, and this allm reads up to "
                    f"{FORMAT_VERSION}. Upgrade allm."
                )
            calibration = _parse_calibration(values["calibration"])
            if not isinstance(values["demo"], bool):
                raise ValueError("demo is neither true nor false")
            checksums = dict(values["checksums"]) if "checksums" in values else None
            validate_file_names(checksums or ())
            return cls(str(values["kind"]), dict(values["options"]), calibration, values["demo"], checksums)

    def save(self, model_directory: Path) -> None:
        """Write `detector.json` atomically, which marks `model_directory` as a complete model."""
        values = {
            "format_version": FORMAT_VERSION,
            "kind": self.detector_type,
            "options": self.options,
            "calibration": asdict(self.calibration),
            "demo": self.demo,
        }
        if self.checksums is not None:
            values["checksums"] = self.checksums
        write_text_atomically(model_directory / DETECTOR_CONFIG_NAME, json.dumps(values, indent=2) + "\n")


def validate_file_names(names: Iterable[str]) -> None:
    """Raise `ValueError` unless each of `names` is a relative path inside the model directory."""
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise ValueError("it names a file outside the model directory")


def _parse_calibration(values: dict[str, Any]) -> Calibration:
    calibration = Calibration(**values)
    if not all(map(math.isfinite, astuple(calibration))):
        raise ValueError("its calibration holds a value that is not a finite number")
    if not {"scale", "offset", "threshold"} <= values.keys() or calibration.scale <= 0:
        raise ValueError("its calibration needs an offset, a threshold and a scale above 0")
    return calibration
