"""The schema of every loaded dataset, and access to its rows.

| column | value |
|---|---|
| `id` | the name of the row in reports, unique within its split |
| `recording` | the file that contains the row's audio, as the source data names it |
| `audio` | `{"path", "bytes"}`: an absolute path, or an encoded file |
| `label` | "real" or "fake"; None in a row that has only a conversation |
| `start`, `end` | seconds, or None |
| `channel` | a zero-based index, or None |
| `speaker`, `source` | text, or None |
| `messages` | a JSON list of `{"role", "content"}` with text content, or None; absent if no row has a conversation |

Other columns are kept as text, under lowercase names.
"""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict

from allm.audio import Audio
from allm.data.columns import SourceColumns
from allm.data.conversations import Conversation, read_conversations, resolve_audio_path
from allm.data.label_column import read_labels
from allm.data.parsing import find_columns, normalize_unicode, parse_channel
from allm.data.split_column import read_splits
from allm.data.table import RawTable
from allm.data.time_columns import read_time_ranges
from allm.errors import AllmError
from allm.utils.error_handling import wrap_errors
from allm.utils.formatting import format_truncated_list
from allm.utils.logging import logger
from allm.utils.paths import expand_path, resolve_unicode_path

AUDIO_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
NUMERIC_COLUMN_TYPES = {"start": pa.float64(), "end": pa.float64(), "channel": pa.int32()}
# These columns are parsed and stored under their canonical names. All others keep their source names.
PARSED_COLUMNS = ("path", "label", "split", "start", "end", "channel", "speaker", "source", "question", "answer")
BREAKDOWN_COLUMNS = ("generator", "codec", "language")
# Reading in batches is several times faster than row by row, and this size holds little embedded audio in memory.
READ_BATCH_SIZE = 32


class Trial(NamedTuple):
    """One labeled input for evaluation or calibration.

    Attributes:
        id: The name of the trial in reports.
        audio: The audio to score.
        label: "real" or "fake".
        row: The dataset row that the trial was created from.
        category: A class that is finer than `label`: one of the detector's `DetectionTask.subtypes`.
    """

    id: str
    audio: Audio
    label: str
    row: Mapping[str, Any]
    category: str | None = None


def get_row_audio(row: Mapping[str, Any]) -> Audio:
    """Return the audio of `row`, limited to its time range and channel. Nothing is decoded yet."""
    stored_audio = row["audio"] or {}
    source = stored_audio.get("bytes")
    if source is None:
        source = Path(stored_audio.get("path") or "")
    return Audio(source, row["id"], row["start"] or 0.0, row["end"], row["channel"])


def iter_trials(rows: Dataset) -> Iterator[Trial]:
    """Yield one trial for each row, in order."""
    for batch in rows.iter(READ_BATCH_SIZE):
        for values in zip(*batch.values(), strict=True):
            row = dict(zip(batch, values, strict=True))
            yield Trial(row["id"], get_row_audio(row), row["label"], row)


def get_column(rows: Dataset, name: str) -> list[Any]:
    """Return `rows[name][:]` with one Arrow operation. `datasets` slices the table once for each selected row."""
    values = rows.data.column(name)
    if rows._indices is not None:
        values = values.take(rows._indices.column(0))
    return values.to_pylist()


def select_rows(rows: Dataset, indices: np.ndarray) -> Dataset:
    """Return `rows.select(indices)` without the cost of hashing `indices`."""
    return rows.select(indices, keep_in_memory=True, new_fingerprint=uuid.uuid4().hex)


def wrap_arrow_table(arrow_table: Any) -> Dataset:
    """Wrap a `pyarrow` or `datasets` table in a `Dataset` without the cost of hashing its contents."""
    return Dataset(arrow_table, fingerprint=uuid.uuid4().hex)


def build_dataset(table: RawTable, label_map: dict[str, str]) -> Dataset:
    """Validate every value of `table` and convert it to this module's schema, plus a `split` column.

    Args:
        table: The source columns. If `table.root` is None, the result has no `audio` column, and the caller adds it.
        label_map: The result of `parse_label_map`. If it has the key `UNLABELED`, the label column is optional.

    Raises:
        AllmError: A required column is missing or a value is invalid. The message locates the row.
    """
    source = SourceColumns(table)
    conversations = read_conversations(source)
    has_conversation = [conversation is not None for conversation in conversations]
    paths = _read_paths(source, conversations) if table.root else source.parse("path", str, "")
    columns: dict[str, list[Any]] = {
        "label": read_labels(source, label_map, paths, has_conversation),
        "split": read_splits(source, paths),
    }
    columns["start"], columns["end"] = read_time_ranges(source, paths)
    columns["channel"] = source.parse("channel", parse_channel)
    columns["speaker"] = source.parse("speaker", _parse_optional_text)
    columns["source"] = source.parse("source", _parse_optional_text)
    columns["recording"] = [table.id_prefix + (path or f"{table.split}/{index}") for index, path in enumerate(paths)]
    ids = map(_format_row_id, columns["recording"], columns["start"], columns["end"], columns["channel"], strict=True)
    columns["id"] = _deduplicate_ids(table, list(ids), columns["split"], has_conversation)
    if any(has_conversation):
        columns["messages"] = [conversation.messages_json if conversation else None for conversation in conversations]

    with wrap_errors(f"Cannot use {table.origin}", "Rename the files whose names are not UTF-8.", UnicodeError):
        arrays = {
            name: pa.array(values, NUMERIC_COLUMN_TYPES.get(name, pa.string())) for name, values in columns.items()
        }
        if table.root:
            arrays["audio"] = _build_audio_array(table.root, paths)
        for name, source_name in _list_text_columns(source):
            if name and name not in (*arrays, "audio", "messages"):
                arrays[name] = pa.array(table.parse_column(source_name, _parse_optional_text), pa.string())
    return wrap_arrow_table(pa.table(arrays))


def group_by_split(rows: Dataset) -> DatasetDict:
    """Group `rows` by their `split` column, and remove that column."""
    encoded_splits = pa.array(get_column(rows, "split")).dictionary_encode()
    split_codes = encoded_splits.indices.to_numpy()
    rows = rows.remove_columns("split")
    data = DatasetDict()
    for code, split in enumerate(encoded_splits.dictionary.to_pylist()):
        data[split] = select_rows(rows, np.flatnonzero(split_codes == code))
    return data


def _parse_optional_text(text: str) -> str | None:
    return normalize_unicode(text) or None


def _read_paths(source: SourceColumns, conversations: list[Conversation | None]) -> list[str]:
    """Return the audio path of each row, from the path column or from the audio part of its conversation."""
    paths = source.parse("path", str, "")
    for index, conversation in enumerate(conversations):
        try:
            paths[index] = _parse_path(resolve_audio_path(paths[index], conversation))
        except ValueError as error:
            raise AllmError(f"{source.table.format_location(index)}: {error}.") from error
    return paths


def _parse_path(text: str) -> str:
    if not text:
        raise ValueError("the path is missing")
    text = text.replace("\\", "/")
    return str(expand_path(text)) if text.startswith("~/") else text


def _list_text_columns(source: SourceColumns) -> list[tuple[str, str]]:
    """List the name and the source name of each column that is kept as text.

    A parsed column is kept too unless its name is an alias of its role, so that `--filter` finds it under that name.
    """
    text_columns = [
        (role, source.names[role])
        for role in BREAKDOWN_COLUMNS
        if role in source.overrides.keys() & source.names.keys()
    ]
    for source_name in source.table.columns:
        if not any(
            role in PARSED_COLUMNS and source.names.get(role) == source_name for role in find_columns([source_name])
        ):
            text_columns.append((source_name.lower().replace("\0", ""), source_name))  # Arrow truncates a name at NUL
    return text_columns


def _format_row_id(recording: str, start: float | None, end: float | None, channel: int | None) -> str:
    """Format `recording[@start-end][#channel]`."""
    row_id = recording
    if start is not None or end is not None:
        end_text = "" if end is None else f"{end:.10g}"
        row_id += f"@{start or 0:.10g}-{end_text}"
    if channel is not None:
        row_id += f"#{channel}"
    return row_id


def _deduplicate_ids(table: RawTable, ids: list[str], splits: list[str], has_conversation: list[bool]) -> list[str]:
    """Append an occurrence number, in place, to each id that repeats within its split."""
    if len(set(ids)) == len(ids):
        return ids
    counts: Counter[tuple[str, str]] = Counter()
    duplicate_ids: dict[str, None] = {}
    for index, key in enumerate(zip(splits, ids, strict=True)):
        counts[key] += 1
        if counts[key] > 1:
            if not has_conversation[index]:  # a recording may have several conversations
                duplicate_ids[ids[index]] = None
            ids[index] += f" ({counts[key]})"
    if table.root and duplicate_ids:
        logger.warning(
            "%s lists some audio more than once, and each occurrence counts as a row: %s.",
            table.origin,
            format_truncated_list(list(duplicate_ids)),
        )
    return ids


def _build_audio_array(root: Path, paths: list[str]) -> pa.StructArray:
    # String operations are much faster than `pathlib` on hundreds of thousands of rows.
    prefix = f"{root.absolute()}/"
    absolute_paths = (path if path[0] == "/" or path[1:3] == ":/" else prefix + path for path in paths)
    path_array = pa.array(map(resolve_unicode_path, absolute_paths), pa.string())
    return pa.StructArray.from_arrays([pa.nulls(len(paths), pa.binary()), path_array], fields=list(AUDIO_TYPE))
