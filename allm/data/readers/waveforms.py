"""Encode a column of sample arrays as WAV files, so that it is read like any other embedded audio."""

import io
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, LargeList, List, Value
from datasets.fingerprint import Hasher
lazy from scipy.io import wavfile

from allm.data.parsing import ColumnOverrides, find_columns, to_string
from allm.data.rows import AUDIO_TYPE, READ_BATCH_SIZE
from allm.errors import AllmError

SAMPLE_DTYPES = ("float16", "float32", "float64", "int16")
MAX_SAMPLING_RATE = 768_000


def is_sample_array(feature: Any) -> bool:
    """Return whether `feature` is a list of samples, or a list of such lists for several channels."""
    if not isinstance(feature, List | LargeList):
        return False
    element = feature.feature.feature if isinstance(feature.feature, List | LargeList) else feature.feature
    return isinstance(element, Value) and element.dtype in SAMPLE_DTYPES


def is_waveform_struct(feature: Any) -> bool:
    """Return whether `feature` is `{"array", "sampling_rate"}`, as which `datasets` saves decoded audio."""
    return isinstance(feature, dict) and "sampling_rate" in feature and is_sample_array(feature.get("array"))


def encode_waveforms(origin: str, dataset: Dataset, audio_column: str, overrides: ColumnOverrides) -> Dataset:
    """Return a dataset whose only column, `audio`, contains the arrays in `audio_column` as WAV files.

    The result is written to the cache of `datasets` once, and is memory-mapped.

    Raises:
        AllmError: A row has no valid sampling rate, or channels of different lengths. `origin` names the dataset.
    """
    is_struct = is_waveform_struct(dataset.features[audio_column])
    rate_columns = [] if is_struct else [find_columns(dataset.column_names, overrides)["sampling_rate"]]

    def encode_batch(batch: pa.Table, indices: list[int]) -> pa.Table:
        column = batch[audio_column]
        arrays = pc.struct_field(column, "array") if is_struct else column
        rates = pc.struct_field(column, "sampling_rate") if is_struct else batch[rate_columns[0]]
        files = []
        for index, samples, rate in zip(indices, arrays, rates.to_pylist(), strict=True):
            try:
                files.append({"bytes": _encode_wav(samples.values, to_string(rate)), "path": None})
            except ValueError as error:
                raise AllmError(f"{origin}, row {index}: {error}.") from error
        return pa.table({"audio": pa.array(files, AUDIO_TYPE)})

    # By default, `map` would write next to the user's dataset.
    fingerprint = Hasher.hash((dataset._fingerprint, audio_column, rate_columns))
    cache_path = Path(datasets.config.HF_DATASETS_CACHE, "allm-waveforms", f"{fingerprint}.arrow")
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    source = dataset.select_columns([audio_column, *rate_columns]).with_format("arrow")
    return source.map(
        encode_batch,
        with_indices=True,
        batched=True,
        batch_size=READ_BATCH_SIZE,
        remove_columns=source.column_names,
        features=Features.from_arrow_schema(pa.schema({"audio": AUDIO_TYPE})),
        cache_file_name=str(cache_path),
        new_fingerprint=fingerprint,
        desc="Encoding waveforms",
    )


def _encode_wav(samples: pa.Array | None, rate_text: str) -> bytes:
    if not samples:  # reported later, like any empty file
        return b""
    if not (rate_text.isdecimal() and 0 < int(rate_text) <= MAX_SAMPLING_RATE):
        raise ValueError(f"the sampling rate {rate_text!r} must be an integer from 1 to {MAX_SAMPLING_RATE:,} Hz")
    if pa.types.is_primitive(samples.type):
        waveform = samples.to_numpy(zero_copy_only=False)
    else:
        if len(pc.unique(pc.list_value_length(samples))) > 1:
            raise ValueError("the channels of the audio array have different lengths")
        waveform = samples.flatten().to_numpy(zero_copy_only=False).reshape(len(samples), -1)
        waveform = waveform.T if len(waveform) < waveform.shape[1] else waveform  # (num_samples, num_channels)
    file = io.BytesIO()
    wavfile.write(file, int(rate_text), waveform if waveform.dtype == np.int16 else waveform.astype(np.float32))
    return file.getvalue()
