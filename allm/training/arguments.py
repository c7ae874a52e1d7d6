"""Parse flags and YAML configs into the shared options, the detector's options and `TrainingArguments`."""

import argparse
import os
import sys
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from transformers import HfArgumentParser, TrainingArguments
lazy from transformers.integrations import get_available_reporting_integrations

from allm.data.options import DataOptions
from allm.detector import Detector
from allm.errors import AllmError
from allm.hub.upload import HubRepository
from allm.options import validate_option
from allm.registry import get_detector_class
from allm.training.deepspeed import configure_deepspeed, is_deepspeed_requested, override_mixed_precision
from allm.training.help import format_training_help
from allm.utils.error_handling import wrap_errors
from allm.utils.logging import logger
from allm.utils.yaml_config import convert_to_argv, load_yaml, resolve_yaml_path

# The defaults that differ from those of transformers. A config file overrides these, and a flag overrides both.
TRAINING_DEFAULTS = {
    "learning_rate": 1e-3,
    "metric_for_best_model": "eer",
    "logging_steps": 50,
    "remove_unused_columns": False,
    "ddp_find_unused_parameters": False,
    "ddp_broadcast_buffers": False,
}
# These default to None, so that `_resolve_checkpoint_schedule` can derive them from one another.
DERIVED_OPTIONS = ("eval_strategy", "save_strategy", "save_steps", "load_best_model_at_end")
DEFAULT_CHECKPOINT_STEPS = 500
# These are omitted from `training.yaml`: the first two do not define the run, and the last is a secret.
UNSAVED_OPTIONS = ("config", "resume_from_checkpoint", "hub_token")
# Only these and `cache_dir` may change when a run is resumed. They affect speed, memory, logging or the output.
RESUME_MUTABLE_PATTERNS = (
    *("output_dir", "save_total_limit", "max_unreadable_fraction", "push_to_hub", "hub_*"),
    *("log*", "report_to", "run_name", "project", "trackio_*", "disable_tqdm", "debug", "skip_memory_metrics"),
    *("dataloader_*_workers", "dataloader_pin_memory", "dataloader_prefetch_factor", "dataloader_*_context"),
    *("use_cpu", "local_rank", "ddp_*", "torch_*", "*_checkpointing*", "per_device_eval_batch_size"),
)
UNSUPPORTED_OPTIONS = ("save_on_each_node", "save_only_model", "fsdp")
# `TrainingArguments` accepts any number for the options below, and the run then fails later or does not learn.
POSITIVE_OPTIONS = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
NON_NEGATIVE_OPTIONS = (
    "learning_rate",
    "weight_decay",
    "num_train_epochs",
    "adam_epsilon",
    "dataloader_num_workers",
    "logging_steps",
    "eval_steps",
    "save_steps",
    "warmup_steps",
    "save_total_limit",
)
UNIT_INTERVAL_OPTIONS = ("adam_beta1", "adam_beta2")
SEED_OPTIONS = ("seed", "data_seed")


@dataclass
class RunOptions(DataOptions):
    """The training options that all detectors share."""

    detector: str = field(default="allm", metadata={"help": "The detector type."})
    config: str | None = field(default=None, metadata={"help": "A YAML file of options, or gpu, cpu or paper."})
    decision: Literal["calibrated", "raw"] = field(
        default="calibrated",
        metadata={"help": "Whether the threshold of 0 applies to the calibrated or the raw score."},
    )
    max_unreadable_fraction: float = field(
        default=0.05, metadata={"help": "Stop if a larger fraction of a class in a split cannot be decoded."}
    )


@dataclass(frozen=True)
class TrainingConfig:
    """The parsed arguments of a training run.

    Attributes:
        detector_class: The class that `--detector` selects.
        run_options: The options that all detectors share, including the data options.
        options: An instance of `detector_class.Options`.
        training_args: The arguments for `Trainer`, without `push_to_hub` and `hub_token`.
        values: The option values by name. They are saved as `training.yaml`, a config file that repeats the run.
        hub_repository: The upload target if `--push_to_hub` is set, otherwise None.
    """

    detector_class: type[Detector]
    run_options: RunOptions
    options: Any
    training_args: TrainingArguments
    values: dict[str, Any]
    hub_repository: HubRepository | None = None

    @property
    def is_main_process(self) -> bool:
        """Whether this process has global rank 0, and so writes the model."""
        return self.training_args.process_index == 0

    @property
    def resume_invariant_keys(self) -> list[str]:
        """The options that must not change when a run is resumed."""
        mutable_names = {"cache_dir"}
        for name in _list_option_names(RunOptions, TrainingArguments):
            if any(fnmatchcase(name, pattern) for pattern in RESUME_MUTABLE_PATTERNS):
                mutable_names.add(name)
        return [name for name in self.values if name not in mutable_names]


class _ExtendOverDefaultAction(argparse.Action):
    """Treat `--data A --data B` as `--data A B`. Unlike `extend`, this replaces the value from a config file."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        previous_values = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if previous_values is self.default else previous_values + values)


class _TrainingArgumentParser(HfArgumentParser):
    """A parser with repeatable list flags and case-insensitive choices, which raises `AllmError` instead of exiting."""

    error_prefix = ""

    def add_argument(self, *flags: str, **kwargs: Any) -> argparse.Action:
        if kwargs.get("nargs") == "+":
            kwargs.setdefault("action", _ExtendOverDefaultAction)
        choices = kwargs.get("choices")
        if choices and all(isinstance(choice, str) for choice in choices):
            choice_by_key = {choice.casefold(): choice for choice in choices}
            kwargs["type"] = lambda text: choice_by_key.get(text.casefold(), text)
        return super().add_argument(*flags, **kwargs)

    def format_help(self) -> str:
        run_options_class, detector_options_class, _ = self.dataclass_types
        return format_training_help(self, run_options_class, detector_options_class)

    def error(self, message: str) -> NoReturn:
        raise AllmError(f"{self.error_prefix}{message}. See --help.")


def parse_training_arguments(argv: list[str], config_directory: Path, prog: str | None = None) -> TrainingConfig:
    """Parse and validate the command line of a training run.

    In increasing order of precedence, values come from the defaults, the config file, the model of `--init_from`, and
    the flags.

    Args:
        argv: The arguments, without the program name.
        config_directory: The directory of the named configs, usually `allm.recipes.CONFIG_DIRECTORY`.
        prog: The program name in `--help`.

    Raises:
        AllmError: An option is unknown, invalid or unsupported.
    """
    initial_args = _parse_initial_arguments(argv, prog)
    config_path, config_values = _load_config(initial_args.config, config_directory)
    detector_type = initial_args.detector or str(config_values.get("detector", RunOptions.detector))
    detector_class = get_detector_class(detector_type.lower())
    use_cpu = initial_args.use_cpu.lower() in ("true", "yes", "1")
    default_config = None if config_path else detector_class.get_default_config(use_cpu)
    if default_config:
        config_path, config_values = _load_config(default_config[0], config_directory)

    values = _parse_values(argv, prog, detector_class, config_path, config_values)
    if default_config:
        config_name, reason = default_config
        logger.info("Using the %s config, as %s. Choose another with --config.", config_name, reason)
    _validate_numeric_values(values)
    _resolve_checkpoint_schedule(values)
    _validate_trainer_values(values)
    _normalize_values(values)
    return _build_training_config(detector_class, values)


def _parse_initial_arguments(argv: list[str], prog: str | None) -> argparse.Namespace:
    """Parse the flags that determine which other flags and defaults exist."""
    parser = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    parser.add_argument("--detector", nargs="?")
    parser.add_argument("--config", nargs="?")
    parser.add_argument("--use_cpu", "--use-cpu", nargs="?", const="true", default="false")
    args, _ = parser.parse_known_args(argv)
    return args


def _load_config(name: str | None, config_directory: Path) -> tuple[Path | None, dict[str, Any]]:
    if not name:
        return None, {}
    path = resolve_yaml_path(name, config_directory, "config")
    return path, load_yaml(path)


def _list_option_names(*option_classes: Any) -> list[str]:
    names = []
    for option_class in option_classes:
        names += [option.name for option in fields(option_class) if option.init]
    return names


def _parse_values(
    argv: list[str],
    prog: str | None,
    detector_class: type[Detector],
    config_path: Path | None,
    config_values: dict[str, Any],
) -> dict[str, Any]:
    """Merge the defaults, the config file, the options of `--init_from` and the flags."""
    option_classes = (RunOptions, detector_class.Options, TrainingArguments)
    option_names = _list_option_names(*option_classes)
    parser = _TrainingArgumentParser(option_classes, prog=prog, allow_abbrev=False)
    parser.set_defaults(**dict.fromkeys(DERIVED_OPTIONS) | TRAINING_DEFAULTS | detector_class.training_defaults)

    unknown_keys = [key for key in config_values if key not in option_names]
    _reject_unknown_options(unknown_keys, option_names, f"{config_path}: unknown key")
    for key, value in config_values.items():
        if _is_ineffective_empty_value(value, parser.get_default(key)):
            raise AllmError(
                f"{config_path}: {key} has no value. Set one, such as none for an empty list, or remove the line."
            )
    parser.error_prefix = f"{config_path}: "
    parser.set_defaults(**vars(parser.parse_args(convert_to_argv(config_values))))
    parser.error_prefix = ""

    namespace, unknown_flags = parser.parse_known_args(argv)
    if initial_model := vars(namespace).get("init_from"):
        parser.set_defaults(**detector_class.get_inherited_options(initial_model))
        namespace, unknown_flags = parser.parse_known_args(argv)
    _reject_unknown_options(unknown_flags, [f"--{name}" for name in option_names], "Unknown option")
    return vars(namespace)


def _is_ineffective_empty_value(value: Any, default: Any) -> bool:
    """Return whether a YAML `value` appears to clear `default`, but produces no flag and so would not."""
    is_empty = value is None or (value == [] and isinstance(default, list))
    return is_empty and bool(default)


def _reject_unknown_options(unknown_names: list[str], valid_names: list[str], message_prefix: str) -> None:
    if not unknown_names:
        return
    name = unknown_names[0].partition("=")[0]
    suggestions = get_close_matches(name, valid_names, 1)
    hint = f"Did you mean {suggestions[0]}?" if suggestions else "See --help."
    raise AllmError(f"{message_prefix} {name} for this detector. {hint}")


def _validate_numeric_values(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float):
            continue
        validate_option(abs(value) < 2**63, f"{name} must be a finite number of at most 18 digits")
        if name in POSITIVE_OPTIONS:
            validate_option(value > 0, f"{name} must be at least 1")
        if name in NON_NEGATIVE_OPTIONS:
            validate_option(value >= 0, f"{name} must be 0 or more")
        if name in UNIT_INTERVAL_OPTIONS:
            validate_option(0 <= value < 1, f"{name} must be at least 0 and less than 1")
        if name == "max_unreadable_fraction":
            validate_option(0 <= value <= 1, f"{name} must be from 0 to 1")
        if name in SEED_OPTIONS:
            validate_option(0 <= value < 2**32, f"{name} must be from 0 to {2**32 - 1}")


def _resolve_checkpoint_schedule(values: dict[str, Any]) -> None:
    """Fill in `DERIVED_OPTIONS`: evaluate and save together, each epoch or at the given steps, and keep the best."""
    interval_steps = values["eval_steps"] or values["save_steps"]
    if values["eval_strategy"] in ("steps", "epoch"):
        default_strategy = values["eval_strategy"]
    elif values["save_strategy"] in ("steps", "epoch"):
        default_strategy = values["save_strategy"]
    else:
        default_strategy = "steps" if interval_steps else "epoch"
    for action in ("eval", "save"):
        values[f"{action}_strategy"] = values[f"{action}_strategy"] or default_strategy
        values[f"{action}_steps"] = values[f"{action}_steps"] or interval_steps or DEFAULT_CHECKPOINT_STEPS
    if values["load_best_model_at_end"] is None:
        saves_after_evaluation = values["save_strategy"] in (values["eval_strategy"], "best")
        values["load_best_model_at_end"] = values["eval_strategy"] != "no" and saves_after_evaluation


def _validate_trainer_values(values: dict[str, Any]) -> None:
    for name in UNSUPPORTED_OPTIONS:
        validate_option(not values[name], f"{name} is not supported. Remove it")
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if values["fp16"] or values["fp16_full_eval"] or launcher_precision in ("fp16", "fp8"):
        raise AllmError(
            "--fp16, --fp16_full_eval and a launcher's fp16 or fp8 mixed precision are not supported: the models "
            "compute in bfloat16 or float32. Use --bf16, or omit the option to select the dtype that suits the device."
        )
    metric = values["metric_for_best_model"]
    if metric.removeprefix("eval_") not in ("eer", "loss"):
        raise AllmError(f"--metric_for_best_model must be eer or loss, not {metric!r}.")


def _normalize_values(values: dict[str, Any]) -> None:
    if str(values["resume_from_checkpoint"]).lower() in ("auto", "true"):
        values["resume_from_checkpoint"] = "auto"
    if values["greater_is_better"] is None:
        values["greater_is_better"] = False
    values["detector"] = values["detector"].lower()
    if not values["output_dir"]:
        run_name = values["detector"] if values["data"] else "demo"
        values["output_dir"] = f"runs/{run_name}"


def _build_training_config(detector_class: type[Detector], values: dict[str, Any]) -> TrainingConfig:
    saved_values = {}
    for name in _list_option_names(RunOptions, detector_class.Options, TrainingArguments):
        if name not in UNSAVED_OPTIONS:
            saved_values[name] = values[name].value if isinstance(values[name], Enum) else values[name]
    # transformers would select any accelerator, such as MPS, which has no float64. DeepSpeed selects its own device.
    if not torch.cuda.is_available() and not is_deepspeed_requested(values):
        values["use_cpu"] = True
    with override_mixed_precision(values), wrap_errors("The options are invalid", "See --help.", Exception):
        run_options = _build_options(RunOptions, values)
        options: Any = _build_options(detector_class.Options, values)
        training_args = _build_options(TrainingArguments, values)
    _validate_reporting_integrations(training_args)
    configure_deepspeed(training_args)
    _configure_devices_and_workers(training_args)
    hub_repository = _extract_hub_repository(training_args)
    return TrainingConfig(detector_class, run_options, options, training_args, saved_values, hub_repository)


def _build_options[Options](option_class: type[Options], values: dict[str, Any]) -> Options:
    return option_class(**{name: values[name] for name in _list_option_names(option_class)})


def _validate_reporting_integrations(args: TrainingArguments) -> None:
    """Fail now, since `Trainer` checks `report_to` only after the data is prepared."""
    for name in args.report_to or ():
        if name not in get_available_reporting_integrations():
            raise AllmError(f"--report_to {name} is not installed. Install its package, or remove the option.")


def _configure_devices_and_workers(args: TrainingArguments) -> None:
    if args.n_gpu > 1:  # `Trainer` would fall back to `DataParallel`, which cannot scatter lists of waveforms
        logger.warning("Training on one of %d GPUs. To use them all, run with `accelerate launch`.", args.n_gpu)
        args._n_gpu = 1
    if args.dataloader_num_workers and sys.platform == "linux":
        # With Python's default, a fork server, workers would import torch and transformers again in every epoch.
        args.dataloader_multiprocessing_context = args.dataloader_multiprocessing_context or "fork"
    args.dataloader_pin_memory &= args.device.type == "cuda"


def _extract_hub_repository(args: TrainingArguments) -> HubRepository | None:
    """Move the push settings out of `args`, because `Trainer` would upload checkpoints, local paths and the token."""
    repository = None
    if args.push_to_hub:
        repo_id = args.hub_model_id or Path(args.output_dir).resolve().name
        is_public = args.hub_private_repo is False
        repository = HubRepository(repo_id, public=is_public, revision=args.hub_revision, token=args.hub_token)
    args.push_to_hub = False
    args.hub_token = None
    return repository
