"""Load, filter and concatenate the `--data` values of a command."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict

from allm.data.filters import apply_filters, parse_filters
from allm.data.layouts import DATA_FILE_SUFFIXES, DATA_FORMATS_HINT, load_directory, load_file
from allm.data.options import DEMO_DIRECTORY, DataOptions
from allm.data.parsing import UNLABELED, UNSPLIT, build_short_names, find_split_words, parse_label_map
from allm.data.readers.manifest import DEFAULT_MANIFEST_STEMS
from allm.data.rows import get_column, group_by_split, select_rows, wrap_arrow_table
from allm.errors import AllmError
from allm.utils.error_handling import wrap_errors
from allm.utils.hub import is_hub_id
from allm.utils.logging import logger
from allm.utils.paths import expand_path
lazy from allm.data.hub import load_hub_dataset


def load_dataset(options: DataOptions, require_labels: bool = True, keep_conversations: bool = False) -> DatasetDict:
    """Load, filter and concatenate the datasets in `options.data`, or the demo dataset if that list is empty.

    Args:
        options: The datasets, the label map and the filters.
        require_labels: If False, audio without a label is labeled "real".
        keep_conversations: If True, the rows that have a conversation but no label are kept, with the label None.

    Returns:
        Rows with the schema of `allm.data.rows`. Split aliases are normalized to `train`, `validation` and `test`, and
        data without splits is in `all`. With several datasets, a `corpus` column and an id prefix name each row's
        dataset.

    Raises:
        AllmError: A dataset is missing, malformed or listed twice, or has no rows left after filtering.
    """
    label_map = parse_label_map(options.label_map)
    if not require_labels:
        label_map[UNLABELED] = "real"
    filters = parse_filters(options.filter)
    names = options.data or [str(DEMO_DIRECTORY)]
    if len({expand_path(name).resolve() for name in names}) < len(names):
        raise AllmError("The same --data is given twice. Remove the duplicate.")
    parts = []
    for name, corpus_name in zip(names, build_short_names(names), strict=True):
        rows = _load_source(name, label_map, options)
        if len(names) > 1:
            rows = _add_corpus_name(rows, corpus_name, _get_named_split(name))
        parts.append(apply_filters(rows, filters, name))
    rows = datasets.concatenate_datasets(parts)
    return group_by_split(rows if keep_conversations else _select_labeled_rows(rows, names))


def _select_labeled_rows(rows: Dataset, names: list[str]) -> Dataset:
    if not rows.data.column("label").null_count:
        return rows
    indices = np.flatnonzero([label is not None for label in get_column(rows, "label")])
    if not len(indices):
        raise AllmError(
            f"{', '.join(names)} has conversations, but no row with a real or fake label, which this command requires. "
            "Add a label column, or select it with --columns label=NAME."
        )
    logger.info("%d of %d rows have a label. The others have only a conversation.", len(indices), len(rows))
    return select_rows(rows, indices)


def _get_named_split(name: str) -> str:
    """Return the split that a dataset's name gives, as `test.csv` and `test/metadata.csv` do, or else `UNSPLIT`."""
    path = expand_path(name).absolute()
    splits = find_split_words(path.parent.name if path.stem.lower() in DEFAULT_MANIFEST_STEMS else path.stem)
    return splits.pop() if len(splits) == 1 else UNSPLIT


def _add_corpus_name(rows: Dataset, corpus_name: str, default_split: str) -> Dataset:
    """Prefix `id` and `recording`, which collide across corpora, and move rows without a split to `default_split`.

    Embedded audio is not copied.
    """
    new_columns = {
        name: pc.binary_join_element_wise(corpus_name, rows.data.column(name), "/") for name in ("id", "recording")
    }
    new_columns["corpus"] = pa.repeat(corpus_name, len(rows))
    splits = rows.data.column("split")
    new_columns["split"] = pc.if_else(pc.equal(splits, UNSPLIT), default_split, splits)
    other_columns = rows.remove_columns([name for name in new_columns if name in rows.column_names])
    return datasets.concatenate_datasets([other_columns, wrap_arrow_table(pa.table(new_columns))], axis=1)


def _load_source(name: str, label_map: dict[str, str], options: DataOptions) -> Dataset:
    path = expand_path(name)
    with wrap_errors(f"Cannot read the data {name}", DATA_FORMATS_HINT, OSError, UnicodeError):
        if path.is_dir():
            parts = load_directory(path, label_map, options)
        elif path.is_file() and path.suffix.lower() in DATA_FILE_SUFFIXES:
            parts = [load_file(path, label_map, options)]
        elif not path.exists() and is_hub_id(name):
            parts = load_hub_dataset(name, label_map, options)
        else:
            raise AllmError(f"There is no data at {name}. {DATA_FORMATS_HINT}")
    if not any(map(len, parts)):
        raise AllmError(f"{name} has no rows.")
    return datasets.concatenate_datasets(parts)
