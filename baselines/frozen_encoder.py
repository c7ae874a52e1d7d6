"""Serialization and output caching for pretrained encoders whose weights are never updated."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

from allm.storage.feature_cache import FeatureCache, compute_weights_digest, create_cache_root, get_code_dependencies
from allm.utils.error_handling import wrap_model_read_errors

CONFIG_FILE_NAME = "encoder.json"
WEIGHTS_FILE_NAME = "encoder.safetensors"


def save_frozen_encoder(model_directory: Path, family: str, encoder: nn.Module) -> None:
    """Write `family`, `encoder.settings` and the encoder's weights to `model_directory`."""
    config = {"family": family, "settings": encoder.settings}
    (model_directory / CONFIG_FILE_NAME).write_text(json.dumps(config, indent=2), "utf-8")
    state_dict = {name: tensor.contiguous() for name, tensor in encoder.state_dict().items()}
    save_file(state_dict, model_directory / WEIGHTS_FILE_NAME)


def load_frozen_encoder[M: nn.Module](model_directory: Path, build_module: Callable[[str, dict[str, Any]], M]) -> M:
    """Load the encoder that `save_frozen_encoder` wrote, in evaluation mode.

    Args:
        model_directory: The directory that contains the encoder's files.
        build_module: Constructs an untrained module from the saved family and settings.

    Raises:
        AllmError: If a file is missing or corrupt.
    """
    with wrap_model_read_errors(model_directory):
        config = json.loads((model_directory / CONFIG_FILE_NAME).read_text(encoding="utf-8"))
        encoder = build_module(config["family"], config["settings"])
        encoder.load_state_dict(load_file(model_directory / WEIGHTS_FILE_NAME))
    return encoder.eval()


def create_output_cache(cache_dir: str | None, name: str, encoder: nn.Module, *key_parts: object) -> FeatureCache:
    """Create a cache keyed by the encoder's weights, its source code and `key_parts`.

    Call this before `encoder` is optimized for inference: it must still be on CPU in float32.
    """
    cache_root = create_cache_root(cache_dir)
    return FeatureCache(cache_root, name, compute_weights_digest(encoder), *get_code_dependencies(encoder), *key_parts)
