"""PartialSpoof (Zhang et al., 2023): ASVspoof 2019 utterances with spliced-in fake segments, from Zenodo.

Only utterance-level labels are read. The segment-level labels are pickle files.
"""

from pathlib import Path

from allm.data.corpora.discovery import find_nested_directories
from allm.data.corpora.protocols import read_corpus_splits
from allm.data.options import DataOptions
from allm.data.table import RawTable

SPLIT_FILES = {split: (f"PartialSpoof.LA.cm.{split}.trl.txt", f"{split}/con_wav") for split in ("train", "dev", "eval")}


def read_partialspoof(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read one table for each split of PartialSpoof in `directory`."""
    search_directories = find_nested_directories(directory, r"database|protocols|PartialSpoof.*", max_depth=4)
    tables = read_corpus_splits(
        directory, search_directories, SPLIT_FILES, ".wav", "PartialSpoof", "database_protocols.tar.gz"
    )
    return [table.with_columns(challenge="partialspoof") for table in tables]
