"""FakeAVCeleb v1.2 (Khalid et al., 2021): videos with a fake video track, audio track or both, released on request.

The label refers to the audio track only.
"""

import re
from pathlib import Path

from allm.data.corpora.discovery import find_nested_directories, list_subdirectories
from allm.data.options import DataOptions
from allm.data.table import RawTable, build_table, iter_csv_rows
from allm.errors import AllmError

TYPE_PATTERN = r"(Real|Fake)Video-(Real|Fake)Audio"
# Columns are read by position: the official header leaves the last one unnamed, and mirrors rename the last two.
COLUMN_NAMES = ("source", "-", "-", "method", "category", "type", "race", "gender", "name", "folder")


def read_fakeavceleb(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read FakeAVCeleb from `directory` as one table."""
    candidates = find_nested_directories(directory, r"FakeAVCeleb.*")
    root = next((candidate for candidate in candidates if list_subdirectories(candidate, TYPE_PATTERN)), None)
    if root is None:
        return []
    metadata_path = root / "meta_data.csv"
    if not metadata_path.is_file():
        raise AllmError(f"{root} is FakeAVCeleb without its labels. Copy meta_data.csv from the download into it.")
    table = _read_metadata(metadata_path)
    columns = table.columns
    paths = []
    for video_directory, file_name in zip(columns["folder"], columns["name"], strict=True):
        _, _, relative_directory = video_directory.partition("/")  # the first component is the corpus root
        paths.append(f"{relative_directory}/{file_name}")
    labels = ["fake" if video_type.endswith("FakeAudio") else "real" for video_type in columns["type"]]
    generators = [method if label == "fake" else "" for method, label in zip(columns["method"], labels, strict=True)]
    table = table.with_columns(path=paths, label=labels, generator=generators, speaker=columns["source"], language="en")
    return [table]


def _read_metadata(path: Path) -> RawTable:
    row_by_video = {}  # the file lists some videos more than once
    for line_number, fields in list(iter_csv_rows(path))[1:]:
        fields = fields[: len(COLUMN_NAMES)]
        if len(fields) < len(COLUMN_NAMES) or not re.fullmatch(TYPE_PATTERN, fields[COLUMN_NAMES.index("type")]):
            raise AllmError(
                f"{path}, line {line_number} does not match the FakeAVCeleb v1.2 format. Extract that file again."
            )
        file_name, video_directory = fields[-2:]
        row_by_video[video_directory, file_name] = (line_number, fields)
    return build_table(path, COLUMN_NAMES, row_by_video.values())
