"""Resolution of a path or Hub id to a local model directory."""

import json
import os
from pathlib import Path

lazy from huggingface_hub import snapshot_download
lazy from huggingface_hub.utils import disable_progress_bars
lazy from transformers.models.auto.modeling_auto import MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES

from allm.errors import AllmError
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.utils.atomic import STAGING_NAME
from allm.utils.error_handling import wrap_errors
from allm.utils.hub import is_hub_id, split_revision, wrap_hub_errors
from allm.utils.paths import expand_path

MODEL_HINT = (
    "MODEL is the --output_dir of a finished training run, or the Hub id of an allm model or an audio classifier. "
    "To get one, run `allm train`, which writes a demo model to runs/demo, or `allm train --data DIRECTORY`."
)


def resolve_model_directory(model: str | os.PathLike[str]) -> Path:
    """Return the local directory of an allm model or a transformers audio classifier.

    Args:
        model: A path, or else a Hub id with an optional `@revision`. One commit of a Hub model is downloaded to the
            Hugging Face cache.

    Raises:
        AllmError: If `model` cannot be found or downloaded, is an unfinished training run, or is another kind of model.
    """
    name = os.fspath(model)
    directory = expand_path(model)
    if not directory.exists() and is_hub_id(name):
        repo_id, revision = split_revision(name)
        with wrap_hub_errors(f"Cannot load the model {name}", MODEL_HINT, repo_id):
            directory = _download_model(repo_id, revision)
    if directory.is_file():
        raise AllmError(f"{name} is a file, but MODEL must be a directory or a Hub id. {MODEL_HINT}")
    if not directory.exists():
        raise AllmError(f"There is no model at {name}. {MODEL_HINT}")
    if (directory / DETECTOR_CONFIG_NAME).is_file():
        return directory
    if (directory / STAGING_NAME).is_dir():
        raise AllmError(
            f"{name} holds an unfinished training run. If it has stopped, repeat its command "
            "with --resume_from_checkpoint auto."
        )
    _check_audio_classifier(name, directory)
    return directory


def _download_model(repo_id: str, revision: str | None) -> Path:
    """Download and validate the config files first, so that the weights of an unusable model are not downloaded."""
    config_names = [DETECTOR_CONFIG_NAME, "config.json"]
    with disable_progress_bars():
        directory = Path(snapshot_download(repo_id, revision=revision, allow_patterns=config_names))
    commit_hash = directory.name
    if (directory / DETECTOR_CONFIG_NAME).exists():
        DetectorConfig.load(directory)
        return Path(snapshot_download(repo_id, revision=commit_hash))

    _check_audio_classifier(repo_id, directory)
    # Classifier repositories often hold their weights in two formats, and training checkpoints in subdirectories.
    patterns = ["*.json", "model*.safetensors"]
    snapshot_download(repo_id, revision=commit_hash, allow_patterns=patterns, ignore_patterns="*/*")
    if not any(directory.glob("*.safetensors")):
        snapshot_download(repo_id, revision=commit_hash, allow_patterns="pytorch_model*.bin")
    return directory


def _check_audio_classifier(name: str, directory: Path) -> None:
    config_path = directory / "config.json"
    if config_path.is_file():
        with wrap_errors(f"{config_path} is damaged", "Copy the model again.", Exception):
            config = json.loads(config_path.read_bytes())
            class_name = MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES.get(config.get("model_type"))
            if class_name in (config.get("architectures") or ()):
                return
    raise AllmError(
        f"{name} is not a model: it has no {DETECTOR_CONFIG_NAME}, and is no transformers audio classifier. "
        f"{MODEL_HINT}"
    )
