from itertools import chain

import pytest

from allm import AllmError
from allm.data.loading import load_dataset
from allm.data.options import DataOptions

MANIFEST = "path,label,split,Lang,attack\na,real,train,en,\nb,spoof,train,EN,A1\nc,fake,dev,de,A2\nd,fake,test,fr,A1\n"


def load_filtered_ids(directory, filters):
    path = directory / "a.csv"
    path.write_text(MANIFEST)
    data = load_dataset(DataOptions([str(path)], filter=filters))
    return list(chain.from_iterable(rows["id"][:] for rows in data.values()))


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        (["language=en"], ["a", "b"]),
        (["lang=de", "Lang=fr"], ["c", "d"]),
        (["language=en,fr", "label=Spoof"], ["b", "d"]),
        (["generator=A1,", "split!=eval"], ["a", "b"]),
    ],
)
def test_filters_select_matching_rows(tmp_path, filters, expected_ids):
    assert load_filtered_ids(tmp_path, filters) == expected_ids


@pytest.mark.parametrize(
    ("expression", "message"),
    [("lang", "must look like"), ("lang>=1", "must look like"), ("age=3", "no such column"), ("lang=it", "EN, de")],
)
def test_invalid_filter_error_states_cause(tmp_path, expression, message):
    with pytest.raises(AllmError, match=message):
        load_filtered_ids(tmp_path, [expression])


def test_unmatched_filter_value_logs_warning(tmp_path, caplog):
    assert len(load_filtered_ids(tmp_path, ["attack!=11"])) == 4
    assert "has 11" in caplog.text
