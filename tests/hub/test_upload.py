import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants
from support.fake_hub import DEFAULT_COMMIT_SHA, VALID_TOKEN
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

import allm
from allm.hub.upload import HubRepository
from allm.storage.metadata import ModelMetadata
from allm.storage.staging import stage_model_directory

SAVED_MODELS = Path(__file__).parents[1] / "fixtures" / "format-1"
CLIP = (synthesize_speech(2, 900), SAMPLING_RATE)


def write_confidential_dataset(corpus_directory, directory):
    """Copy the corpus, and add a manifest with speaker names and one missing file."""
    shutil.copytree(corpus_directory, directory)
    lines = ["path,label,split,speaker"]
    for path in directory.glob("*/*/*"):
        split, label, _ = path.relative_to(directory).parts
        lines.append(f"{path.relative_to(directory)},{label},{split},witness-{path.stem}")
    lines.append("missing.flac,real,train,witness-9")
    (directory / "metadata.csv").write_text("\n".join(lines))
    return directory


def test_train_pushes_private_model_without_local_data(
    fake_hub, training_flags_factory, run_cli, base_model_factory, corpus_directory, tmp_path
):
    fake_hub.add_repository("maker/encoder", base_model_factory("wavlm"))
    prompt_path = tmp_path / "prompt.yaml"
    prompt_path.write_text("system: Listen.")
    flags = training_flags_factory(
        tmp_path / "run",
        "maker/encoder",
        data=write_confidential_dataset(corpus_directory, tmp_path / "secret-case"),
        prompt=prompt_path,
        cache_dir=tmp_path / "cache",
        report_to="tensorboard",
        push_to_hub=True,
        hub_model_id="lab/model",
        hub_token=VALID_TOKEN,
    )
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0, stderr

    repo = fake_hub.repos["lab/model"]
    assert repo["private"]
    assert not [name for name in repo["files"] if name.startswith(("training", "heard", "runs", "checkpoint"))]
    for name, content in repo["files"].items():
        for secret in (VALID_TOKEN, str(tmp_path.parent), "secret-case", "witness", ".flac"):
            assert secret.encode() not in content, (name, secret)
    card = ModelCard(repo["files"]["README.md"].decode())
    assert card.data.base_model == ["maker/encoder"]
    for expected_text in (DEFAULT_COMMIT_SHA, "12 real and 12 fake", "8 of 8", "openSMILE", "Limits"):
        assert expected_text in card.text
    assert allm.load("lab/model").detect(CLIP) == allm.load(tmp_path / "run").detect(CLIP)


def test_push_omits_unlisted_files(fake_hub, run_cli, model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    write_audio(directory / "evidence.wav", synthesize_speech())
    (directory / "metrics.json").write_text("{}")
    assert run_cli("push", directory, "lab/open", "--public")[0] == 0
    assert not fake_hub.repos["lab/open"]["private"]
    assert not {"evidence.wav", "metrics.json"} & fake_hub.repos["lab/open"]["files"].keys()


def test_push_rejects_public_repository_without_flag(fake_hub, run_cli, model_directory):
    fake_hub.repos["lab/open"] = {"private": False, "files": {}}
    exit_code, _, stderr = run_cli("push", model_directory, "lab/open")
    assert (exit_code, fake_hub.repos["lab/open"]["files"]) == (2, {})
    assert "--public" in stderr


def test_push_deletes_only_files_of_previous_model(fake_hub, run_cli):
    assert run_cli("push", SAVED_MODELS / "coherence", "lab/model")[0] == 0
    fake_hub.repos["lab/model"]["files"]["LICENSE"] = b"added by the user"
    assert run_cli("push", SAVED_MODELS / "enf-paper", "lab/model")[0] == 0
    expected_names = {"LICENSE", "README.md", "about.json", "detector.json", "model.safetensors"}
    assert fake_hub.repos["lab/model"]["files"].keys() == expected_names


@pytest.mark.parametrize("name", ["trees.json", "encoder.safetensors"])
def test_push_rejects_truncated_file(fake_hub, run_cli, tmp_path, name):
    directory = shutil.copytree(SAVED_MODELS / "coherence", tmp_path / "model")
    path = directory / name
    path.write_bytes(path.read_bytes()[:-9])
    exit_code, _, stderr = run_cli("push", directory, "lab/model")
    assert (exit_code, fake_hub.repos) == (2, {})
    assert f"{name} is missing or damaged" in stderr


def test_push_rejects_modified_weights(fake_hub, run_cli, tmp_path):
    allm.load(SAVED_MODELS / "mfaan").save(tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-64] + b"\x01" * 64)
    exit_code, _, stderr = run_cli("push", tmp_path, "lab/model")
    assert (exit_code, fake_hub.repos) == (2, {})
    assert "wrong checksum: model.safetensors" in stderr


@pytest.mark.parametrize("operation", ["push", "copy"])
@pytest.mark.parametrize("defect", ["no file list", "file link", "directory link", "internal link", "foreign file"])
def test_foreign_files_are_not_pushed_or_copied(fake_hub, tmp_path, operation, defect):
    directory = tmp_path / "model"
    if defect == "foreign file":  # only checksums identify it
        allm.load(SAVED_MODELS / "mfaan").save(directory)
    else:
        shutil.copytree(SAVED_MODELS / "mfaan", directory)
    detector = allm.load(directory)
    (directory / "evidence.wav").write_text("secret")
    (tmp_path / "notes.txt").write_text("secret")
    (directory / "file").symlink_to(tmp_path / "notes.txt")
    (directory / "parent").symlink_to(tmp_path)
    (directory / "internal").symlink_to("evidence.wav")
    name = {
        "no file list": "about.json",
        "file link": "file",
        "directory link": "parent/notes.txt",
        "internal link": "internal",
        "foreign file": "evidence.wav",
    }[defect]
    if defect == "no file list":
        (directory / name).unlink()
    else:
        ModelMetadata(["model.safetensors", name]).save(directory)

    write_model = {
        "push": lambda: HubRepository("lab/model").push_model(directory),
        "copy": lambda: detector.save(tmp_path / "copy"),
    }[operation]
    with pytest.raises(allm.AllmError, match=f"{name} is missing|{name} is not a regular|different files: {name}"):
        write_model()
    assert not fake_hub.repos
    assert not (tmp_path / "copy").exists()


def test_push_uploads_subdirectories_and_accepts_cached_model(fake_hub, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    detector = allm.load(SAVED_MODELS / "mfaan")
    adapter_names = {f"adapters/{name}/adapter_config.json" for name in ("scoring", "chat")}
    with stage_model_directory(tmp_path / "model", detector.config) as staging_directory:
        shutil.copy(detector.folder / "model.safetensors", staging_directory)
        for name in {*adapter_names, "training.json"}:
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).write_text("{}")
    (tmp_path / "model/checkpoint-1").mkdir()
    (tmp_path / "model/checkpoint-1/optimizer.pt").touch()
    expected_names = {*adapter_names, "README.md", "about.json", "detector.json", "model.safetensors"}

    assert run_cli("push", tmp_path / "model", "lab/first")[0] == 0
    assert run_cli("push", "lab/first", "lab/second")[0] == 0
    allm.load("lab/second").save(tmp_path / "copy")
    assert run_cli("push", tmp_path / "copy", "lab/third")[0] == 0
    assert [repo["files"].keys() for repo in fake_hub.repos.values()] == [expected_names] * 3


@pytest.mark.parametrize("token", ["", "hf_wrong"])
def test_train_rejects_invalid_token_before_training(
    fake_hub, training_flags_factory, run_cli, tmp_path, monkeypatch, token
):
    monkeypatch.setenv("HF_TOKEN", token)
    fake_hub.repos["user/run"] = {"private": True, "files": {}}  # FakeHub grants read access to any token
    flags = training_flags_factory(tmp_path / "run", hub_model_id="user/run")
    exit_code, _, stderr = run_cli("train", *flags, "--push_to_hub")
    assert (exit_code, stderr.count("\n")) == (2, 1), stderr
    assert "write access" in stderr
    assert not (tmp_path / "run").exists()


def test_failed_push_keeps_model_and_prints_retry_command(fake_hub, training_flags_factory, run_cli, tmp_path):
    fake_hub.fail_commits = True
    exit_code, _, stderr = run_cli("train", *training_flags_factory(tmp_path / "run", max_steps=1), "--push_to_hub")
    assert exit_code == 2

    fake_hub.fail_commits = False
    _, retry_command = stderr.split("Try again with: allm ")
    assert run_cli(*retry_command.split())[0] == 0
    assert allm.load("user/run").detect(CLIP).score is not None


def test_transformers_loads_pushed_model(fake_hub, run_cli, model_directory):
    import allm.hf

    run_cli("push", model_directory, "lab/tiny")
    detector = allm.load(model_directory)
    model = transformers.AutoModel.from_pretrained("lab/tiny")
    processor = transformers.AutoProcessor.from_pretrained("lab/tiny")
    waveform = synthesize_speech()
    with torch.no_grad():
        scores = model(**processor((waveform, SAMPLING_RATE))).scores.tolist()
    assert scores == pytest.approx(detector.score_windows([waveform]), abs=1e-3)

    pipeline = transformers.pipeline(allm.hf.TASK, "lab/tiny")
    expected = detector.detect(CLIP)
    for row in (pipeline(CLIP), *pipeline([CLIP, {"array": CLIP[0], "sampling_rate": SAMPLING_RATE}])):
        assert (row["verdict"], row["score"]) == (expected.verdict, pytest.approx(expected.score, abs=1e-3))
