"""Training of the ENF detector."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import DatasetDict
from safetensors.torch import save_file
from transformers import TrainingArguments

from allm.baselines.enf.datasets import (
    SIMULATED_ID_PREFIX,
    ClipFeatures,
    extract_evaluation_features,
    extract_training_features,
    load_recordings,
    resolve_clip_count,
)
from allm.baselines.enf.networks import WEIGHTS_FILE_NAME, EnfNetwork, build_network
from allm.baselines.enf.options import EnfOptions
from allm.training.trainer import DetectorTrainer
from allm.utils.logging import logger

TAIL_FRACTION = 0.1
TAIL_BATCH_SIZE = 256
MIN_LENGTH_PENALTY = 1.0
# Simulated validation clips lack the heavy tail of real rooms, which needed up to 1.35. The rest is a safety margin.
MIN_SIMULATED_LENGTH_PENALTY = 2.0


def train_enf_detector(
    data: DatasetDict, options: EnfOptions, args: TrainingArguments, model_directory: Path
) -> dict[str, Any]:
    """Train on edits of the unedited recordings in `data`, save the weights, and return the training report."""
    train_recordings = load_recordings(data["train"], "train")
    validation_recordings = load_recordings(data["validation"], "validation")
    network = build_network(options)
    clip_count = resolve_clip_count(train_recordings, options)
    logger.info("Generating %d clips from %d recordings.", clip_count, len(train_recordings))
    train_clips = extract_training_features(network, train_recordings, args.seed)
    validation_clips = extract_evaluation_features(network, validation_recordings, args.seed)

    trainer = train_network(network, train_clips, validation_clips, args)
    network.cpu().eval()
    is_simulated = all(recording.recording_id.startswith(SIMULATED_ID_PREFIX) for recording in validation_recordings)
    min_length_penalty = MIN_SIMULATED_LENGTH_PENALTY if is_simulated else MIN_LENGTH_PENALTY
    network.length_penalty.fill_(max(min_length_penalty, _estimate_length_penalty(network, validation_clips)))
    if args.should_save:
        save_file(network.state_dict(), model_directory / WEIGHTS_FILE_NAME)
    return {
        "clips": {"train": train_clips.clip_count, "validation": validation_clips.clip_count},
        "length_penalty": float(network.length_penalty),
        **trainer.get_training_report(),
    }


def train_network(
    network: EnfNetwork, train_clips: ClipFeatures, validation_clips: ClipFeatures, args: TrainingArguments
) -> DetectorTrainer:
    """Train `network` in place, and return the trainer."""
    # The items of both datasets are indices, so that collating a batch is one lookup per tensor.
    train_indices = range(train_clips.clip_count)
    validation_indices = range(train_indices.stop, train_indices.stop + validation_clips.clip_count)

    def collate_batch(indices: list[int]) -> dict[str, torch.Tensor]:
        if indices[0] in train_indices:
            clips, clip_indices = train_clips, torch.tensor(indices)
        else:
            clips, clip_indices = validation_clips, torch.tensor(indices) - validation_indices.start
        batch = {name: values[clip_indices] for name, values in clips._asdict().items()}
        batch["labels"] = (batch["edit_type_ids"] == 0).long()
        return batch

    trainer = DetectorTrainer(
        model=network,
        args=args,
        train_dataset=train_indices,
        eval_dataset=validation_indices,
        data_collator=collate_batch,
    )
    trainer.train(args.resume_from_checkpoint)
    return trainer


@torch.inference_mode()
def _estimate_length_penalty(network: EnfNetwork, validation_clips: ClipFeatures) -> float:
    """Return the mean excess of the edit evidence in the top `TAIL_FRACTION` of unedited clips.

    If that evidence has an exponential tail of scale b, its maximum over n clips exceeds that of one clip by b ln n.
    Exact likelihood ratios would give b = 1, but real rooms have heavier tails.
    """
    is_unedited = validation_clips.edit_type_ids == 0
    field_batches = [values[is_unedited].split(TAIL_BATCH_SIZE) for values in validation_clips]
    scores = np.concatenate([network(*batch)["scores"].numpy() for batch in zip(*field_batches, strict=True)])
    evidence = np.sort(-scores)
    tail = evidence[-max(2, round(TAIL_FRACTION * len(evidence))) :]
    return float(np.mean(tail - tail[0]))
