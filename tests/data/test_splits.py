import numpy as np
import pytest

from allm import AllmError
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.data.splits import hold_out_validation, select_evaluation_split, select_training_splits


def load_manifest(directory, header, rows):
    path = directory / "list.csv"
    lines = [",".join(map(str, row)) for row in rows]
    path.write_text("\n".join([header, *lines]))
    return load_dataset(DataOptions([str(path)]))


@pytest.mark.parametrize("column", ["speaker", "source"])
def test_hold_out_validation_keeps_groups_disjoint_and_logs_grouping(tmp_path, caplog, column):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows = [(f"{index}.wav", "real" if index % 10 == 0 else "fake", rng.integers(15)) for index in range(400)]
        data = hold_out_validation(load_manifest(tmp_path, f"path,label,{column}", rows)["all"], seed)
        assert set(data["train"][column][:]).isdisjoint(data["validation"][column][:])
        assert sorted(data["train"]["id"][:] + data["validation"]["id"][:]) == sorted(row[0] for row in rows)
        assert all(set(split_rows["label"][:]) == {"real", "fake"} for split_rows in data.values())
        assert 0.07 < len(data["validation"]) / 400 < 0.3
    assert f"grouped by {column}." in caplog.text


def test_hold_out_validation_keeps_recording_segments_in_one_split(tmp_path):
    rows = []
    for index in range(12):
        label = "fake" if index % 2 else "real"
        rows += [(f"{index}.wav", label, start, start + 1) for start in range(5)]
    data = hold_out_validation(load_manifest(tmp_path, "path,label,start,end", rows)["all"], 0)
    assert set(data["train"]["recording"][:]).isdisjoint(data["validation"]["recording"][:])


def test_select_training_splits_rejects_test_only_data(tmp_path):
    data = load_manifest(tmp_path, "path,label,split", [("a.wav", "real", "eval")])
    with pytest.raises(AllmError, match="no train split"):
        select_training_splits(data)


def test_select_evaluation_split_rejects_missing_requested_split(tmp_path):
    data = load_manifest(tmp_path, "path,label,split", [("a.wav", "real", "train")])
    with pytest.raises(AllmError, match="no test split"):
        select_evaluation_split(data, "test")
