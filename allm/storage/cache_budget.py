"""The size limit of the feature cache, and the eviction of its least recently used entries."""

import math
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from allm.utils.logging import logger

MAX_CACHE_BYTES = 50 * 10**9
MAX_DISK_FRACTION = 0.5  # of the space that would be free without the cache
ALLOCATION_FRACTION = 0.05  # of the limit; bounds what each concurrent writer can add between two scans
BLOCK_BYTES = 4096
# Only files that match this are evicted, because `--cache_dir` may contain others.
ENTRY_PATTERN = f"*-{'[0-9a-f]' * 16}/??/{'[0-9a-f]' * 32}.npy"

_allocation_lock = threading.Lock()  # not an attribute, because data loader workers receive pickled caches


class _Entry(NamedTuple):
    last_use_time: float
    size_bytes: int
    path: Path


class CacheBudget:
    """Grants disk space for new entries under `root`, evicting entries that were last used before its creation.

    Newer entries are not evicted: with more data than fits, each would be deleted before the next epoch reads it.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._creation_time = time.time()
        self._available_bytes = 0
        self._is_full = False

    def allocate(self, size_bytes: int) -> bool:
        """Reserve space for a file of `size_bytes`, and return whether it may be written."""
        size_bytes = _round_to_blocks(size_bytes)
        with _allocation_lock:
            if self._available_bytes < size_bytes and not self._is_full:
                self._available_bytes = self._evict_entries(size_bytes)
                self._is_full = self._available_bytes < size_bytes
                if self._is_full:
                    logger.warning("The cache %s is at its size limit, so further features are recomputed.", self.root)
            if self._is_full:
                return False
            self._available_bytes -= size_bytes
            return True

    def _evict_entries(self, min_bytes: int) -> int:
        """Evict entries until the next allocation fits within the limit, and return its size."""
        entries = _list_entries(self.root)
        used_bytes = sum(entry.size_bytes for entry in entries)
        limit_bytes = _compute_limit(self.root, used_bytes)
        allocation_bytes = max(min_bytes, int(ALLOCATION_FRACTION * limit_bytes))
        for entry in sorted(entries):
            if used_bytes + allocation_bytes <= limit_bytes or entry.last_use_time >= self._creation_time:
                break
            with suppress(OSError):  # another user's entry in a shared cache
                entry.path.unlink(missing_ok=True)
                used_bytes -= entry.size_bytes
        return min(allocation_bytes, limit_bytes - used_bytes)


def compute_cache_limit(root: Path) -> int:
    """Return the bytes that the cache in `root` may occupy, given the free disk space."""
    return _compute_limit(root, sum(entry.size_bytes for entry in _list_entries(root)))


def _compute_limit(root: Path, used_bytes: int) -> int:
    return min(MAX_CACHE_BYTES, int(MAX_DISK_FRACTION * (shutil.disk_usage(root).free + used_bytes)))


def _list_entries(root: Path) -> list[_Entry]:
    entries = []
    for path in root.glob(ENTRY_PATTERN):
        with suppress(FileNotFoundError):  # another process evicted it
            status = path.stat()
            entries.append(_Entry(status.st_mtime, _round_to_blocks(status.st_size), path))
    return entries


def _round_to_blocks(size_bytes: int) -> int:
    return math.ceil(size_bytes / BLOCK_BYTES) * BLOCK_BYTES
