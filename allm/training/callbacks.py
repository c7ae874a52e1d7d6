"""The callbacks that `DetectorTrainer` always installs."""

import sys
from typing import Any

from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from allm.utils.logging import logger


class SetEpochCallback(TrainerCallback):
    """Call `set_epoch` on the training dataset, if it has that method, at the start of each epoch."""

    def on_epoch_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        train_dataloader: DataLoader,
        **kwargs: Any,
    ) -> None:
        if hasattr(train_dataloader.dataset, "set_epoch"):
            train_dataloader.dataset.set_epoch(int(state.epoch or 0))


class ProgressLoggingCallback(TrainerCallback):
    """Show a progress bar on a terminal, or log the loss otherwise. Always log each validation result."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        is_disabled = args.disable_tqdm or not state.is_world_process_zero or not sys.stderr.isatty()
        self.progress_bar = tqdm(
            desc="Training", total=state.max_steps, initial=state.global_step, leave=False, disable=is_disabled
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.progress_bar.update()

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        prefix = f"step {state.global_step}/{state.max_steps}, epoch {state.epoch or 0:.1f}"
        if "eval_eer" in logs:
            self.progress_bar.clear()
            logger.info("%s: validation EER %.1f%%, loss %.3f", prefix, 100 * logs["eval_eer"], logs["eval_loss"])
        elif "loss" in logs and self.progress_bar.disable:
            logger.info("%s: loss %.3f", prefix, logs["loss"])
        elif "loss" in logs:
            self.progress_bar.set_postfix(loss=f"{logs['loss']:.3f}")

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.progress_bar.close()
        if args.load_best_model_at_end and state.best_model_checkpoint:
            logger.info(
                "Keeping step %d, the best by validation %s.", state.best_global_step, args.metric_for_best_model
            )
