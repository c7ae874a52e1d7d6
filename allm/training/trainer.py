"""A `transformers.Trainer` with per-module learning rates, the validation EER and crash-safe checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import EvalPrediction, PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.trainer_utils import TrainOutput, rotate_checkpoints
from transformers.utils import SAFE_WEIGHTS_NAME

from allm.errors import AllmError
from allm.metrics.detection import compute_eer
from allm.training.callbacks import ProgressLoggingCallback, SetEpochCallback
from allm.training.checkpoints import COMPLETION_MARKER_NAME, copy_run_identity, mark_checkpoint_complete
from allm.training.deepspeed import gather_parameters, get_zero_stage
from allm.training.divergence import check_finite_loss
from allm.training.error_handling import WRITE_ERROR_HINT, collate_in_shared_memory
from allm.utils.distributed import wait_for_all_processes
from allm.utils.error_handling import wrap_errors
from allm.utils.formatting import format_truncated_list

EER_TIE_BREAK_WEIGHT = 1e-9
DEFAULT_CHECKPOINT_LIMIT = 2  # during a run without `--save_total_limit`


def compute_validation_metrics(prediction: EvalPrediction) -> dict[str, float]:
    """Compute the EER of the validation scores. A label of 1 means real."""
    is_real = prediction.label_ids.astype(bool)
    return {"eer": compute_eer(prediction.predictions[is_real], prediction.predictions[~is_real])}


class DetectorTrainer(Trainer):
    """Train a model that takes `labels` (1 is real, 0 is fake) and returns `loss` and `scores`.

    To change the loss, subclass this and override `compute_loss`, as with any `Trainer`.

    Args:
        learning_rates: Learning rates by parameter name prefix. Other parameters use `args.learning_rate`.
        callbacks: Callbacks to run after the built-in ones.
        compute_metrics: Computes the validation metrics, which must include "eer".
        **kwargs: The other arguments of `transformers.Trainer`.
    """

    def __init__(
        self,
        *,
        learning_rates: Mapping[str, float] | None = None,
        callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] = compute_validation_metrics,
        **kwargs: Any,
    ) -> None:
        callbacks = [ProgressLoggingCallback(), SetEpochCallback(), *(callbacks or ())]
        super().__init__(compute_metrics=compute_metrics, callbacks=callbacks, **kwargs)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.learning_rates = dict(learning_rates or {})
        if self.args.dataloader_num_workers:
            self.data_collator: Any = partial(collate_in_shared_memory, self.data_collator)

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        """Create one parameter group for each learning rate and weight decay. Vectors and scalars have no decay."""
        if self.optimizer is None:
            model = model or self.model
            parameters_by_settings: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    weight_decay = self.args.weight_decay if parameter.ndim > 1 else 0.0
                    settings = (self._get_parameter_learning_rate(name), weight_decay)
                    parameters_by_settings.setdefault(settings, []).append(parameter)
            parameter_groups = [
                {"params": parameters, "lr": learning_rate, "weight_decay": weight_decay}
                for (learning_rate, weight_decay), parameters in parameters_by_settings.items()
            ]
            optimizer_class, optimizer_kwargs = self.get_optimizer_cls_and_kwargs(self.args, model)
            self.optimizer: Any = optimizer_class(parameter_groups, **optimizer_kwargs)
        return self.optimizer

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Run `Trainer.train`. Afterward the main process has the full model, also under ZeRO-3."""
        output = super().train(*args, **kwargs)
        if get_zero_stage(self.args) == 3:
            gather_parameters(self.model, keep_full_copy=self.args.should_save)
        return output

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Run `Trainer.training_step`, and raise `AllmError` for a non-finite loss, which `Trainer` would not log."""
        loss = super().training_step(*args, **kwargs)
        check_finite_loss(loss.item(), "training", self.state.global_step + 1)
        return loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """Run `Trainer.prediction_step`, and raise `AllmError` for a non-finite loss."""
        loss, scores, labels = super().prediction_step(*args, **kwargs)
        if loss is not None:
            check_finite_loss(loss.item(), "validation", self.state.global_step)
        return loss, scores, labels

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """Save the trainable parameters and the buffers, without a pickle of the arguments.

        Under DeepSpeed nothing is saved here, because the engine writes its own checkpoint.
        """
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        if not self.args.should_save or self.is_deepspeed_enabled:
            return
        frozen_names = self._get_frozen_parameter_names()
        state_dict = self.model.state_dict()
        tensors = {name: tensor.contiguous() for name, tensor in state_dict.items() if name not in frozen_names}
        save_file(tensors, Path(output_dir, SAFE_WEIGHTS_NAME))

    def get_training_report(self) -> dict[str, Any]:
        """Return the `steps`, `kept_step` and `history` entries of `training.json` for a finished run."""
        kept_step = self.state.best_global_step if self.args.load_best_model_at_end else self.state.global_step
        return {"steps": self.state.global_step, "kept_step": kept_step, "history": self.state.log_history}

    def _get_parameter_learning_rate(self, parameter_name: str) -> float:
        parameter_name = parameter_name.removeprefix("module.")  # added by distributed wrappers
        for prefix, learning_rate in self.learning_rates.items():
            if parameter_name.startswith(prefix):
                return learning_rate
        return self.args.learning_rate

    def _get_frozen_parameter_names(self) -> set[str]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {name for name, parameter in parameters if not parameter.requires_grad}

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        """Break EER ties, which are common on a small or easy validation set, by loss instead of by step."""
        adjusted_eer = metrics["eval_eer"] + EER_TIE_BREAK_WEIGHT * metrics["eval_loss"]
        return super()._determine_best_metric({**metrics, "eval_eer": adjusted_eer}, trial)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Raise `AllmError` for a key mismatch, except in frozen parameters, which checkpoints omit."""
        mismatched_keys = {*load_result.missing_keys, *load_result.unexpected_keys} - self._get_frozen_parameter_names()
        if mismatched_keys:
            raise AllmError(
                f"The checkpoint does not match the model in {format_truncated_list(sorted(mismatched_keys), 3)}. "
                "Repeat the options of the run that wrote it."
            )

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        """Save a checkpoint, and delete older ones only after every process has written its part."""
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        save_total_limit = self.args.save_total_limit
        self.args.save_total_limit = None  # disables the rotation in `Trainer._save_checkpoint`
        if self.args.should_save:
            (checkpoint / COMPLETION_MARKER_NAME).unlink(missing_ok=True)
        with wrap_errors(f"Cannot write {checkpoint}", WRITE_ERROR_HINT, OSError):
            super()._save_checkpoint(model, trial)
        self.args.save_total_limit = save_total_limit
        wait_for_all_processes()
        if self.args.should_save:
            copy_run_identity(checkpoint)
            mark_checkpoint_complete(checkpoint)
            checkpoint_limit = DEFAULT_CHECKPOINT_LIMIT if save_total_limit is None else save_total_limit
            rotate_checkpoints(self.args.output_dir, checkpoint_limit, self.state.best_model_checkpoint)
