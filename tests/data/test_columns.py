"""Time, split and label columns are read where they are clear, and are otherwise rejected by name."""

import re

import pytest

from allm import AllmError
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.data.splits import select_evaluation_split, select_training_splits


@pytest.fixture
def load_lines(tmp_path):
    def load(*lines, **options):
        (tmp_path / "list.csv").write_text("\n".join(lines), "utf-8")
        return load_dataset(DataOptions([str(tmp_path / "list.csv")], **options))

    return load


def get_ids(data):
    return {split: rows["id"][:] for split, rows in data.items()}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Start time (s),End time (s)", "2,6"),
        ("start,dur", "2,4"),
        ("start,end", "2 s,6000ms"),
        ("Begin Time [sec],Length", "2,4"),
        ("startMs,endMs", "2000,6000"),
        ("start,Duration (ms)", "2,4000"),
        ("tstart,tend", "2,6"),
        ("segment_start,segment_end,duration", "2,6,14"),
        ("start,end,duration", "2,,4"),
        ("offset,duration", "2,4"),
        ("onset,offset", "2,6"),
        ("from,to", "0:02,0:06"),
        ("Start (mm:ss),Stop (mm:ss)", "0:02,0:06"),
    ],
)
def test_clear_time_columns_select_the_segment(load_lines, header, cells):
    assert get_ids(load_lines(f"file,label,{header}", f"a.wav,real,{cells}")) == {"all": ["a.wav@2-6"]}


@pytest.mark.parametrize(
    ("header", "rows", "column"),
    [
        ("offset", ["2"], "offset"),
        ("start_sample,end_sample", ["32000,96000"], "start_sample"),
        ("fake_start,fake_end", ["2,6"], "fake_start"),
        ("start,speech_duration", ["2,4"], "speech_duration"),
        ("t0,t1", ["2,6"], "t0"),
        ("time range", ["0:02 - 0:06"], "time range"),
        ("Anfang (s),Ende (s)", ["2,6"], "Anfang (s)"),
        ("inicio,fin", ["0:02,0:06"], "inicio"),
        ("a,b", ["2,6", "8,12"], "a"),
        ("start,Dauer", ["2,4"], "Dauer"),
        ("von,end", ["2,6"], "von"),
        ("segment", ["2-6", "8-12"], "segment"),
    ],
)
def test_unclear_time_column_is_rejected_until_columns_option_resolves_it(load_lines, header, rows, column):
    lines = [f"file,label,{header}", *(f"a.wav,real,{cells}" for cells in rows)]
    with pytest.raises(AllmError, match=re.escape(f"the column {column!r} may contain start or end times")):
        load_lines(*lines)
    assert set(load_lines(*lines, columns="start=,end=")["all"]["start"][:]) == {None}


def test_ordinary_metadata_is_neither_read_nor_rejected(load_lines):
    data = load_lines(
        "file,label,dur,source_start_s,start_date,from,to,sample_rate,speaker,text,place,fold,notes,prediction",
        "/home/dev/a.wav,real,3.5,60,2024-01-02,Ann,Bob,16000,Val,test,train,1,a test call,fake",
        "/home/dev/b.wav,fake,4.5,0,2024-01-03,Bob,Ann,22050,Dev,train,car,2,,fake",
    )
    assert get_ids(data) == {"all": ["/home/dev/a.wav", "/home/dev/b.wav"]}


@pytest.mark.parametrize(
    ("header", "train_cells", "test_cells"),
    [
        ("set", "train", "test"),
        ("Verwendung", "Training set", "Held-out"),
        ("subset,usage", "clean,train", "clean,eval"),
        ("original_split,split", "test,train", "train,test"),
    ],
)
def test_split_column_is_found_by_its_values(load_lines, header, train_cells, test_cells):
    data = load_lines(f"file,label,{header}", f"a.wav,real,{train_cells}", f"b.wav,fake,{test_cells}")
    assert get_ids(data) == {"train": ["a.wav"], "test": ["b.wav"]}


@pytest.mark.parametrize(
    ("header", "first_cells", "second_cells", "message"),
    [
        ("set", "A", "B", "'set' may mark held-out rows"),
        ("is_test", "0", "1", "'is_test' may mark"),
        ("holdout", "", "x", "'holdout' may mark"),
        ("group", "train", "test_unseen", "'group' may mark"),
        ("split,is_test", "train,no", "train,yes", "'is_test' may mark"),
        ("a,b", "train,test", "test,train", "'a' and 'b' could each be the split"),
        ("set", "", "test", "line 2: the split is missing"),
    ],
)
def test_unclear_split_column_is_rejected(load_lines, header, first_cells, second_cells, message):
    lines = [f"file,label,{header}", f"a.wav,real,{first_cells}", f"b.wav,fake,{second_cells}"]
    with pytest.raises(AllmError, match=message):
        load_lines(*lines)
    assert list(load_lines(*lines, columns="split=")) == ["all"]


def test_manifest_paths_give_missing_splits_and_labels(load_lines):
    data = load_lines("file", "dev/train/real/a.wav", "dev/test/fake/b.wav")
    assert {split: rows["label"][:] for split, rows in data.items()} == {"train": ["real"], "test": ["fake"]}
    with pytest.raises(AllmError, match=r"line 2: a\.wav is under none of"):
        load_lines("file,label", "a.wav,real", "test/b.wav,fake")


@pytest.mark.parametrize(
    ("paths", "expected_splits"),
    [
        (["train-clean/real/a.wav", "test-clean/fake/b.wav"], {"train", "test"}),
        (["Training set/real/a.wav", "test_data/fake/b.wav"], {"train", "test"}),
        (["real/test-clean/a.wav", "fake/xtts/b.wav"], {"all"}),
    ],
)
def test_compound_directory_names_are_splits_only_if_they_cover_all_files(tmp_path, paths, expected_splits):
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch()
    assert load_dataset(DataOptions([str(tmp_path)])).keys() == expected_splits


def test_metadata_file_with_splits_is_not_skipped_for_label_directories(tmp_path):
    for label in ("real", "fake"):
        (tmp_path / label).mkdir()
        (tmp_path / label / "a.wav").touch()
    (tmp_path / "metadata.csv").write_text("file,usage\nreal/a.wav,train\nfake/a.wav,test\n")
    assert get_ids(load_dataset(DataOptions([str(tmp_path)]))) == {"train": ["real/a.wav"], "test": ["fake/a.wav"]}


def test_concatenated_dataset_named_test_is_not_trained_on(tmp_path):
    paths = [tmp_path / "calls.csv", tmp_path / "calls_test.csv", tmp_path / "test" / "metadata.csv"]
    (tmp_path / "test").mkdir()
    for path in paths:
        path.write_text("file,label\na.wav,real\n")
    data = select_training_splits(load_dataset(DataOptions(list(map(str, paths)))))
    assert get_ids(data) == {"train": ["calls.csv/a.wav"]}


def test_no_command_falls_back_on_an_unsuitable_split(load_lines):
    with pytest.raises(AllmError, match="no train split"):
        select_training_splits(load_lines("file,label,split", "a.wav,real,test-clean"))
    with pytest.raises(AllmError, match="pass --split train"):
        select_evaluation_split(load_lines("file,label,split", "a.wav,real,train"), None)


@pytest.mark.parametrize(
    ("header", "real_cell", "fake_cell", "options"),
    [
        ("real_or_fake", "R", "WF1", {"label_map": "R=real,WF1=fake"}),
        ("label", "genuine", "spoofing", {}),
        ("ground truth", "bonafide", "spoof", {}),
        ("is_fake", "0", "1", {}),
        ("isReal", "TRUE", "FALSE", {}),
        ("label,verdict", "fake,real", "real,fake", {"columns": "label=Verdict"}),
    ],
)
def test_label_column_is_found_by_name_values_or_option(load_lines, header, real_cell, fake_cell, options):
    data = load_lines(f"file,{header}", f"a.wav,{real_cell}", f"b.wav,{fake_cell}", **options)
    assert data["all"]["label"][:] == ["real", "fake"]


@pytest.mark.parametrize(
    ("lines", "columns", "message"),
    [
        (["file,prediction", "a.wav,real"], None, "no label column"),
        (["file,a,b", "a.wav,real,fake"], None, "'a' and 'b' could each be the label"),
        (["file,real_or_fake", "a.wav,R", "b.wav,WF1"], None, "--label_map.* contains 'R', 'WF1'"),
        (["file,label,set,set", "a.wav,real,test,train"], None, "'set' appears twice"),
        (["file,label", "a.wav,real"], "label=truth", "--columns label=truth: .* no such column"),
        (["file,label", "a.wav,real"], "colour=label", "The roles are path, label"),
    ],
)
def test_column_error_names_the_cause(load_lines, lines, columns, message):
    with pytest.raises(AllmError, match=message):
        load_lines(*lines, columns=columns)


def test_columns_option_selects_path_times_and_breakdown(load_lines):
    columns = "audio=Datei,start=von,end=bis (ms),generator=tts"
    data = load_lines("Datei;label;von;bis (ms);tts", "a.wav;fake;2;6000;xtts", columns=columns)
    assert get_ids(data) == {"all": ["a.wav@2-6"]}
    assert data["all"]["generator"][:] == ["xtts"]
