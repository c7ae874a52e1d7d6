"""Lookup of detector classes by entry point, and loading of saved detectors."""

import os
from importlib.metadata import entry_points
from pathlib import Path

from allm.detector import Detector
from allm.errors import AllmError
from allm.storage.config import DetectorConfig
from allm.storage.integrity import verify_model_files
from allm.storage.resolve import resolve_model_directory

ENTRY_POINT_GROUP = "allm.detectors"


def get_detector_class(detector_type: str) -> type[Detector]:
    """Import the class that any installed package registers as `detector_type` in the group `allm.detectors`.

    Raises:
        AllmError: If no installed package registers `detector_type`.
    """
    registry = entry_points(group=ENTRY_POINT_GROUP)
    if detector_type not in registry.names:
        installed_types = ", ".join(sorted(registry.names))
        raise AllmError(f"There is no detector called {detector_type!r}. Installed: {installed_types}.")
    return registry[detector_type].load()


def load_detector(
    model: str | os.PathLike[str], device: str = "auto", dtype: str = "auto", fake_label: str | None = None
) -> Detector:
    """Load the detector in a model directory or Hub repository. `allm.load` documents the parameters."""
    model_directory = resolve_model_directory(model)
    config = DetectorConfig.load(model_directory, fake_label)
    with verify_model_files(model_directory, config):
        return restore_detector(model_directory, config, device, dtype)


def restore_detector(model_directory: Path, config: DetectorConfig, device: str, dtype: str) -> Detector:
    """Load the detector in a local directory, whose files the caller verifies."""
    detector_class = get_detector_class(config.detector_type)
    return detector_class(model_directory, config, device, dtype)
