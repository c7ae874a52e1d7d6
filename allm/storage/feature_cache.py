"""A disk cache of window features, shared between epochs and runs.

The key of an entry is a hash of the samples and of everything that computed the features, so a changed file, setting or
library causes a cache miss. Entries are written atomically, so concurrent jobs can share a cache. The
modification time of an entry is its last use, by which `CacheBudget` evicts.
"""

import inspect
import io
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash
from huggingface_hub.constants import HF_HOME
lazy from torch import nn

from allm.options import REDACTED_PATH
from allm.storage.cache_budget import CacheBudget
from allm.utils.atomic import write_atomically
from allm.utils.error_handling import wrap_errors
from allm.utils.paths import expand_path

_VERSIONED_LIBRARIES = ("torch", "transformers")


def create_cache_root(cache_dir: str | None) -> Path:
    """Create and return `cache_dir`, or `$HF_HOME/allm` if it is unset or redacted."""
    root = expand_path(cache_dir) if cache_dir and cache_dir != REDACTED_PATH else Path(HF_HOME) / "allm"
    with wrap_errors(f"Cannot create the cache {root}", "Set --cache_dir.", OSError):
        root.mkdir(parents=True, exist_ok=True)
    return root


def compute_weights_digest(encoder: nn.Module) -> str:
    """Return the xxh3 digest of `encoder.settings` and its state dict. `encoder` must be on the CPU in float32."""
    digest = xxhash.xxh3_128(repr(encoder.settings).encode())
    for tensor in encoder.state_dict().values():
        digest.update(tensor.contiguous().numpy())  # type: ignore[arg-type,unused-ignore]
    return digest.hexdigest()


def get_code_dependencies(module: nn.Module) -> list[object]:
    """Return the `FeatureCache` key parts that identify the code of `module`.

    They are the classes of its submodules, with library versions in place of the classes of torch and transformers.
    """
    classes: list[type] = []
    for submodule in module.modules():
        classes += type(submodule).__mro__
    source_classes = [module_class for module_class in dict.fromkeys(classes) if not _is_library_class(module_class)]
    return [*source_classes, *map(version, _VERSIONED_LIBRARIES)]


def _is_library_class(module_class: type) -> bool:
    package, _, _ = module_class.__module__.partition(".")
    return package in _VERSIONED_LIBRARIES or package in sys.stdlib_module_names


def _serialize_key_part(key_part: object) -> str:
    if callable(key_part):
        return inspect.getsource(inspect.getmodule(key_part))  # type: ignore[arg-type]
    return repr(key_part)


class FeatureCache:
    """The cached arrays of one feature extractor, keyed by waveform.

    Args:
        root: The directory that `create_cache_root` returned.
        name: The prefix of this cache's subdirectory.
        *key_parts: Everything else that determines the features. For a class or function, the source text of its module
            is hashed; for any other value, its `repr`.
    """

    def __init__(self, root: Path, name: str, *key_parts: object) -> None:
        key = "\0".join(map(_serialize_key_part, key_parts))
        self.directory = root / f"{name}-{xxhash.xxh3_64_hexdigest(key.encode())}"
        self._budget = CacheBudget(root)

    def get(self, waveform: np.ndarray) -> np.ndarray | None:
        """Return the features of `waveform`, or None on a cache miss."""
        path = self._get_entry_path(waveform)
        try:
            features = np.load(path, allow_pickle=False)
        except OSError, ValueError, EOFError:  # absent, or truncated by a power failure
            return None
        with suppress(OSError):  # the cache may be read-only
            os.utime(path)
        return features

    def put(self, waveform: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Store the `features` of `waveform` if they fit within the cache's size limit, and return them."""
        path = self._get_entry_path(waveform)
        buffer = io.BytesIO()
        np.save(buffer, features, allow_pickle=False)  # saving directly to a file can fail silently on a full disk
        message = f"Cannot write to the cache {self.directory}"
        with wrap_errors(message, "Free some space, or set --cache_dir.", OSError):
            if not self._budget.allocate(buffer.tell()):
                return features
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(buffer.getbuffer())
        return features

    def get_or_compute(
        self, compute_batch: Callable[[list[np.ndarray]], Iterable[np.ndarray]], waveforms: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return the features of each waveform. All misses are computed in one call of `compute_batch`, and stored."""
        entries = [self.get(waveform) for waveform in waveforms]
        missing_waveforms = [waveform for waveform, entry in zip(waveforms, entries, strict=True) if entry is None]
        computed_features = iter(compute_batch(missing_waveforms) if missing_waveforms else ())
        features = []
        for waveform, entry in zip(waveforms, entries, strict=True):
            if entry is None:
                entry = self.put(waveform, next(computed_features))
            features.append(entry)
        return features

    def _get_entry_path(self, waveform: np.ndarray) -> Path:
        digest = xxhash.xxh3_128_hexdigest(np.ascontiguousarray(waveform).data)
        return self.directory / digest[:2] / f"{digest}.npy"
