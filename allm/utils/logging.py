"""The package's logger and progress bars. Both write to stderr, so stdout holds only results."""

import logging
from collections.abc import Iterable

lazy from tqdm.auto import tqdm

logger = logging.getLogger("allm")


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Wrap `items` in a progress bar that appears after one second, and only if stderr is a terminal."""
    return tqdm(items, description, total, leave=False, disable=None, delay=1, unit="")
