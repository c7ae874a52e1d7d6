"""Parquet files whose audio is an array of samples."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm import AllmError
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.data.rows import iter_trials

WAVEFORM = synthesize_speech().astype(np.float32)
SAMPLES = WAVEFORM.tolist()


def load_row(directory, cells, **options):
    pq.write_table(pa.Table.from_pylist([{"label": "real", **cells}]), directory / "rows.parquet")
    return load_dataset(DataOptions([str(directory / "rows.parquet")], **options))["all"]


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"audio": {"array": SAMPLES, "path": "a.wav", "sampling_rate": SAMPLING_RATE}}, None),
        ({"embedding": [0.5], "waveform": WAVEFORM, "sample_rate": float(SAMPLING_RATE)}, None),
        ({"speech": (WAVEFORM * 32768).astype(np.int16), "sr": SAMPLING_RATE}, None),
        ({"audio": [SAMPLES, SAMPLES], "sampling_rate": SAMPLING_RATE}, None),
        ({"audio": [[sample] for sample in SAMPLES], "sampling_rate": SAMPLING_RATE}, None),
        ({"x": SAMPLES, "hz": SAMPLING_RATE}, "audio=x,sampling_rate=hz"),
    ],
)
def test_sample_array_decodes_to_the_same_waveform(tmp_path, cells, columns):
    (trial,) = iter_trials(load_row(tmp_path, cells, columns=columns))
    np.testing.assert_allclose(trial.audio.read(SAMPLING_RATE), WAVEFORM, atol=1e-3)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.parquet"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"audio": [0.5]}, "no sampling rate"),
        ({"audio": [0.5], "sr": 0}, "row 0: the sampling rate '0'"),
        ({"audio": [[0.5], [0.5, 0.5]], "sr": 8000}, "row 0: the channels"),
        ({"embedding": [0.5], "sr": 8000}, "no audio column"),
    ],
)
def test_invalid_sample_array_error_states_cause(tmp_path, cells, message):
    with pytest.raises(AllmError, match=message):
        load_row(tmp_path, cells)
