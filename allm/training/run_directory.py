"""Manage the output directory of a training run: start, lock, resume and commit.

A checkpoint is valid once it contains its completion marker, and the directory is a model once it contains
`detector.json`. Both files are written last, so a run can be killed at any moment.
"""

import errno
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

import yaml

from allm.errors import AllmError
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.storage.staging import (
    COMMIT_MARKER_NAME,
    LOCK_NAME,
    check_no_existing_model,
    check_no_overwrite,
    commit_model_directory,
    list_staged_paths,
)
from allm.training.arguments import TrainingConfig
from allm.training.checkpoints import (
    CHECKPOINT_IDENTITY_NAME,
    STAGED_IDENTITY_NAME,
    is_checkpoint_complete,
    list_checkpoints,
)
from allm.training.data_validation import InspectedRows
from allm.training.error_handling import RESUME_INSTRUCTION, wrap_training_errors
from allm.training.resume_validation import RunIdentity, check_unchanged_options
from allm.utils.atomic import (
    STAGING_NAME,
    create_output_directory,
    remove_paths,
    wrap_write_errors,
    write_text_atomically,
)
from allm.utils.distributed import wait_for_all_processes
from allm.utils.error_handling import wrap_errors
from allm.utils.logging import logger

TRAINING_CONFIG_NAME = "training.yaml"
OVERWRITE_HINT = f"Move it, and {RESUME_INSTRUCTION}."


class RunDirectory:
    """A context manager around one training run in `--output_dir`. Every process of a distributed run enters it.

    Entering resolves `--resume_from_checkpoint`, rejects a directory whose contents the run would overwrite, and
    verifies write access to the Hub if `--push_to_hub` is set. Inside the context, external failures such as a full
    disk become `AllmError`. After a failure, only `training.yaml` and the complete checkpoints remain. After the model
    is committed, the checkpoints are removed, unless `--save_total_limit` is set.

    Args:
        config: The result of `parse_training_arguments`.

    Attributes:
        output_directory: The directory that becomes the model.
        staging_directory: Where to save the model's files. `commit_model` moves them to `output_directory`.
        is_finished: Whether `--resume_from_checkpoint auto` found this run complete, so that nothing is left to train.
        resume_checkpoint: The checkpoint to pass to `Trainer.train`, or None to start from the first step.
        start_time: The `time.perf_counter` value at which staging started.
        report: Entries for `training.json`, collected during the run.
    """

    def __init__(self, config: TrainingConfig) -> None:
        self.config = config
        self.output_directory = Path(config.training_args.output_dir)
        self.staging_directory = self.output_directory / STAGING_NAME
        self.is_finished = False
        self.resume_checkpoint: str | None = None
        self.start_time = time.perf_counter()
        self.report: dict[str, Any] = {}
        self._saved_config_path = self.output_directory / TRAINING_CONFIG_NAME
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        args = self.config.training_args
        if args.resume_from_checkpoint == "auto" and self._has_model() and self._saved_config_path.exists():
            self._validate_saved_config()
            self.is_finished = True
            logger.info("%s is already finished.", self.output_directory)
            if self.config.is_main_process:
                self.remove_temporary_files()
            return self
        self.resume_checkpoint = self.find_resume_checkpoint(args.resume_from_checkpoint)
        args.resume_from_checkpoint = self.resume_checkpoint  # `Detector.fit` receives only `args`
        if self.config.hub_repository and self.config.is_main_process:
            self.config.hub_repository.create()  # fails before training if the token has no write access
        self._exit_stack.enter_context(wrap_training_errors(self.output_directory))
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._exit_stack.__exit__(error_type, error, traceback)

    def find_resume_checkpoint(self, requested_checkpoint: str | None) -> str | None:
        """Return the checkpoint to resume from, or None to start from the first step.

        Args:
            requested_checkpoint: A checkpoint path, "auto" for the last complete checkpoint, or None for a new run.

        Raises:
            AllmError: The run would overwrite a model, another run or a user's file; its options differ from those of
                the interrupted run; or `requested_checkpoint` is incomplete.
        """
        resumes_commit = requested_checkpoint and (self.staging_directory / COMMIT_MARKER_NAME).exists()
        if self._has_model() or not resumes_commit:
            check_no_existing_model(self.output_directory)
        if not self.staging_directory.exists():
            check_no_overwrite(self.output_directory, [TRAINING_CONFIG_NAME], OVERWRITE_HINT)

        checkpoints = list_checkpoints(self.output_directory)
        is_resumable = self.staging_directory.exists() and self._saved_config_path.exists()
        if checkpoints and not (is_resumable and requested_checkpoint):
            action = "Resume it with --resume_from_checkpoint auto, or choose" if is_resumable else "Choose"
            raise AllmError(f"{self.output_directory} contains an unfinished run. {action} another --output_dir.")
        complete_checkpoints = list(filter(is_checkpoint_complete, checkpoints))
        if complete_checkpoints:
            self._validate_saved_config()

        if requested_checkpoint is None or requested_checkpoint == "auto":
            return str(complete_checkpoints[-1]) if complete_checkpoints else None
        if not is_checkpoint_complete(Path(requested_checkpoint)):
            raise AllmError(f"{requested_checkpoint} is not a complete checkpoint. Use --resume_from_checkpoint auto.")
        return requested_checkpoint

    def start_staging(self) -> None:
        """Create and lock `staging_directory`, and write `training.yaml`. Every process must call this.

        Raises:
            AllmError: Another run holds the lock, or the directory is not writable.
        """
        wait_for_all_processes()  # every process must inspect the directory before the main process modifies it
        if self.config.is_main_process:
            self._exit_stack.enter_context(self._hold_staging_directory())
        self.start_time = time.perf_counter()

    def register_data(self, splits: Mapping[str, InspectedRows]) -> None:
        """Record the final `splits` and the options for new checkpoints, and compare them with `resume_checkpoint`.

        Raises:
            AllmError: `resume_checkpoint` was trained with other data, options or number of processes.
        """
        identity = RunIdentity.from_data(self.config, splits)
        if self.resume_checkpoint:
            identity.check_matches_saved(Path(self.resume_checkpoint, CHECKPOINT_IDENTITY_NAME))
            logger.info("Resuming from %s.", self.resume_checkpoint)
        if self.config.is_main_process:
            identity.save(self.staging_directory / STAGED_IDENTITY_NAME)

    def commit_model(self, detector_config: DetectorConfig) -> None:
        """Move the staged files to `output_directory`, with `detector_config` as the last one."""
        remove_paths(self.staging_directory / STAGED_IDENTITY_NAME)
        commit_model_directory(self.staging_directory, self.output_directory, detector_config, OVERWRITE_HINT)

    def remove_temporary_files(self) -> None:
        """Remove the staging directory, and the checkpoints unless the run had `--save_total_limit`."""
        keeps_checkpoints = self._load_saved_config().get("save_total_limit") is not None
        checkpoints = [] if keeps_checkpoints else list_checkpoints(self.output_directory)
        remove_paths(*checkpoints, self.staging_directory)

    def _has_model(self) -> bool:
        return (self.output_directory / DETECTOR_CONFIG_NAME).exists()

    def _load_saved_config(self) -> dict[str, Any]:
        path = self._saved_config_path
        error_types = (OSError, ValueError, TypeError, yaml.YAMLError)
        with wrap_errors(f"{path} is corrupt", "Choose another --output_dir.", *error_types):
            return dict(yaml.safe_load(path.read_bytes()))

    def _validate_saved_config(self) -> None:
        """Raise `AllmError` if an option in `resume_invariant_keys` differs from its value in `training.yaml`."""
        values = {name: self.config.values[name] for name in self.config.resume_invariant_keys}
        check_unchanged_options(values, self._load_saved_config(), self.output_directory)

    @contextmanager
    def _hold_staging_directory(self) -> Iterator[None]:
        create_output_directory(self.output_directory)
        with ExitStack() as stack:
            with wrap_write_errors(self.output_directory):
                self.staging_directory.mkdir(exist_ok=True)
                lock_file = stack.enter_context((self.staging_directory / LOCK_NAME).open("wb"))
                self._acquire_lock(lock_file)
                self._remove_incomplete_files()
                write_text_atomically(self._saved_config_path, yaml.safe_dump(self.config.values, sort_keys=False))
            try:
                yield
            except BaseException:
                with suppress(OSError):  # another process of this run may still be writing
                    self._remove_incomplete_files()
                raise
        if self._has_model():  # a custom recipe that commits no model keeps its checkpoints
            self.remove_temporary_files()

    def _acquire_lock(self, lock_file: BinaryIO) -> None:
        """Prevent two runs from mixing their checkpoints. The OS releases the lock when the process exits."""
        if not hasattr(os, "lockf"):
            return
        try:
            os.lockf(lock_file.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            # Other error codes are ignored, because some cluster file systems do not support locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise AllmError(
                    f"Another run is training in {self.output_directory}. Choose another --output_dir."
                ) from error

    def _remove_incomplete_files(self) -> None:
        checkpoints = list_checkpoints(self.output_directory)
        incomplete_checkpoints = [path for path in checkpoints if not is_checkpoint_complete(path)]
        remove_paths(*list_staged_paths(self.staging_directory), *incomplete_checkpoints)
