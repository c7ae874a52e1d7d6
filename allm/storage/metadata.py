"""`about.json`, which lists a model's files and its publishable provenance."""

import json
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from allm.options import get_path_options, redact_path, to_list
from allm.storage.config import DETECTOR_CONFIG_NAME, validate_file_names
from allm.utils.error_handling import wrap_errors
from allm.utils.hub import get_cache_directory, is_hub_id, split_revision

METADATA_NAME = "about.json"
MODEL_CARD_NAME = "README.md"
PRIVATE_FILE_PATTERNS = ("training.json", "training.yaml", "heard.*")  # they hold paths, file names or fingerprints
_FIELD_NAMES_BY_JSON_KEY = {
    "files": "files",
    "bases": "base_models",
    "data": "data",
    "rows": "row_counts",
    "validation": "validation",
    "shortcuts": "shortcuts",
}


@dataclass(frozen=True)
class ModelMetadata:
    """The contents of `about.json`.

    Attributes:
        files: The model's files, as POSIX paths relative to its directory.
        base_models: The revision of each base model, by Hub id. Stored under the key `bases`.
        data: The Hub id of each training dataset, or `REDACTED_PATH` for local data.
        row_counts: The number of recordings by split and label. Stored under the key `rows`.
        validation: The metrics that `Detector.calibrate` returned.
        shortcuts: One sentence for each shortcut that the audit found in the training data.
    """

    files: list[str]
    base_models: dict[str, str | None] = field(default_factory=dict)
    data: list[str] = field(default_factory=list)
    row_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)
    shortcuts: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, model_directory: Path) -> ModelMetadata:
        """Load `about.json`. If it is absent, as in a third-party model, list the files of `model_directory`.

        Raises:
            AllmError: If the file is invalid, or lists a path outside `model_directory`.
        """
        path = model_directory / METADATA_NAME
        if not path.exists():
            return cls(list_model_files(model_directory))
        with wrap_errors(f"{path} is damaged", "Copy the model again.", Exception):
            values = json.loads(path.read_bytes())
            metadata = cls(**{_FIELD_NAMES_BY_JSON_KEY.get(key, key): value for key, value in values.items()})
            validate_file_names(metadata.files)
            return metadata

    def to_json(self) -> str:
        """Serialize to the text of `about.json`."""
        values = {key: getattr(self, field_name) for key, field_name in _FIELD_NAMES_BY_JSON_KEY.items()}
        return json.dumps(values, indent=2) + "\n"

    def save(self, model_directory: Path) -> None:
        """Write `about.json`."""
        (model_directory / METADATA_NAME).write_text(self.to_json(), "utf-8")

    @property
    def public_files(self) -> list[str]:
        """The `files` that may be uploaded."""
        return [name for name in self.files if not is_private_file(name)]


def list_model_files(model_directory: Path) -> list[str]:
    """List all files but hidden ones, `detector.json` and `about.json`, as sorted relative POSIX paths."""
    paths = sorted(path.relative_to(model_directory) for path in model_directory.rglob("*") if path.is_file())
    names = [path.as_posix() for path in paths if not _is_hidden(path)]
    return [name for name in names if name not in (DETECTOR_CONFIG_NAME, METADATA_NAME)]


def get_base_model_revisions(options: Any) -> dict[str, str | None]:
    """Return the cached commit hash of each Hub model in the path fields of `options`, or None if it is unknown."""
    revisions = {}
    for value in get_path_options(options).values():
        for name in to_list(value or []):
            if name and is_hub_id(name) and redact_path(name) == name:
                repo_id, revision = split_revision(name)
                revisions[repo_id] = _read_cached_revision(repo_id, revision)
    return revisions


def _read_cached_revision(repo_id: str, revision: str | None) -> str | None:
    ref_path = get_cache_directory(repo_id) / "refs" / (revision or "main")
    return ref_path.read_text("utf-8").strip() if ref_path.is_file() else revision


def is_private_file(name: str) -> bool:
    """Return whether the file at the relative path `name` must never be uploaded."""
    return any(fnmatch(Path(name).name, pattern) for pattern in PRIVATE_FILE_PATTERNS)


def _is_hidden(relative_path: Path) -> bool:
    return any(part.startswith(".") for part in relative_path.parts)
