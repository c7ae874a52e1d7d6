"""A resumed run must have the data and the options of its checkpoint."""

import pytest
from support.tiny_models import synthesize_speech, write_audio
from transformers import TrainingArguments

from allm import AllmError
from allm.training.checkpoints import copy_run_identity, mark_checkpoint_complete
from allm.training.pipeline import prepare_data
from allm.training.run_directory import RunDirectory


@pytest.fixture
def checkpoint(toy_config_factory):
    config = toy_config_factory()
    with RunDirectory(config) as run:
        prepare_data(config, run)
        path = run.output_directory / "checkpoint-1"
        path.mkdir()
        copy_run_identity(path)
        mark_checkpoint_complete(path)
    return path


@pytest.fixture
def resume_run(toy_config_factory, checkpoint):
    def prepare_resumed_run(*flags):
        config = toy_config_factory("--resume_from_checkpoint", "auto", *flags)
        with RunDirectory(config) as run:
            prepare_data(config, run)
        return run.resume_checkpoint

    return prepare_resumed_run


def test_resume_accepts_changed_logging_and_workers(resume_run, checkpoint):
    assert resume_run("--logging_steps", 7, "--dataloader_num_workers", 1) == str(checkpoint)


def test_resume_rejects_changed_schedule(resume_run):
    changes = {
        "warmup_steps": 3,
        "lr_scheduler_type": "cosine",
        "gradient_accumulation_steps": 2,
        "weight_decay": 0.5,
        "optim": "sgd",
        "data_seed": 1,
        "dataloader_drop_last": True,
    }
    for name, value in changes.items():
        with pytest.raises(AllmError, match=f"contains a run with --{name} "):
            resume_run(f"--{name}", value)


def test_resume_rejects_changed_options_in_another_directory(resume_run, checkpoint, tmp_path):
    with pytest.raises(AllmError, match="--warmup_steps"):
        resume_run("--resume_from_checkpoint", checkpoint, "--output_dir", tmp_path / "other", "--warmup_steps", 3)


def test_resume_rejects_changed_process_count(resume_run, monkeypatch):
    monkeypatch.setattr(TrainingArguments, "world_size", 2)
    with pytest.raises(AllmError, match="1 processes, not 2"):
        resume_run()


def test_resume_rejects_changed_audio(resume_run, data_directory):
    write_audio(data_directory / "train/real/000.flac", synthesize_speech(1, 999))
    with pytest.raises(AllmError, match=r"train split has changed .* audio files differ"):
        resume_run()


def test_resume_rejects_changed_label(resume_run, data_directory):
    (data_directory / "validation/real/000.flac").rename(data_directory / "validation/fake/004.flac")
    with pytest.raises(AllmError, match=r"validation split has changed .* labels differ"):
        resume_run()
