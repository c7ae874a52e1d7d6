"""Training of the audio LLM. `recipes/lora.py` performs the same steps as `train_audio_llm`, in a script to edit."""

import gc
import math
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from transformers import TrainingArguments

from allm.audio_llm.building import build_model, configure_lora
from allm.audio_llm.features import AudioCollator
from allm.audio_llm.folds import FoldedWindowDataset
from allm.audio_llm.options import AudioLLMOptions
from allm.audio_llm.precompute import precompute_features
from allm.errors import AllmError
from allm.model.loading import load_model_and_processor
from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor
from allm.training.trainer import DetectorTrainer
from allm.utils.devices import resolve_training_dtype
from allm.utils.pretrained import suppress_transformers_logging
lazy from allm.audio_llm.chat_training import train_chat_adapter, validate_conversations

MIN_TRAINING_STEPS = 80  # with `--num_train_epochs 0`; enough for the LLM to learn to use the kernel ridge score


def train_audio_llm(
    data: DatasetDict, options: AudioLLMOptions, args: TrainingArguments, directory: Path
) -> dict[str, Any]:
    """Train on the `train` and `validation` rows of `data`, save the model to `directory`, and return a report."""
    model, processor = build_model(options, resolve_training_dtype(options.dtype, args))
    validate_conversations(model, processor, data, options)
    if is_chat_only(data, options):
        return train_chat_only(model, processor, data, options, args, directory)
    configure_lora(model, options.lora_config)
    model.to(args.device).eval()
    features = precompute_features(model, processor, data, options, args)

    train_dataset = FoldedWindowDataset(features.train_windows, features.folds, options, args.seed)
    adjust_training_arguments(args, options, len(train_dataset))
    trainer = DetectorTrainer(
        model=model,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=features.validation_windows,
        data_collator=AudioCollator(features.extractor, write_cache=not options.augment_fresh),
        learning_rates=options.get_learning_rates(args.learning_rate),
    )
    trainer.train(args.resume_from_checkpoint)
    report = features.report | trainer.get_training_report()

    save_model_and_processor(model, processor, args, directory)
    del model, trainer  # the next step loads the saved model
    return report | add_chat_adapter(data, options, args, directory)


def adjust_training_arguments(args: TrainingArguments, options: AudioLLMOptions, dataset_size: int) -> None:
    """Resolve `num_train_epochs=0`, and limit the batch sizes on CPU. `args` is modified in place.

    With 0 epochs, training takes the fewest epochs that give `MIN_TRAINING_STEPS` steps. On CPU, where a batch of long
    prompts would take many gigabytes, the same gradient is accumulated over equal micro-batches.
    """
    batch_size = args.per_device_train_batch_size
    if not args.num_train_epochs:
        global_batch_size = batch_size * args.gradient_accumulation_steps * args.world_size
        steps_per_epoch = math.ceil(dataset_size / global_batch_size)
        args.num_train_epochs = math.ceil(MIN_TRAINING_STEPS / steps_per_epoch)
    if args.device.type == "cpu":
        micro_batch_size = options.get_max_batch_size("cpu", batch_size)
        while batch_size % micro_batch_size:
            micro_batch_size -= 1
        args.per_device_train_batch_size = micro_batch_size
        args.gradient_accumulation_steps *= batch_size // micro_batch_size
        args.per_device_eval_batch_size = options.get_max_batch_size("cpu", args.per_device_eval_batch_size)


def save_model_and_processor(
    model: AllmModel, processor: AllmProcessor, args: TrainingArguments, directory: Path
) -> None:
    """Call `save_pretrained` on `model` and `processor`, in the main process only."""
    if args.should_save:
        with suppress_transformers_logging():
            model.save_pretrained(directory)
        processor.save_pretrained(directory)


def is_chat_only(data: DatasetDict, options: AudioLLMOptions) -> bool:
    """Return whether the run leaves scoring untrained, by request or because the data has no labels."""
    return options.chat_only or not len(data["train"])


def train_chat_only(
    model: AllmModel,
    processor: AllmProcessor,
    data: DatasetDict,
    options: AudioLLMOptions,
    args: TrainingArguments,
    directory: Path,
) -> dict[str, Any]:
    """Train only the chat adapter of the output of `build_model`, in the main process, and save it to `directory`.

    Raises:
        AllmError: If there is nothing to train.
    """
    if not args.should_save:
        return {}
    if not options.init_from and not len(data["train"]):
        model.config.has_detector = False
    report = train_chat_adapter(model.to(args.device), processor, data, options, args) if model.llm else {}
    if not report:
        raise AllmError(
            "There is nothing to train: a chat adapter needs an --llm, and conversations or --writer_steps."
        )
    save_model_and_processor(model, processor, args, directory)
    return {"chat": report}


def add_chat_adapter(
    data: DatasetDict, options: AudioLLMOptions, args: TrainingArguments, directory: Path
) -> dict[str, Any]:
    """Train a chat adapter for the model saved in `directory`, in the main process, and save the model again.

    This loads the saved model, so delete all references to the trained one first.

    Returns:
        Entries for `training.json`. Empty if the model has no LLM, or there is nothing to train on.
    """
    has_examples = options.writer_steps or options.use_rationales or len(data.get("conversations", ()))
    if not (args.should_save and has_examples and options.llm != "none"):
        return {}
    gc.collect()  # reference cycles keep the trained model in memory
    model, processor = load_model_and_processor(directory, resolve_training_dtype(options.dtype, args), keep_lora=True)
    return train_chat_only(model, processor, data, options, args, directory)
