import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from support.tiny_models import SAMPLING_RATE, synthesize_speech
from transformers import AutoModel, AutoProcessor, pipeline

import allm.hf

SAVED_MODEL = Path(__file__).parent / "fixtures" / "format-1" / "audio-llm"
CLIPS = [(synthesize_speech(1, 900), SAMPLING_RATE), (synthesize_speech(1, 901, fake=True), SAMPLING_RATE)]
EXPECTED_REPLIES = ["<answer>real</answer>", "<answer>fake</answer>"]


def generate_verdicts(model, processor):
    inputs = processor(CLIPS)
    reply_ids = model.generate(**inputs)[:, inputs.input_ids.shape[1] :]
    return processor.batch_decode(reply_ids, skip_special_tokens=True)


def test_generate_returns_tagged_verdicts(model_directory):
    model = AutoModel.from_pretrained(model_directory)
    assert generate_verdicts(model, AutoProcessor.from_pretrained(model_directory)) == EXPECTED_REPLIES


@pytest.fixture
def revisions(fake_hub, tmp_path, monkeypatch):
    """Publish `lab/model`, whose `main` classifies everything as real, and whose `v2` as fake."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    detector = allm.load(SAVED_MODEL)
    for name, threshold in (("main", -1e6), ("v2", 1e6)):
        detector.config = replace(
            detector.config, calibration=replace(detector.config.calibration, threshold=threshold)
        )
        detector.save(tmp_path / name)
    fake_hub.add_repository("lab/model", tmp_path / "main")
    fake_hub.add_revision("lab/model", "v2", tmp_path / "v2")


@pytest.mark.usefixtures("revisions")
@pytest.mark.parametrize(("revision", "expected_verdict"), [(None, "real"), ("v2", "fake")])
def test_pipeline_uses_calibration_of_revision(revision, expected_verdict):
    assert pipeline(allm.hf.TASK, "lab/model", revision=revision)(CLIPS[0])["verdict"] == expected_verdict


@pytest.mark.usefixtures("revisions")
def test_generate_uses_commit_of_weights_after_branch_moves(fake_hub, tmp_path):
    hub_kwargs = {"revision": "v2", "cache_dir": tmp_path / "other-cache"}
    model = AutoModel.from_pretrained("lab/model", **hub_kwargs)
    processor = AutoProcessor.from_pretrained("lab/model", **hub_kwargs)
    fake_hub.add_revision("lab/model", "v2", tmp_path / "main")
    assert generate_verdicts(model, processor) == ["<answer>fake</answer>"] * 2


def test_transformers_rejects_modified_weights(tmp_path):
    allm.load(SAVED_MODEL).save(tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-64] + b"\x01" * 64)
    with pytest.raises(allm.AllmError, match=r"wrong checksum: model\.safetensors"):
        AutoModel.from_pretrained(tmp_path)
    with pytest.raises(allm.AllmError, match=r"wrong checksum: model\.safetensors"):
        pipeline(allm.hf.TASK, str(tmp_path))


@pytest.mark.parametrize("load", [allm.load, AutoModel.from_pretrained, AutoProcessor.from_pretrained])
def test_missing_tokenizer_is_reported(tmp_path, load):
    directory = shutil.copytree(SAVED_MODEL, tmp_path / "model")
    (directory / "tokenizer.json").unlink()
    with pytest.raises(allm.AllmError, match=r"missing: tokenizer\.json"):
        load(directory)


def test_output_of_save_pretrained_scores_but_gives_no_verdict(tmp_path):
    model = AutoModel.from_pretrained(SAVED_MODEL)
    model.save_pretrained(tmp_path)
    AutoProcessor.from_pretrained(SAVED_MODEL).save_pretrained(tmp_path)
    reloaded_model = AutoModel.from_pretrained(tmp_path)
    processor = AutoProcessor.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded_model(**processor(CLIPS)).scores, model(**processor(CLIPS)).scores)
    with pytest.raises(allm.AllmError, match="has no calibration"):
        generate_verdicts(reloaded_model, processor)
    with pytest.raises(allm.AllmError, match=r"has no detector\.json"):
        allm.load(tmp_path)


def test_pipeline_does_not_select_mps(monkeypatch):
    monkeypatch.setattr("transformers.pipelines.base.is_torch_mps_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pipeline(allm.hf.TASK, str(SAVED_MODEL)).device.type == "cpu"


@pytest.mark.usefixtures("revisions")
def test_cached_pipeline_loads_without_retries(fake_hub, monkeypatch):
    pipeline(allm.hf.TASK, "lab/model", revision="v2")
    fake_hub.drop_connections = True
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("A request was retried."))
    assert pipeline(allm.hf.TASK, "lab/model", revision="v2")(CLIPS[0])["verdict"] == "fake"
