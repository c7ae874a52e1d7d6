"""Train the audio LLM with a LoRA adapter, or with a frozen LLM under `--llm_mode frozen`.

    accelerate launch recipes/lora.py --output_dir runs/demo
    accelerate launch recipes/lora.py --config cpu --data my-recordings --output_dir runs/cpu
    accelerate launch recipes/lora.py --config paper --data ASVspoof2019/LA --output_dir runs/paper

`allm train` runs the same steps. To change the loss or add a callback, copy this file anywhere and edit step 4.
"""

import sys
from typing import Any

from allm.recipes import CONFIG_DIRECTORY
from allm.utils.entrypoint import enter_cli_context
from allm.utils.runtime import configure_training_process

# These modules import torch. Loading them lazily, inside `enter_cli_context`, is faster and lets Ctrl-C exit cleanly.
lazy from allm.audio_llm.building import build_model, configure_lora
lazy from allm.audio_llm.chat_training import validate_conversations
lazy from allm.audio_llm.detector import AudioLLMDetector
lazy from allm.audio_llm.features import AudioCollator
lazy from allm.audio_llm.folds import FoldedWindowDataset
lazy from allm.audio_llm.precompute import precompute_features
lazy from allm.audio_llm.training import (
    add_chat_adapter,
    adjust_training_arguments,
    is_chat_only,
    save_model_and_processor,
    train_chat_only,
)
lazy from allm.model.modeling import AllmModel
lazy from allm.training.arguments import TrainingConfig, parse_training_arguments
lazy from allm.training.pipeline import calibrate_and_save, prepare_data, push_model, train_detector
lazy from allm.training.run_directory import RunDirectory
lazy from allm.training.trainer import DetectorTrainer
lazy from allm.utils.devices import resolve_training_dtype


def train_model(config: TrainingConfig, run: RunDirectory) -> None:
    """Train and calibrate the model, and save it to `--output_dir`."""
    options = config.options
    args = config.training_args

    # 1. Data: load and validate the recordings, and hold out a validation split if there is none.
    data = prepare_data(config, run)

    # 2. Model: a pretrained audio encoder and a pretrained chat LLM, connected by a new projector.
    model, processor = build_model(options, resolve_training_dtype(options.dtype, args))
    validate_conversations(model, processor, data, options)
    if is_chat_only(data, options):  # --chat_only, or data without real and fake labels
        report = train_chat_only(model, processor, data, options, args, run.staging_directory)
        calibrate_and_save(config, run, data, report)
        return

    # 3. LoRA: `lora_config` is {"r": ..., "lora_alpha": ..., "lora_dropout": ...}, or None for a frozen LLM.
    configure_lora(model, options.lora_config)
    model.to(args.device).eval()

    # 4. Trainer. First cache the features of every window, and fit the projector's kernel ridge regression on them.
    features = precompute_features(model, processor, data, options, args)
    train_dataset = FoldedWindowDataset(features.train_windows, features.folds, options, args.seed)
    adjust_training_arguments(args, options, len(train_dataset))

    class LoraTrainer(DetectorTrainer):
        def compute_loss(
            self, model: AllmModel, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any
        ) -> Any:
            # `inputs["labels"]` is 1 for real and 0 for fake, and `outputs.scores` is logit(real) - logit(fake).
            outputs = model(**inputs)
            loss = outputs.loss  # cross-entropy of the answer tokens, plus the auxiliary loss in training mode
            return (loss, outputs) if return_outputs else loss

    trainer = LoraTrainer(
        model=model,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=features.validation_windows,
        data_collator=AudioCollator(features.extractor, write_cache=not options.augment_fresh),
        learning_rates=options.get_learning_rates(args.learning_rate),
        callbacks=[],
    )

    # 5. Train, write the weights to the staging directory, and train the chat adapter.
    trainer.train(run.resume_checkpoint)
    report = features.report | trainer.get_training_report()
    save_model_and_processor(model, processor, args, run.staging_directory)
    del model, trainer  # the remaining steps load the saved weights
    report |= add_chat_adapter(data, options, args, run.staging_directory)

    # 6. Calibrate the saved weights on the validation split, and
    # 7. save: move the finished model from the staging directory to --output_dir.
    calibrate_and_save(config, run, data, report)


def main(argv: list[str]) -> None:
    """Parse the flags and the config, train, and upload the model."""
    config = parse_training_arguments(argv, CONFIG_DIRECTORY)
    configure_training_process(config.training_args.process_index)
    if config.detector_class is not AudioLLMDetector:  # another --detector has its own training steps
        train_detector(config)
        return

    with RunDirectory(config) as run:  # locks --output_dir, and finds the checkpoint to resume from
        if not run.is_finished:
            train_model(config, run)

    # 8. Push to the Hub, if --push_to_hub is set.
    push_model(config)


if __name__ == "__main__":
    with enter_cli_context():
        main(sys.argv[1:])
