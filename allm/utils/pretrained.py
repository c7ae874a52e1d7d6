"""Loading of pretrained base models, without remote code and without missing weights."""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from allm.errors import AllmError
from allm.utils.formatting import format_truncated_list
from allm.utils.hub import wrap_hub_errors

_NON_PORTABLE_CONFIG_KEYS = ("_name_or_path", "auto_map", "dtype")
_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"


def wrap_download_errors(flag: str, name: str) -> AbstractContextManager[None]:
    """Report any exception as a failure to load the base model `name`, which the user gave with `flag`."""
    hint = f"Give {flag} a Hub id, or a directory that holds a complete model."
    return wrap_hub_errors(f"Cannot load {flag} {name}", hint, name)


def load_model_json(name: str, filename: str) -> dict[str, Any]:
    """Load a JSON file of the Hub model or directory `name`. Return an empty dict if the model has no such file.

    A failed download raises, since treating the file as absent would silently change a setting.
    """
    path = Path(name, filename)
    if not Path(name).is_dir():
        try:
            path = Path(hf_hub_download(name, filename))
        except RemoteEntryNotFoundError:
            return {}
        except LocalEntryNotFoundError:
            # Offline, this raises if the model is not cached, or if its cached file listing includes `filename`.
            snapshot_directory = snapshot_download(name, allow_patterns=filename, local_files_only=True)
            path = Path(snapshot_directory, filename)
    return json.loads(path.read_bytes()) if path.is_file() else {}


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Hide transformers' progress bars and warnings, which report intentionally dropped decoders and layers."""
    original_verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    original_hook = transformers.logging.set_tqdm_hook(_create_disabled_progress_bar)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(original_hook)
        transformers.logging.set_verbosity(original_verbosity)


def _create_disabled_progress_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **{**kwargs, "disable": True})


def load_pretrained_strict(model_class: type[Any], name: str | Path, **kwargs: Any) -> Any:
    """Call `model_class.from_pretrained(name, **kwargs)` with `trust_remote_code=False`.

    Raises:
        AllmError: If the checkpoint lacks a weight, which transformers would initialize randomly.
    """
    with suppress_transformers_logging(), _disable_safetensors_conversion():
        model, loading_info = model_class.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **kwargs
        )
    check_missing_keys(name, loading_info["missing_keys"])
    return model


@contextmanager
def _disable_safetensors_conversion() -> Iterator[None]:
    """Stop transformers from downloading a `pytorch_model.bin` again as safetensors. It has no argument for this."""
    original_value = os.environ.get(_CONVERSION_VARIABLE)
    os.environ[_CONVERSION_VARIABLE] = "1"
    try:
        yield
    finally:
        if original_value is None:
            del os.environ[_CONVERSION_VARIABLE]
        else:
            os.environ[_CONVERSION_VARIABLE] = original_value


def check_missing_keys(name: str | Path, missing_keys: Collection[str]) -> None:
    """Raise `AllmError` if the checkpoint `name` has any `missing_keys`."""
    if missing_keys:
        key_list = format_truncated_list(sorted(missing_keys), max_count=3)
        raise AllmError(f"{name} lacks the weights {key_list}. Use a complete checkpoint.")


def serialize_config(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    """Convert a base model's config to a JSON dict without its source path, remote code references or dtype."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in settings.items() if key not in _NON_PORTABLE_CONFIG_KEYS}
