import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback, TrainingArguments

from allm import AllmError
from allm.recipes import run_training
from allm.training import trainer as trainer_module
from allm.training.checkpoints import mark_checkpoint_complete
from allm.training.trainer import DetectorTrainer


class LinearScorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, features, labels):
        scores = self.weight * features
        return {"loss": torch.nn.functional.binary_cross_entropy_with_logits(scores, labels.float()), "scores": scores}


def test_saved_model_has_best_checkpoint_weights(training_flags_factory, tmp_path, monkeypatch):
    validation_eers = iter([0.3, 0.1, 0.2])
    checkpoint_weights = {}

    def record_checkpoint(checkpoint):
        tensors = load_file(checkpoint / "model.safetensors")
        checkpoint_weights[checkpoint.name] = {name: tensor.clone() for name, tensor in tensors.items()}
        mark_checkpoint_complete(checkpoint)

    monkeypatch.setattr(trainer_module, "compute_eer", lambda real_scores, fake_scores: next(validation_eers))
    monkeypatch.setattr(trainer_module, "mark_checkpoint_complete", record_checkpoint)
    options = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1, "lr_scheduler_type": "constant"}
    run_training(training_flags_factory(tmp_path, grounding="none", **options))

    report = json.loads((tmp_path / "training.json").read_text())
    assert (report["steps"], report["kept_step"]) == (6, 4)
    best_weights = checkpoint_weights["checkpoint-4"]
    last_weights = checkpoint_weights["checkpoint-6"]
    saved_weights = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close({name: saved_weights[name] for name in best_weights}, best_weights, atol=0, rtol=0)
    changed_names = [name for name in last_weights if not torch.equal(saved_weights[name], last_weights[name])]
    assert any("lora_B" in name for name in changed_names)
    assert any(name.startswith("projector.") for name in changed_names)


def test_kept_step_minimizes_validation_loss(model_directory):
    report = json.loads((model_directory / "training.json").read_text())
    evaluations = [entry for entry in report["history"] if "eval_loss" in entry]
    best_evaluation = min(evaluations, key=lambda entry: entry["eval_loss"])
    assert report["kept_step"] == best_evaluation["step"]


@pytest.mark.parametrize("split", ["training", "validation"])
def test_trainer_stops_at_non_finite_loss(tmp_path, split):
    datasets = {
        name: [{"features": 1.0, "labels": 1}, {"features": -1.0, "labels": 0}] for name in ("training", "validation")
    }
    datasets[split][0]["features"] = float("nan")
    args = TrainingArguments(tmp_path, max_steps=5, eval_strategy="epoch", save_strategy="epoch", use_cpu=True)
    trainer = DetectorTrainer(
        model=LinearScorer(), args=args, train_dataset=datasets["training"], eval_dataset=datasets["validation"]
    )
    with pytest.raises(AllmError, match=f"the {split} loss is nan at step 1"):
        trainer.train()
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize(("limit", "expected_count"), [(None, 0), (3, 3)])
def test_save_total_limit_keeps_checkpoints_after_run(corpus_directory, tmp_path, limit, expected_count):
    flags = ["--detector", "mfaan", "--features", "mfcc", "--window_seconds", 1, "--max_steps", 4, "--save_steps", 1]
    flags += ["--data", corpus_directory, "--output_dir", tmp_path, "--resume_from_checkpoint", "auto"]
    flags = list(map(str, flags))
    run_training([*flags, "--save_total_limit", str(limit)] if limit else flags)
    run_training(flags)  # finds the run finished
    assert len(list(tmp_path.glob("checkpoint-*/model.safetensors"))) == expected_count
    assert "checkpoint" not in (tmp_path / "about.json").read_text()


def test_trainer_uses_custom_loss_and_callbacks(tmp_path):
    completed_steps = []

    class NegatedLossTrainer(DetectorTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (-outputs["loss"], outputs) if return_outputs else -outputs["loss"]

    class StepRecorderCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            completed_steps.append(state.global_step)

    model = LinearScorer()
    dataset = [{"features": 1.0, "labels": 1}, {"features": -1.0, "labels": 0}]
    args = TrainingArguments(tmp_path, max_steps=2, save_strategy="no", use_cpu=True)
    trainer = NegatedLossTrainer(
        model=model, args=args, train_dataset=dataset, eval_dataset=dataset, callbacks=[StepRecorderCallback()]
    )
    trainer.train()
    assert completed_steps == [1, 2]
    assert model.weight < 0  # the default loss would make it positive
    assert trainer.evaluate()["eval_eer"] == 1
