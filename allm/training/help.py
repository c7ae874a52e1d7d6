"""The `--help` text of a training run: the options of the data and the detector, and the common ones of `Trainer`."""

import argparse
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from allm.data.options import DataOptions
from allm.options import format_cli_value

DESCRIPTION = "Train a detector. Flags override the config, and [brackets] show the current default."
EPILOG = (
    "The other optimizer, logging and data loader options of transformers.TrainingArguments also apply. "
    "For another detector's options, run with --detector NAME --help."
)
HELP_COLUMN = 32
MAX_LISTED_CHOICES = 5
# The text of transformers is too long, and describes behavior that `DetectorTrainer` changes.
TRAINER_HELP_BY_GROUP = {
    "run": {
        "output_dir": "The model directory. Default: runs/DETECTOR.",
        "resume_from_checkpoint": "auto, or a checkpoint directory.",
        "seed": "The random seed.",
    },
    "optimization": {
        "num_train_epochs": "The number of epochs.",
        "max_steps": "If positive, replaces the epochs.",
        "learning_rate": "The peak learning rate.",
        "lr_scheduler_type": "linear, cosine or constant.",
        "warmup_steps": "Steps, or a fraction of all.",
        "weight_decay": "AdamW's weight decay.",
        "per_device_train_batch_size": "The batch size.",
        "gradient_accumulation_steps": "Batches in a step.",
    },
    "checkpoints and logging": {
        "save_steps": "Validate and save at this interval, not each epoch.",
        "save_total_limit": "Keep this many checkpoints after the run.",
        "metric_for_best_model": "eer or loss.",
        "report_to": "Loggers, such as tensorboard.",
    },
    "hardware": {
        "use_cpu": "Do not use a CUDA device.",
        "bf16": "Compute in bfloat16.",
        "activation_checkpointing": "Recompute activations to save memory.",
        "dataloader_num_workers": "Processes that load audio.",
    },
    "Hub": {
        "push_to_hub": "Upload the finished model.",
        "hub_model_id": "Default: the name of --output_dir.",
        "hub_private_repo": "false makes the repository public.",
    },
}


def format_training_help(parser: argparse.ArgumentParser, run_options_class: Any, detector_options_class: Any) -> str:
    """Format the grouped help of `parser`, with its current defaults, which include the values of the config file."""
    actions = {action.dest: action for action in reversed(parser._actions)}  # the first action of an option

    def get_help_texts(options_class: Any) -> dict[str, str]:
        return {option.name: option.metadata.get("help", "") for option in fields(options_class) if option.init}

    data_texts = get_help_texts(DataOptions)
    run_texts = {name: text for name, text in get_help_texts(run_options_class).items() if name not in data_texts}
    groups: dict[str, Mapping[str, str]] = {
        "run": run_texts | TRAINER_HELP_BY_GROUP["run"],
        "data": data_texts,
        "detector": get_help_texts(detector_options_class),
    }
    groups |= {title: texts for title, texts in TRAINER_HELP_BY_GROUP.items() if title not in groups}

    help_parser = argparse.ArgumentParser(
        parser.prog,
        usage="%(prog)s [--config CONFIG] [--data DATA ...] [--output_dir DIRECTORY] [OPTIONS]",
        description=DESCRIPTION,
        epilog=EPILOG,
        add_help=False,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=HELP_COLUMN),
    )
    for title, texts in groups.items():
        group = help_parser.add_argument_group(title)
        for name, text in texts.items():
            group.add_argument(f"--{name}", action="store_true", help=_describe_option(text, actions[name]))
    return help_parser.format_help()


def _describe_option(text: str, action: argparse.Action) -> str:
    if action.choices and len(list(action.choices)) <= MAX_LISTED_CHOICES:
        text += f" {{{','.join(map(str, action.choices))}}}"
    if action.default not in (None, []):
        text += f" [{format_cli_value(action.default)}]"
    return text.replace("%", "%%")
