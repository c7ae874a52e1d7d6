"""Training of a spectral network with `DetectorTrainer`."""

import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from safetensors.torch import save_file
from transformers import TrainingArguments

from allm.baselines.spectral.datasets import FeatureDataset, RandomCropDataset
from allm.baselines.spectral.networks import WEIGHTS_FILE_NAME, SpectralNetwork
from allm.baselines.spectral.options import SpectralOptions
from allm.training.datasets import AugmentedWindowDataset, WindowDataset
from allm.training.trainer import DetectorTrainer
from allm.utils.devices import resolve_training_dtype
from allm.utils.logging import logger


def train_network(
    model: SpectralNetwork, data: DatasetDict, options: SpectralOptions, args: TrainingArguments, model_directory: Path
) -> dict[str, Any]:
    """Train `model` on the `train` and `validation` splits of `data`, and save its weights to `model_directory`.

    Returns:
        The report that is saved in `training.json`.
    """
    model.autocast_dtype = resolve_training_dtype(options.dtype, args)
    start_time = time.perf_counter()
    train_windows = WindowDataset(data["train"], options.windowing, "train")
    validation_windows = WindowDataset(data["validation"], options.windowing, "validation")
    preparation_seconds = time.perf_counter() - start_time
    logger.info(
        "Training %.2fM parameters in %s on %d real and %d fake windows.",
        sum(parameter.numel() for parameter in model.parameters()) / 1e6,
        str(model.autocast_dtype).removeprefix("torch."),
        train_windows.is_real.sum(),
        (~train_windows.is_real).sum(),
    )
    with tempfile.TemporaryDirectory(prefix="allm-") as cache_directory:
        # Augmented windows differ in each epoch, so their features cannot be cached.
        train_cache_path = None if options.augment else Path(cache_directory, "train")
        augmented_windows = AugmentedWindowDataset(train_windows, options, args.seed)
        trainer = DetectorTrainer(
            model=model,
            args=args,
            train_dataset=RandomCropDataset(augmented_windows, options, train_cache_path),
            eval_dataset=FeatureDataset(validation_windows, options, Path(cache_directory, "validation")),
        )
        trainer.train(args.resume_from_checkpoint)
    if args.should_save:
        state_dict = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
        save_file(state_dict, model_directory / WEIGHTS_FILE_NAME)
    return {
        "windows": {"train": len(train_windows), "validation": len(validation_windows)},
        "preparing_seconds": preparation_seconds,
        **trainer.get_training_report(),
    }
