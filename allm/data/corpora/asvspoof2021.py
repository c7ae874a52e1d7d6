"""ASVspoof 2021 LA (telephone channels) and DF (media codecs): test sets, from https://www.asvspoof.org/index2021.html.

The labels are a separate download. The official results use the rows whose phase is `eval`.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from allm.data.corpora.discovery import find_nested_directories, find_related_directories
from allm.data.corpora.protocols import read_protocol
from allm.data.options import DataOptions
from allm.data.table import RawTable
from allm.errors import AllmError
from allm.utils.paths import open_text

PHASES = ("eval", "progress", "hidden", "all")
KEY_FILE_NAME = "trial_metadata.txt"


def read_asvspoof2021(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read the rows of `options.phase` from the ASVspoof 2021 track in `directory`."""
    la_directories = _find_track_directories(directory, "LA")
    df_directories = _find_track_directories(directory, "DF")
    if la_directories and df_directories:
        raise AllmError(
            f"{directory} contains two corpora, ASVspoof 2021 LA and DF. Pass each one as its own --data: "
            f"{la_directories[0]} and {df_directories[0]}."
        )
    track_directories = la_directories or df_directories
    if not track_directories:
        return []
    track = "LA" if la_directories else "DF"
    table = filter_by_phase(read_protocol(_find_key_file(directory, track, options)), options.phase)
    if track == "DF" and "transmission" in table.columns:
        # The first release of the DF keys has 8 fields like LA, but its fourth field is the source.
        columns = {"source" if name == "transmission" else name: values for name, values in table.columns.items()}
        table = replace(table, columns=columns)
    paths = _build_audio_paths(directory, track_directories, table.columns["utterance"])
    return [replace(table.with_columns(path=paths), root=directory, split="test")]


def filter_by_phase(table: RawTable, phase: str) -> RawTable:
    """Return the rows of `phase`, or all rows if `phase` is "all" or `table` has no `phase` column.

    Raises:
        AllmError: `phase` is not one of `PHASES`, or no row has it.
    """
    if phase not in PHASES:
        raise AllmError(f"--phase must be one of {', '.join(PHASES)}, not {phase!r}.")
    if phase == "all" or "phase" not in table.columns:
        return table
    indices = [index for index, row_phase in enumerate(table.columns["phase"]) if row_phase == phase]
    if not indices:
        raise AllmError(f"{table.origin} has no row of the {phase} phase. Choose another --phase.")
    return table.select_rows(indices)


def _find_track_directories(directory: Path, track: str) -> list[Path]:
    candidates = find_nested_directories(directory, rf"ASVspoof2021_{track}.*")
    return [candidate for candidate in candidates if _is_track_directory(candidate, track)]


def _is_track_directory(directory: Path, track: str) -> bool:
    if (directory / f"ASVspoof2021.{track}.cm.eval.trl.txt").is_file():
        return True
    return directory.resolve().name.startswith(f"ASVspoof2021_{track}") and (directory / "flac").is_dir()


def _build_audio_paths(root: Path, track_directories: list[Path], utterances: Sequence[str]) -> list[str]:
    """Return each utterance's path relative to `root`. The DF audio may be extracted in several parts."""
    audio_directories = [directory / "flac" for directory in track_directories if (directory / "flac").is_dir()]
    first_directory, *other_directories = audio_directories or [root / "flac"]
    directory_by_file_name = {}
    for directory in other_directories:
        relative_directory = directory.relative_to(root).as_posix()
        for entry in os.scandir(directory):
            directory_by_file_name[entry.name] = relative_directory
    default_directory = first_directory.relative_to(root).as_posix()
    file_names = (f"{utterance}.flac" for utterance in utterances)
    return [f"{directory_by_file_name.get(name, default_directory)}/{name}" for name in file_names]


def _find_key_file(root: Path, track: str, options: DataOptions) -> Path:
    for directory in find_related_directories(root, options.keys, rf".*keys.*|{track}|ASVspoof2021_{track}_eval"):
        for key_directory in (directory / track / "CM", directory / "CM", directory):
            path = key_directory / KEY_FILE_NAME
            if not path.is_file():
                continue
            with open_text(path) as file:
                if f"{track}_E_" in file.read(1000):  # both tracks use the same file name
                    return path
    raise AllmError(
        f"{root} is ASVspoof 2021 {track} without its labels. Download {track}-keys-full.tar.gz from "
        "https://www.asvspoof.org/index2021.html and extract it there, or pass its directory as --keys."
    )
