"""Names and digests that identify a served model. They are equal for every copy of it, and contain no local path."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from allm.app.conversations import supports_conversations
from allm.detector import Detector
from allm.storage.config import DETECTOR_CONFIG_NAME
from allm.storage.metadata import ModelMetadata
from allm.utils.error_handling import wrap_errors
from allm.utils.paths import expand_path


def assign_model_names(models: Sequence[str]) -> list[str]:
    """Return a unique name for each model: its directory's base name or its Hub id, with a suffix if it repeats."""
    names: list[str] = []
    for model in models:
        path = expand_path(model)
        base_name = path.resolve().name if path.exists() else model
        name = base_name
        suffix = 2
        while name in names:
            name = f"{base_name}-{suffix}"
            suffix += 1
        names.append(name)
    return names


def get_model_identity(name: str, detector: Detector) -> dict[str, Any]:
    """Return the `GET /models` entry of `detector`, which is served as `name`."""
    return {
        "name": name,
        "kind": detector.config.detector_type,
        "finds": detector.task.name,
        "chat": supports_conversations(detector),
        "sha256": compute_model_digest(detector),
        "allm": version("allm"),
    }


def compute_model_digest(detector: Detector) -> str:
    """Return the SHA-256 of the `sha256sum` output for the model's public files and `detector.json`, sorted by name."""
    metadata = ModelMetadata.load(detector.folder)
    lines = []
    for file_name in sorted({*metadata.public_files, DETECTOR_CONFIG_NAME}):
        path = detector.folder / file_name
        if path.exists():
            with wrap_errors(f"Cannot read {path}", "Check its permissions.", OSError), path.open("rb") as file:
                file_digest = hashlib.file_digest(file, "sha256").hexdigest()
            lines.append(f"{file_digest}  {file_name}\n")
        elif file_name == DETECTOR_CONFIG_NAME:
            # A third-party classifier has no detector.json, but its scores depend on --fake_label.
            lines.append(f"{detector.config.options}\n")
    return hashlib.sha256("".join(lines).encode()).hexdigest()
