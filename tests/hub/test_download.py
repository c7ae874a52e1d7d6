"""Downloads when the Hub, the network or the cache fails."""

import errno
import json
import os
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.encoders import EncoderSpec, load_encoder
from allm.utils.pretrained import load_model_json, wrap_download_errors

SAVED_MODELS = Path(__file__).parents[1] / "fixtures" / "format-1"
CLIP = (synthesize_speech(1, 900), SAMPLING_RATE)
REPO_ID = "lab/model"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.sleep", lambda _: None)  # skips the client's retry backoff


def inject_failure(failure, fake_hub, monkeypatch):
    """Make downloads fail. `failure` is "offline", "no network", "no response", an errno, or (status, error code)."""

    def raise_os_error(*args, **kwargs):
        raise OSError(failure, os.strerror(failure))

    if failure == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    elif failure == "no network":
        fake_hub.drop_connections = True
    elif failure == "no response":
        monkeypatch.setattr("allm.utils.hub.PROBE_TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr("allm.utils.hub._probe_timeout_times", {})
        fake_hub.hang_connections = True
    elif isinstance(failure, int):
        monkeypatch.setattr(os, "makedirs", raise_os_error)
    else:
        fake_hub.error_response = failure


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("seconds", [1_500_000_000, -1])
def test_load_accepts_any_timeout_and_restores_it(fake_hub, monkeypatch, name, seconds):
    monkeypatch.setattr(huggingface_hub.constants, name, seconds)
    fake_hub.add_repository(REPO_ID, SAVED_MODELS / "classifier")
    assert allm.load(REPO_ID).detect(CLIP).score == allm.load(SAVED_MODELS / "classifier").detect(CLIP).score
    assert getattr(huggingface_hub.constants, name) == seconds


@pytest.mark.parametrize(
    ("failure", "expected_message"),
    [
        ((401, "GatedRepo"), "it is gated"),
        ((401, "RepoNotFound"), "If it is private"),
        ((429, ""), "rate limit"),
        ((503, ""), "cannot be reached"),
        ("no network", "cannot be reached"),
        ("offline", "HF_HUB_OFFLINE forbids"),
        (errno.EROFS, "is read-only"),
        (errno.ENOSPC, "no space left in the Hugging Face cache"),
    ],
)
def test_failed_download_reports_root_cause(fake_hub, monkeypatch, failure, expected_message):
    fake_hub.add_repository(REPO_ID, SAVED_MODELS / "classifier")
    inject_failure(failure, fake_hub, monkeypatch)
    with pytest.raises(allm.AllmError, match=expected_message):
        allm.load(REPO_ID)
    with pytest.raises(allm.AllmError, match=expected_message), wrap_download_errors("--encoder", REPO_ID):
        load_model_json(REPO_ID, "preprocessor_config.json")


@pytest.mark.parametrize("failure", [(429, ""), "no network", "offline", errno.EROFS])
@pytest.mark.parametrize("omitted_file", [None, "detector.json"])
def test_load_falls_back_to_cached_model(fake_hub, monkeypatch, failure, omitted_file):
    files = fake_hub.add_repository(REPO_ID, SAVED_MODELS / "classifier")
    files.pop(omitted_file, None)
    expected = allm.load(REPO_ID, fake_label="a").detect(CLIP)
    inject_failure(failure, fake_hub, monkeypatch)
    assert allm.load(REPO_ID, fake_label="a").detect(CLIP) == expected
    assert load_model_json(REPO_ID, "config.json")["model_type"] == "wav2vec2"
    assert load_model_json(REPO_ID, "absent.json") == {}


def test_load_model_json_raises_offline_for_uncached_file(fake_hub, monkeypatch):
    fake_hub.add_repository(REPO_ID, SAVED_MODELS / "classifier")
    huggingface_hub.snapshot_download(REPO_ID, allow_patterns="config.json")
    inject_failure("offline", fake_hub, monkeypatch)
    with pytest.raises(allm.AllmError, match="lacks all or part"), wrap_download_errors("--encoder", REPO_ID):
        load_model_json(REPO_ID, "preprocessor_config.json")


def test_load_rejects_newer_format_before_downloading_weights(fake_hub, tmp_path):
    files = fake_hub.add_repository(REPO_ID, SAVED_MODELS / "mfaan")
    files["detector.json"] = json.dumps({"format_version": 3}).encode()
    with pytest.raises(allm.AllmError, match="Upgrade allm"):
        allm.load(REPO_ID)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("failure", ["no network", "no response", (503, ""), (429, "")])
def test_cached_models_load_without_retries(fake_hub, monkeypatch, base_model_factory, failure):
    fake_hub.add_repository(REPO_ID, SAVED_MODELS / "mfaan")
    fake_hub.add_repository("lab/encoder", base_model_factory("wavlm"))
    expected = allm.load(REPO_ID).detect(CLIP)
    load_encoder(EncoderSpec("lab/encoder"))
    inject_failure(failure, fake_hub, monkeypatch)
    fake_hub.requests.clear()
    assert allm.load(REPO_ID).detect(CLIP) == expected
    assert load_encoder(EncoderSpec("lab/encoder"))[0] == "wavlm"
    assert len(fake_hub.requests) == (1 if failure == "no response" else 2)
    assert not huggingface_hub.constants.HF_HUB_OFFLINE


def test_incomplete_cache_reports_unreachable_hub(fake_hub):
    fake_hub.add_repository(REPO_ID, SAVED_MODELS / "mfaan")
    huggingface_hub.snapshot_download(REPO_ID, allow_patterns="*.json")
    fake_hub.drop_connections = True
    with pytest.raises(allm.AllmError, match="cannot be reached"):
        allm.load(REPO_ID)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1"])
def test_load_accepts_revision_suffix(fake_hub, revision):
    fake_hub.add_repository(REPO_ID, SAVED_MODELS / "mfaan")
    commit_sha = fake_hub.add_revision(REPO_ID, revision, SAVED_MODELS / "ensemble")
    assert allm.load(REPO_ID).config.detector_type != "ensemble"
    expected = allm.load(SAVED_MODELS / "ensemble").detect(CLIP)
    assert allm.load(f"{REPO_ID}@{revision}").detect(CLIP) == expected
    fake_hub.drop_connections = True
    assert allm.load(f"{REPO_ID}@{revision}").folder.name == commit_sha
    assert allm.load(f"{REPO_ID}@{commit_sha}").detect(CLIP) == expected


@pytest.mark.parametrize(("revision", "expected_message"), [("v9", "no such branch"), ("", "empty revision")])
def test_load_rejects_invalid_revision(fake_hub, revision, expected_message):
    fake_hub.add_repository(REPO_ID, SAVED_MODELS / "mfaan")
    with pytest.raises(allm.AllmError, match=expected_message):
        allm.load(f"{REPO_ID}@{revision}")


def test_load_says_where_to_get_model_if_given_recording(tmp_path):
    (tmp_path / "note.opus").touch()
    with pytest.raises(allm.AllmError, match=r"note.opus is a file.*run `allm train`"):
        allm.load(tmp_path / "note.opus")


def test_pickled_weights_are_not_downloaded_again_as_safetensors(fake_hub, monkeypatch, base_model_factory, tmp_path):
    directory = shutil.copytree(base_model_factory("wavlm"), tmp_path / "encoder")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    fake_hub.add_repository(REPO_ID, directory).pop("model.safetensors")
    conversion_started = threading.Event()
    monkeypatch.setattr(transformers.modeling_utils, "auto_conversion", lambda *_, **__: conversion_started.set())
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    load_encoder(EncoderSpec(REPO_ID))
    assert not conversion_started.wait(0.1)
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
