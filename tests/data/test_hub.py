"""Hub datasets: archives, configurations, and validation before the download."""

import io
import re
import shutil
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.fake_hub import FakeHubHandler

from allm import AllmError
from allm.data import hub_validation
from allm.data.archives import extract_archive
from allm.data.loading import load_dataset
from allm.data.options import DataOptions

LARGE_AUDIO = np.random.default_rng(0).bytes(2**20)


@pytest.fixture
def add_dataset(fake_hub, tmp_path):
    """A function that adds a repository with the given files, and returns its id, which no other test uses."""

    def add(files):
        repo_id = f"lab/{tmp_path.name}"
        fake_hub.repos[repo_id] = {"private": False, "files": files}
        return repo_id

    return add


@pytest.fixture
def response_sizes(monkeypatch):
    """The size of each file body that the Hub has sent. It serves ranges, and every archive counts as large."""
    sizes = []
    send_content = FakeHubHandler._send_content

    def send_range(handler, content, status_code=200, **headers):
        if handler.command == "GET" and isinstance(content, bytes):
            if match := re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers.get("Range", "")):
                content, status_code = content[int(match[1]) : int(match[2]) + 1], 206
            sizes.append(len(content))
        send_content(handler, content, status_code, **headers)

    monkeypatch.setattr(FakeHubHandler, "_send_content", send_range)
    monkeypatch.setattr(hub_validation, "REMOTE_BLOCK_BYTES", 2**14)
    monkeypatch.setattr(hub_validation, "MAX_VALIDATION_DOWNLOAD_BYTES", 2**15)
    return sizes


def build_zip(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_tar(files, mode="w", **member_attributes):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            for attribute, value in member_attributes.items():
                setattr(member, attribute, value)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def build_parquet(**cells):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([{"audio": {"bytes": LARGE_AUDIO, "path": "a.wav"}, **cells}]), file)
    return file.getvalue()


def load_contents(name, **options):
    """Return the split, the label and the audio bytes of each row."""
    contents = set()
    for split, rows in load_dataset(DataOptions([name], **options)).items():
        for label, audio in zip(rows["label"][:], rows["audio"][:], strict=True):
            contents.add((split, label, audio["bytes"] or Path(audio["path"]).read_bytes()))
    return contents


ARCHIVE_LAYOUTS = {
    "in the wild": (
        {
            "release_in_the_wild.zip": build_zip(
                {"release_in_the_wild/0.wav": LARGE_AUDIO, "release_in_the_wild/meta.csv": b"file,label\n0.wav,spoof"}
            )
        },
        {("all", "fake", LARGE_AUDIO)},
    ),
    "asvspoof 5": (
        {
            "ASVspoof5_protocols.tar": build_tar(
                {"ASVspoof5.train.tsv": b"S T_1 F - - - AC1 A01 spoof -\nS T_2 F - - - - bonafide bonafide -"}
            ),
            "flac_T_aa.tar": build_tar({"flac_T/T_1.flac": LARGE_AUDIO}),
            "flac_T_ab.tar": build_tar({"flac_T/T_2.flac": b"2"}),
        },
        {("train", "fake", LARGE_AUDIO), ("train", "real", b"2")},
    ),
    "labels and splits in archive names": (
        {
            "train.tar.gz": build_tar({"real/a.wav": b"1"}, "w:gz"),
            "test_fake.zip": build_zip({"a.wav": b"2"}),
            "test.zip": build_zip({"test/real/a.wav": b"3"}),
        },
        {("train", "real", b"1"), ("test", "fake", b"2"), ("test", "real", b"3")},
    ),
    "manifest beside the archive": (
        {"metadata.csv": b"file,label,set\na.wav,real,dev", "train.zip": build_zip({"a.wav": b"1"})},
        {("validation", "real", b"1")},
    ),
    "wrapper directory": (
        {"README.md": b"", "all.zip": build_zip({"v1/metadata.csv": b"file,label\na.wav,real", "v1/a.wav": b"1"})},
        {("all", "real", b"1")},
    ),
}


@pytest.mark.usefixtures("response_sizes")
@pytest.mark.parametrize("layout", ARCHIVE_LAYOUTS)
def test_archives_are_extracted_and_load_from_cache_when_hub_is_unreachable(fake_hub, add_dataset, layout):
    files, expected = ARCHIVE_LAYOUTS[layout]
    repo_id = add_dataset(files)
    assert load_contents(repo_id) == expected
    fake_hub.drop_connections = True
    fake_hub.requests.clear()
    assert load_contents(repo_id) == expected
    assert len(fake_hub.requests) == 1


INVALID_REPOSITORIES = {
    "no label column": {"train.parquet": build_parquet(kind="R")},
    "--label_map 'R=real": {"train.parquet": build_parquet(real_or_fake="R")},
    "row 0: turn 1": {"train.parquet": build_parquet(messages=[{"role": "user", "content": "Why?"}])},
    "exactly one of real/ and fake/": {"human/a.wav": LARGE_AUDIO},
    "the label 'maybe'": {"a.zip": build_zip({"a.wav": LARGE_AUDIO, "metadata.csv": b"file,label\na.wav,maybe"})},
    "the label '7'": {"a.tar": build_tar({"a.wav": LARGE_AUDIO}), "metadata.csv": b"file,label\na.wav,7"},
    "outside the dataset": {"a.zip": build_zip({"../real/a.wav": LARGE_AUDIO})},
    "not single zip or tar files": {"audio.tar.gz.partaa": LARGE_AUDIO},
}


@pytest.mark.parametrize("message", INVALID_REPOSITORIES)
def test_invalid_dataset_is_rejected_before_its_audio_is_downloaded(add_dataset, response_sizes, message):
    with pytest.raises(AllmError, match=message):
        load_contents(add_dataset(INVALID_REPOSITORIES[message]))
    assert sum(response_sizes) < len(LARGE_AUDIO) / 4


def test_dataset_that_exceeds_free_space_is_not_downloaded(add_dataset, response_sizes, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.5 * len(LARGE_AUDIO)))
    with pytest.raises(AllmError, match=r"requires .* GB free"):
        load_contents(add_dataset({"a.tar": build_tar({"real/a.wav": LARGE_AUDIO})}))
    assert not response_sizes


def test_archives_with_conflicting_files_are_rejected(add_dataset):
    repo_id = add_dataset({"a.zip": build_zip({"real/a.wav": b"1"}), "b.zip": build_zip({"real/a.wav": b"2"})})
    with pytest.raises(AllmError, match="different file with the same path"):
        load_contents(repo_id)


@pytest.mark.usefixtures("response_sizes")
def test_dataset_config_selects_configuration_online_and_offline(fake_hub, add_dataset):
    configs = [f"- config_name: {name}\n  data_files: {name}/*.parquet\n" for name in ("en", "de")]
    repo_id = add_dataset(
        {
            "README.md": f"---\nconfigs:\n{''.join(configs)}---\n".encode(),
            "en/a.parquet": build_parquet(label="genuine"),
            "de/a.parquet": build_parquet(label="spoofing"),
        }
    )
    for name in (None, "fr"):
        with pytest.raises(AllmError, match=r"'en', 'de'.* --dataset_config"):
            load_contents(repo_id, dataset_config=name)
    assert load_contents(repo_id, dataset_config="de") == {("train", "fake", LARGE_AUDIO)}
    fake_hub.drop_connections = True
    assert load_contents(repo_id, dataset_config="de") == {("train", "fake", LARGE_AUDIO)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", build_zip({"../escaped.wav": b"1"}), "outside the dataset"),
        ("a.tar", build_tar({"../escaped.wav": b"1"}), "outside the dataset"),
        ("a.tar", build_tar({"a.wav": b""}, type=tarfile.SYMTYPE, linkname="../a.tar"), "symbolic link"),
        ("a.tar", build_tar({"a.wav": b""}, type=tarfile.LNKTYPE, linkname="../a.tar"), "Cannot extract"),
        ("a.zip", b"PK", "damaged"),
    ],
    ids=["zip path", "tar path", "symbolic link", "hard link", "damaged"],
)
def test_extract_archive_rejects_unsafe_members(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "output").mkdir()
    with pytest.raises(AllmError, match=message):
        extract_archive(tmp_path / name, tmp_path / "output")
    assert {path.name for path in tmp_path.rglob("*")} == {name, "output"}
