"""List checkpoints, and distinguish complete ones from partially written or partially copied ones."""

import shutil
from pathlib import Path

from allm.utils.atomic import STAGING_NAME, fsync_directory, write_text_atomically

COMPLETION_MARKER_NAME = "whole"  # written last; contains the total size of the checkpoint in bytes
STAGED_IDENTITY_NAME = ".run.yaml"  # the `RunIdentity` in the staging directory; hidden files are not model files
CHECKPOINT_IDENTITY_NAME = "run.yaml"  # its copy in each checkpoint


def list_checkpoints(output_directory: Path) -> list[Path]:
    """List the `checkpoint-STEP` directories, complete or not, in order of step."""
    step_by_path = {}
    for path in output_directory.glob("checkpoint-*"):
        step = path.name.split("-")[1]
        if step.isdecimal():
            step_by_path[path] = int(step)
    return sorted(step_by_path, key=step_by_path.__getitem__)


def copy_run_identity(checkpoint: Path) -> None:
    """Copy the staged `RunIdentity` to `checkpoint`. A trainer that runs outside a `RunDirectory` has none."""
    staged_path = checkpoint.parent / STAGING_NAME / STAGED_IDENTITY_NAME
    if staged_path.exists():
        shutil.copyfile(staged_path, checkpoint / CHECKPOINT_IDENTITY_NAME)


def mark_checkpoint_complete(checkpoint: Path) -> None:
    """Flush `checkpoint` to disk, and then write its completion marker."""
    fsync_directory(checkpoint)
    write_text_atomically(checkpoint / COMPLETION_MARKER_NAME, str(_compute_size_bytes(checkpoint)))


def is_checkpoint_complete(checkpoint: Path) -> bool:
    """Return whether `checkpoint` has a completion marker and at least the size that the marker records."""
    marker = checkpoint / COMPLETION_MARKER_NAME
    return marker.exists() and _compute_size_bytes(checkpoint) >= int(marker.read_bytes() or 0)


def _compute_size_bytes(checkpoint: Path) -> int:
    paths = checkpoint.rglob("[!.]*")
    return sum(path.stat().st_size for path in paths if path.is_file() and path.name != COMPLETION_MARKER_NAME)
