"""An append-only cache of predictions, which lets an interrupted run resume and several processes share the work.

The cache directory is keyed by a hash of the model files, the settings and the source code. Each prediction is keyed
by a hash of its trial's id and audio. Any change therefore causes a cache miss. Each process appends to its own file.
"""

import inspect
import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import allm
from allm.audio import Audio
from allm.data.rows import Trial
from allm.detector import Detector
from allm.eval.prediction import Prediction
from allm.prompts import PROMPTS_DIRECTORY
from allm.storage.metadata import ModelMetadata

CACHE_DIRECTORY_NAME = ".progress"
OUTPUT_FILE_PATTERNS = (
    "metrics.json",
    "report.html",
    "results.md",
    "results.tex",
    "*.scores.tsv",
    "*.official*",
    "*.rationales.jsonl",
    "*.replies.jsonl",
)
SCORING_LIBRARIES = ("allm", "av", "numpy", "opensmile", "soxr", "torch", "transformers")


class PredictionCache:
    """The cached predictions of one evaluation task.

    Args:
        output_directory: The evaluation's output directory.
        key_parts: Every value that can affect a prediction, other than the trial.
    """

    def __init__(self, output_directory: Path, key_parts: list[Any]) -> None:
        self.directory = output_directory / CACHE_DIRECTORY_NAME / _compute_digest(key_parts)

    def load_completed_keys(self) -> set[str]:
        """Return the trial keys that need no inference. Failed trials are retried, since an error can be transient."""
        return {key for key, prediction in self._iter_entries() if prediction.verdict != "error"}

    def load_predictions(self, keys: list[str]) -> list[Prediction] | None:
        """Return the prediction for each of `keys`, or None if any is missing. A success supersedes an error."""
        predictions_by_key: dict[str, Prediction | None] = dict.fromkeys(keys)
        for key, prediction in self._iter_entries():
            if key in predictions_by_key and (predictions_by_key[key] is None or prediction.verdict != "error"):
                predictions_by_key[key] = prediction
        predictions = [prediction for prediction in map(predictions_by_key.get, keys) if prediction is not None]
        return predictions if len(predictions) == len(keys) else None

    @contextmanager
    def open_writer(self) -> Iterator[Callable[[str, Prediction], None]]:
        """Create a line-buffered cache file, and yield a function that appends a trial key and its prediction."""
        self.directory.mkdir(parents=True, exist_ok=True)
        path = self.directory / f"{uuid.uuid4().hex}.jsonl"
        with path.open("w", encoding="ascii", buffering=1) as file:

            def append_prediction(key: str, prediction: Prediction) -> None:
                file.write(json.dumps([key, *prediction]) + "\n")

            yield append_prediction

    def _iter_entries(self) -> Iterator[tuple[str, Prediction]]:
        # Most clips have identical warnings, so equal lists are interned to save memory.
        interned_warnings: dict[tuple[str, ...], list[str]] = {}
        for path in sorted(self.directory.glob("*.jsonl")):
            with path.open("rb") as file:
                for line in file:
                    try:
                        key, score, verdict, note, subtype, warnings, *other_fields = json.loads(line)
                    except ValueError:  # a killed process leaves a truncated last line
                        continue
                    warnings = interned_warnings.setdefault(tuple(warnings), warnings)
                    yield key, Prediction(score, verdict, note, subtype, warnings, *other_fields)


def compute_model_key(detector: Detector) -> str:
    """Hash the files and configuration of `detector`, the source code, and the versions of `SCORING_LIBRARIES`."""
    # Users write reports into model directories, and a directory without `about.json` lists all of its files.
    file_names = [name for name in ModelMetadata.load(detector.folder).files if not _is_evaluation_output(name)]
    file_identities = [_get_identity(detector.folder.resolve() / name) for name in file_names]

    source_paths = [
        *Path(allm.__file__).parent.rglob("*.py"),
        *Path(inspect.getfile(type(detector))).parent.glob("*.py"),
        *Path(__file__).parent.glob("*.py"),
        *PROMPTS_DIRECTORY.glob("*/*.yaml"),  # rationale templates and held-out questions
    ]
    source_digests = [_get_identity(path.read_bytes()) for path in sorted(source_paths)]

    versions: list[str] = []
    for library in SCORING_LIBRARIES:  # `distributions` is empty for a library that is not installed
        versions.extend(distribution.version for distribution in distributions(name=library))
    return _compute_digest([file_identities, detector.config, source_digests, versions])


def compute_trial_key(trial: Trial) -> str:
    """Hash the id, audio and conversation of `trial`. A file is identified by its path, size and timestamps."""
    return _compute_digest([trial.id, _get_identity(trial.audio), trial.row.get("messages")])


def _is_evaluation_output(file_name: str) -> bool:
    return any(fnmatch(Path(file_name).name, pattern) for pattern in OUTPUT_FILE_PATTERNS)


def _get_identity(value: Any) -> Any:
    """Return a compact value whose `repr` changes whenever the content of `value` changes."""
    if isinstance(value, Audio):
        return [_get_identity(field_value) for field_value in vars(value).values()]
    if isinstance(value, Path):
        try:
            status = value.stat()
        except OSError, ValueError:
            return str(value)
        # Copying a file can preserve its size and mtime, but never its ctime.
        return str(value), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if isinstance(value, tuple):
        return [_get_identity(element) for element in value]
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, _get_identity(value.tobytes())
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    return value


def _compute_digest(parts: list[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())
