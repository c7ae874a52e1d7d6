"""ASVspoof 2019 LA: studio speech and 19 synthesis attacks, from https://doi.org/10.7488/ds/2555.

The rows come from the protocols, because the audio directories also contain files that no protocol lists.
"""

from pathlib import Path

from allm.data.corpora.discovery import find_nested_directories
from allm.data.corpora.protocols import read_split_protocol
from allm.data.options import DataOptions
from allm.data.table import RawTable
from allm.errors import AllmError

PROTOCOL_DIRECTORY_NAME = "ASVspoof2019_LA_cm_protocols"
PROTOCOL_NAMES = {
    "train": "ASVspoof2019.LA.cm.train.trn.txt",
    "dev": "ASVspoof2019.LA.cm.dev.trl.txt",
    "eval": "ASVspoof2019.LA.cm.eval.trl.txt",
}


def read_asvspoof2019(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read one table for each split of ASVspoof 2019 LA in `directory`."""
    for root in find_nested_directories(directory, "LA"):
        protocol_directory = root / PROTOCOL_DIRECTORY_NAME
        if not protocol_directory.is_dir():
            protocol_directory = root
        tables = []
        for split, protocol_name in PROTOCOL_NAMES.items():
            audio_directory = root / f"ASVspoof2019_LA_{split}" / "flac"
            for protocol_path in protocol_directory.glob(protocol_name):
                tables.append(read_split_protocol(protocol_path, split, root, audio_directory, ".flac"))
        if tables:
            return tables
        if any((root / f"ASVspoof2019_LA_{split}").is_dir() for split in PROTOCOL_NAMES):
            raise AllmError(
                f"{root} is ASVspoof 2019 LA without its labels. Extract {PROTOCOL_DIRECTORY_NAME} from LA.zip into it."
            )
    return []
