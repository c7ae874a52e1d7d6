"""Several `--data` values in one command."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from support.tiny_models import SAMPLING_RATE, write_labeled_dataset

from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.data.rows import iter_trials
from allm.data.splits import select_training_splits


def test_training_splits_merge_corpora_with_prefixed_ids(tmp_path, caplog):
    manifests = {
        tmp_path / "a.csv": "path,label,split,Lang\na,real,train,en\nb,spoof,train,EN\nc,fake,dev,de\nd,fake,test,fr\n",
        tmp_path / "b.csv": "path,label,lang\na,real,en\nb,fake,fr\nc,fake,en\n",
        tmp_path / "c.csv": "path,label,split,lang\na,real,test,en",
    }
    for path, text in manifests.items():
        path.write_text(text)
    data = select_training_splits(load_dataset(DataOptions(list(map(str, manifests)), filter=["lang!=fr"])))
    assert {split: rows["id"][:] for split, rows in data.items()} == {
        "train": ["a.csv/a", "a.csv/b", "b.csv/a", "b.csv/c"],
        "validation": ["a.csv/c"],
    }
    assert "excludes c.csv" in caplog.text


def test_load_dataset_concatenates_audio_files_and_embedded_audio(tmp_path):
    directory = write_labeled_dataset(tmp_path / "files", 1, 1)
    parquet_path = tmp_path / "p.parquet"
    features = datasets.Features({"audio": datasets.Audio(), "label": datasets.Value("string")})
    audio = {"bytes": (directory / "real/000.flac").read_bytes(), "path": "clip.flac"}
    table = pa.table({"audio": [audio] * 2, "label": ["real", "fake"]})
    pq.write_table(table.cast(features.arrow_schema), parquet_path)

    rows = load_dataset(DataOptions([str(directory), str(parquet_path)]))["all"]
    sample_counts = {trial.id: len(trial.audio.read(SAMPLING_RATE)) for trial in iter_trials(rows)}
    expected_ids = ["files/fake/000.flac", "files/real/000.flac", "p.parquet/clip.flac", "p.parquet/clip.flac (2)"]
    assert sample_counts == dict.fromkeys(expected_ids, SAMPLING_RATE)
