"""Read datasets that embed their audio: Parquet files and `save_to_disk` directories.

Encoded audio is never copied, and `datasets` never decodes it, which would require torchcodec and a system FFmpeg.
"""

import json
from itertools import chain
from typing import Any

import datasets
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, Features, Json, Value

from allm.data.parsing import ColumnOverrides, find_columns, normalize_key, parse_split
from allm.data.readers.waveforms import encode_waveforms, is_sample_array, is_waveform_struct
from allm.data.rows import build_dataset, wrap_arrow_table
from allm.data.table import RawTable
from allm.errors import AllmError

# A list of numbers may also be an embedding, so it is audio only under one of these names.
SAMPLE_ARRAY_KEYS = ("audio", "array", "audioarray", "waveform", "wav", "samples", "speech", "signal")


def read_arrow_dataset(
    name: str, split: str, dataset: Dataset, label_map: dict[str, str], overrides: ColumnOverrides
) -> Dataset:
    """Convert one split of a dataset with embedded audio to the schema of `allm.data.rows`.

    Args:
        name: The name of the dataset in error messages.
        split: The split of the rows, unless `dataset` has a split column.
        dataset: The source rows. A `ClassLabel` column is read by its class names.
        label_map: The result of `parse_label_map`.
        overrides: The result of `parse_column_overrides`.

    Raises:
        AllmError: `dataset` has no audio column, or has an invalid value.
    """
    origin = f"{name}, split {split}"
    audio_column = find_audio_column(name, dataset.features, overrides)
    rows = build_dataset(read_arrow_metadata(origin, split, dataset, audio_column, overrides), label_map)
    if _is_encoded_audio(dataset.features[audio_column]):
        audio = dataset.select_columns([audio_column])
        if audio_column != "audio":
            audio = audio.rename_column(audio_column, "audio")
    else:
        audio = encode_waveforms(origin, dataset, audio_column, overrides)
    # Without the `Audio` feature the column has the same type as for audio files, so both can be concatenated.
    audio = wrap_arrow_table(audio.data.replace_schema_metadata(None))
    return datasets.concatenate_datasets([rows, audio], axis=1)


def find_audio_column(name: str, features: Features, overrides: ColumnOverrides) -> str:
    """Return the column of encoded audio or of sample arrays. `--columns audio=NAME` selects among several.

    Raises:
        AllmError: The dataset `name` has no such column, or has sample arrays without a sampling rate.
    """
    requested_keys = list(map(normalize_key, overrides.get("path", ())))
    candidates = [
        column for column, feature in features.items() if _is_encoded_audio(feature) or is_waveform_struct(feature)
    ]
    candidates += [
        column
        for column, feature in features.items()
        if is_sample_array(feature) and normalize_key(column) in (*requested_keys, *SAMPLE_ARRAY_KEYS)
    ]
    if not candidates:
        raise AllmError(
            f"{name} has no audio column among {', '.join(features)}. Store the audio as a datasets.Audio column, "
            "select a column of float arrays with --columns audio=NAME, or list the files in a CSV manifest."
        )
    audio_column = min(candidates, key=lambda column: (normalize_key(column) not in requested_keys, column != "audio"))
    if is_sample_array(features[audio_column]) and "sampling_rate" not in find_columns(list(features), overrides):
        raise AllmError(
            f"{name} has samples in the column {audio_column!r}, but no sampling rate. "
            "Add a sampling_rate column, or select one with --columns sampling_rate=NAME."
        )
    return audio_column


def list_metadata_columns(features: Features, overrides: ColumnOverrides) -> list[str]:
    """List the columns that are read into memory: scalars, class labels and conversations."""
    messages_column = find_columns(list(features), overrides).get("messages")
    return [
        column
        for column, feature in features.items()
        if column == messages_column
        or isinstance(feature, ClassLabel)
        or (isinstance(feature, Value) and "binary" not in feature.dtype)
    ]


def read_arrow_metadata(
    origin: str, split: str, dataset: Dataset, audio_column: str, overrides: ColumnOverrides
) -> RawTable:
    """Read the columns of `list_metadata_columns`, and the audio's file names unless `dataset` lacks `audio_column`."""
    arrow_dataset = dataset.with_format("arrow")
    columns: dict[str, list[Any]] = {}
    for column in list_metadata_columns(dataset.features, overrides):
        feature = dataset.features[column]
        if isinstance(feature, ClassLabel):
            indices = arrow_dataset[column].to_pylist()
            columns[column] = [None if index is None or index < 0 else feature.names[index] for index in indices]
        elif isinstance(feature, Value):
            columns[column] = arrow_dataset[column].to_pylist()
        else:
            columns[column] = _read_messages(dataset, column)
    if normalize_key(audio_column) in map(normalize_key, overrides.get("path", ())):
        overrides = {role: names for role, names in overrides.items() if role != "path"}
    if "path" not in find_columns(list(columns)):
        audio_feature = dataset.features.get(audio_column)
        has_paths = isinstance(audio_feature, datasets.Audio) or (
            isinstance(audio_feature, dict) and "path" in audio_feature
        )
        paths = pc.struct_field(arrow_dataset[audio_column], "path").to_pylist() if has_paths else [None] * len(dataset)
        columns["path"] = paths
    return RawTable(columns, origin, split=parse_split(split), column_overrides=overrides)


def _read_messages(dataset: Dataset, column: str) -> list[Any]:
    """Read a nested column. `datasets` stores mixed types as `Json` features, which only the Python format decodes."""
    conversations = dataset.select_columns([column]).with_format(None)[:][column]
    message_feature = getattr(dataset.features[column], "feature", None)
    if isinstance(message_feature, dict) and isinstance(message_feature.get("content"), Json):
        # That feature also decodes text that happens to be valid JSON, such as the answer `42`.
        for message in chain.from_iterable(filter(None, conversations)):
            if message and isinstance(message["content"], int | float | dict):
                message["content"] = json.dumps(message["content"], ensure_ascii=False)
    return conversations


def _is_encoded_audio(feature: object) -> bool:
    return isinstance(feature, datasets.Audio) or (isinstance(feature, dict) and {"bytes", "path"} <= feature.keys())
