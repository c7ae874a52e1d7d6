"""Label directories, manifests, Parquet files, saved datasets and Hub datasets."""

import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio, write_labeled_dataset

from allm import AllmError
from allm.data.loading import load_dataset
from allm.data.options import DEMO_DIRECTORY, DataOptions
from allm.data.parsing import parse_seconds
from allm.data.rows import iter_trials


@pytest.fixture
def flac_bytes(tmp_path):
    return write_audio(tmp_path / "a.flac", synthesize_speech()).read_bytes()


def load_path(path, **options):
    return load_dataset(DataOptions([str(path)], **options))


def load_manifest(directory, content, file_name="list.csv", **options):
    (directory / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_path(directory / file_name, **options)


def get_labels_by_id(data):
    return {split: dict(zip(rows["id"][:], rows["label"][:], strict=True)) for split, rows in data.items()}


def read_first_waveform(rows):
    return next(iter_trials(rows)).audio.read(SAMPLING_RATE)


def count_samples_per_row(rows):
    return [len(trial.audio.read(SAMPLING_RATE)) for trial in iter_trials(rows)]


def write_parquet(path, audio_bytes, class_names):
    """Write two rows, `0.flac` of class index 1 and `1.flac` of class index 0."""
    features = datasets.Features({"audio": datasets.Audio(), "key": datasets.ClassLabel(names=class_names)})
    audio = [{"bytes": audio_bytes, "path": f"{index}.flac"} for index in range(2)]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"audio": audio, "key": [1, 0]}).cast(features.arrow_schema), path)


def test_directory_names_set_label_split_and_source(tmp_path):
    for name in ("Training/REAL/a.wav", "fake/dev/vocoder/b.WAV", "testing/bona-fide/c.flac", "fake/dev/._b.wav"):
        write_audio(tmp_path / name, synthesize_speech())
    data = load_path(tmp_path)
    assert isinstance(data, datasets.DatasetDict)
    assert get_labels_by_id(data) == {
        "train": {"Training/REAL/a.wav": "real"},
        "validation": {"fake/dev/vocoder/b.WAV": "fake"},
        "test": {"testing/bona-fide/c.flac": "real"},
    }
    assert data["validation"]["source"][0] == "vocoder"


@pytest.mark.parametrize("relative_path", ["other/a.wav", "real/fake/a.wav", "a.wav"])
def test_load_dataset_rejects_file_without_exactly_one_label(tmp_path, relative_path):
    write_labeled_dataset(tmp_path, 1, 1)
    write_audio(tmp_path / relative_path, synthesize_speech())
    with pytest.raises(AllmError, match=relative_path):
        load_path(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("list.csv", "path,label,start\na b.wav,real,1.5\nsub/c.wav,fake,\n"),
        ("list.CSV", '\ufeffPath;Label;Start\r\n"a b.wav";REAL;1,5\r\n;;\r\nsub\\c.wav;Spoof;\r\n'),
        ("list.csv", "My recordings\n\nfile_name, label, start\na b.wav, bona-fide, 0:01.5\n\nsub/c.wav, fake"),
        ("list.txt", "path\tlabel\tstart\r\na b.wav\treal\t1.5\r\nsub/c.wav\tfake\t\r\n".encode("utf-16")),
        ("list.csv", "path,label,start,no\0te\na b.wav,real,1.5\nsub/c.wav,fake,\n"),
        pytest.param("list.csv", f"path,label,start{',' * 2000}\na b.wav,real,1.5\nsub/c.wav,fake,\n", id="wide"),
        ("list.csv", "path,label,start\ra b.wav,real,1.5\rsub/c.wav,fake,\r"),
        ("list.tsv", "label\tpath\tstart\t\t\nbonafide\ta b.wav\t1.5\t\t\nspoof\tsub/c.wav\n"),
        ("list.json", ' [{"path": "a b.wav", "label": "real", "start": 1.5},\n{"path": "sub/c.wav", "label": "fake"}]'),
        ("list.jsonl", '{"path": "a b.wav", "label": "real", "start": 1.5}\n\n{"Path": "sub/c.wav", "label": "fake"}'),
    ],
)
def test_manifest_dialects_produce_identical_rows(tmp_path, file_name, content):
    rows = load_manifest(tmp_path, content, file_name)["all"]
    actual = [(trial.audio.source, trial.audio.start, trial.label) for trial in iter_trials(rows)]
    assert actual == [(tmp_path / "a b.wav", 1.5, "real"), (tmp_path / "sub/c.wav", 0, "fake")]


def test_manifest_row_selects_time_range_and_channel(tmp_path):
    stereo_waveform = np.stack([synthesize_speech(3, 1), synthesize_speech(3, 2)])
    write_audio(tmp_path / "a.wav", stereo_waveform)
    data = load_manifest(tmp_path, "path,label,split,start,end,channel,speaker\na.wav,real,dev,1,2,1,Ann\n")
    expected = stereo_waveform[1, SAMPLING_RATE : 2 * SAMPLING_RATE]
    np.testing.assert_allclose(read_first_waveform(data["validation"]), expected, atol=1e-4)
    assert data["validation"]["speaker"][0] == "Ann"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\na.wav,real\nb.wav,\n", "line 3: the label is missing"),
        ("path,label\na.wav,maybe\n", "line 2: the label 'maybe'"),
        ("path,label\na.wav,0\nb.wav,1\n", "--label_map"),
        ("path,label\n,real\n", "line 2: the path is missing"),
        ("path,label,start,end\na.wav,real,2,1\n", "must be greater than start"),
        ('path,label,start\na.wav,real,"1,500"\n', "thousands or decimals"),
        ("path,label\na,b.wav,real\n", "3 cells, but the header has 2 columns"),
        ('path,label\n"a.wav,real\nb.wav,fake\n', "line 2"),
        ("path,label,Label\na.wav,real,fake\n", "twice"),
        ("a.wav,real\n", "no header"),
        ("path,label\n", "no rows"),
        ("path,label\né.wav,real\n".encode("cp1252"), "CSV UTF-8"),
        ('"path,label"\n"a.wav,real"\n', "header is in one cell"),
        pytest.param("path,label" + ",x" * 999 + "\na.wav,real\n", "1,000 columns", id="wide"),
        pytest.param(f"path,label,start\na.wav,real,{'1' * 99_999}x\n", "^.{,500}$", id="long cell"),
    ],
)
def test_invalid_manifest_error_states_cause(tmp_path, content, message):
    with pytest.raises(AllmError, match=message):
        load_manifest(tmp_path, content)


def test_duration_requires_start_and_column_names_are_lowercased(tmp_path):
    rows = load_manifest(tmp_path, "path,label,start,Duration,GENERATOR\na.wav,real,3,2,x\nb.wav,fake,,9,y\n")["all"]
    assert rows["end"][:] == [5, None]
    assert rows["generator"][:] == ["x", "y"]


def test_paths_and_filters_match_across_unicode_normalization_forms(tmp_path):
    nfc_name, nfd_name = "caf\xe9", "cafe\u0301"
    write_audio(tmp_path / f"{nfd_name}.wav", synthesize_speech())
    write_audio(tmp_path / f"{nfc_name} 2.wav", synthesize_speech())
    content = f"path,label,speaker\n{nfc_name}.wav,real,{nfc_name}\n{nfd_name} 2.wav,fake,{nfd_name}\n"
    rows = load_manifest(tmp_path, content, filter=[f"speaker={nfd_name}"])["all"]
    assert rows["speaker"][:] == [nfc_name, nfc_name]
    assert count_samples_per_row(rows) == [SAMPLING_RATE, SAMPLING_RATE]


def test_json_manifest_enforces_column_limit_across_rows(tmp_path):
    lines = [json.dumps({"path": "a", "label": "real", index: 1}) for index in range(9999)]
    with pytest.raises(AllmError, match="1,000 columns"):
        load_manifest(tmp_path, "\n".join(lines), "a.jsonl")


def test_label_map_rejects_conflicting_entries(tmp_path):
    with pytest.raises(AllmError, match="both real and fake"):
        load_manifest(tmp_path, "path,label\na.wav,0\n", label_map="0=real,0=fake")


def test_label_map_translates_numeric_labels(tmp_path):
    data = load_manifest(tmp_path, "path,label\na.wav,0\nb.wav,1.0\n", label_map="0=spoof,1=real")
    assert get_labels_by_id(data) == {"all": {"a.wav": "fake", "b.wav": "real"}}


@pytest.mark.parametrize("file_name", ["list.csv", "list.jsonl"])
def test_fuzzed_manifest_yields_valid_rows_or_names_file(tmp_path, file_name):
    rows = [
        {"path": f"{index}.wav", "label": "real", "start": index, "end": index + 1.5, "channel": 0}
        for index in range(3)
    ]
    if file_name == "list.csv":
        lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    else:
        lines = [json.dumps(row) for row in rows]
    replacements = [*',;"\n\t{}[]:-9e. \\é', "", "\0", "\\ud800"]
    rng = np.random.default_rng(0)
    for _ in range(200):
        characters = list("\n".join(lines))
        for index in rng.integers(0, len(characters), 2):
            characters[index] = str(rng.choice(replacements))
        try:
            data = load_manifest(tmp_path, "".join(characters), file_name)
        except AllmError as error:
            assert file_name in str(error)
        else:
            assert set(data["all"]["label"][:]) == {"real"}


def test_parse_seconds_accepts_decimal_and_timestamp_formats():
    for deciseconds in np.random.default_rng(0).integers(0, 200_000, 200):
        expected = deciseconds / 10
        minutes, seconds = divmod(expected, 60)
        timestamp = f"{int(minutes) // 60}:{int(minutes) % 60:02}:{seconds:04.1f}"
        assert parse_seconds(timestamp) == pytest.approx(expected)
        assert parse_seconds(str(expected)) == pytest.approx(expected)


def test_asvspoof2019_reference_audio_is_decodable(reference_data_directory):
    (rows,) = load_path(reference_data_directory / "asvspoof2019").values()
    assert len(rows) == 97
    assert min(count_samples_per_row(rows)) > SAMPLING_RATE / 2


def test_parquet_labels_use_class_names(tmp_path, flac_bytes):
    write_parquet(tmp_path / "set/data/train-00000-of-00001.parquet", flac_bytes, ["bonafide", "spoof"])
    write_parquet(tmp_path / "set/data/test-00000-of-00001.parquet", flac_bytes, ["bonafide", "spoof"])
    write_parquet(tmp_path / "one.parquet", flac_bytes, ["fake", "real"])
    data = load_path(tmp_path / "set")
    assert get_labels_by_id(data) == {split: {"0.flac": "fake", "1.flac": "real"} for split in ("train", "test")}
    np.testing.assert_allclose(read_first_waveform(data["test"]), synthesize_speech(), atol=1e-4)
    assert get_labels_by_id(load_path(tmp_path / "one.parquet")) == {"all": {"0.flac": "real", "1.flac": "fake"}}


@pytest.mark.parametrize("path", ["json", "set [v2]/train.parquet"])
def test_parquet_path_is_not_parsed_as_builder_name_or_glob(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    write_parquet(tmp_path / path.partition("/")[0] / "train.parquet", b"audio", ["bonafide", "spoof"])
    assert list(get_labels_by_id(load_path(path)).values()) == [{"0.flac": "fake", "1.flac": "real"}]


def test_load_dataset_rejects_parquet_directory_with_glob_characters(tmp_path):
    write_parquet(tmp_path / "set [v2]/train.parquet", b"audio", ["bonafide", "spoof"])
    with pytest.raises(AllmError, match="Rename"):
        load_path(tmp_path / "set [v2]")


def test_sharded_saved_dataset_remains_memory_mapped(tmp_path, flac_bytes):
    audio = [{"bytes": flac_bytes, "path": f"{index}.flac"} for index in range(4)]
    dataset = datasets.Dataset.from_dict({"wav": audio, "label": ["real", "fake"] * 2})
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    (rows,) = load_path(tmp_path / "saved").values()
    assert count_samples_per_row(rows) == [SAMPLING_RATE] * 4
    blocks = [block for row_blocks in rows.data.blocks for block in row_blocks]
    assert any(isinstance(block, datasets.table.MemoryMappedTable) for block in blocks)


def test_demo_dataset_is_small_balanced_and_decodable():
    assert sum(path.stat().st_size for path in DEMO_DIRECTORY.rglob("*")) < 8e6
    for rows in load_path(DEMO_DIRECTORY).values():
        assert rows["label"][:].count("real") == len(rows) / 2
        assert len(read_first_waveform(rows)) > 2 * SAMPLING_RATE


def test_hub_parquet_and_audio_file_datasets_load_online_and_offline(fake_hub, tmp_path, monkeypatch, flac_bytes):
    write_parquet(tmp_path / "rows.parquet", flac_bytes, ["bonafide", "spoof"])
    parquet_files = {"test-00000-of-00001.parquet": (tmp_path / "rows.parquet").read_bytes()}
    fake_hub.repos["lab/parquet"] = {"private": False, "files": parquet_files}
    fake_hub.repos["lab/files"] = {"private": False, "files": {"real/a.flac": flac_bytes, "fake/b.flac": flac_bytes}}
    parquet_data = load_path("lab/parquet")
    file_data = load_path("lab/files")
    assert get_labels_by_id(parquet_data) == {"test": {"0.flac": "fake", "1.flac": "real"}}
    assert get_labels_by_id(file_data) == {"all": {"fake/b.flac": "fake", "real/a.flac": "real"}}

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert get_labels_by_id(load_path("lab/parquet")) == get_labels_by_id(parquet_data)
    assert get_labels_by_id(load_path("lab/files")) == get_labels_by_id(file_data)
    for rows in (parquet_data["test"], file_data["all"]):
        np.testing.assert_allclose(read_first_waveform(rows), synthesize_speech(), atol=1e-4)
