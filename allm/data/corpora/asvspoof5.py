"""ASVspoof 5, track 1: crowdsourced speech, 32 attacks and 11 codecs, from https://www.asvspoof.org.

The rows come from the protocols, because the audio directories also contain the enrollment files of track 2.
"""

from pathlib import Path

from allm.data.corpora.discovery import find_nested_directories
from allm.data.corpora.protocols import read_corpus_splits
from allm.data.options import DataOptions
from allm.data.table import RawTable

SPLIT_FILES = {
    "train": ("ASVspoof5.train.tsv", "flac_T"),
    "dev": ("ASVspoof5.dev.track_1.tsv", "flac_D"),
    "eval": ("ASVspoof5.eval.track_1.tsv", "flac_E_eval"),
}


def read_asvspoof5(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read one table for each split of ASVspoof 5 in `directory`."""
    search_directories = find_nested_directories(directory, r"ASVspoof_?5.*|protocols?")
    return read_corpus_splits(
        directory, search_directories, SPLIT_FILES, ".flac", "ASVspoof 5", "ASVspoof5_protocols.tar"
    )
