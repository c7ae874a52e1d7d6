"""Read the protocol and key files of the ASVspoof challenges. The field count identifies the format."""

from dataclasses import replace
from pathlib import Path

from allm.data.table import RawTable, read_headerless_table
from allm.errors import AllmError

PROTOCOL_LAYOUTS = {
    5: "speaker utterance - generator label",
    8: "speaker utterance codec transmission generator label trim phase",
    10: "speaker utterance gender codec codec_quality - attack_condition generator label -",
    13: "speaker utterance codec source generator label trim phase vocoder task team gender_pair target_language",
}
PROTOCOL_DESCRIPTION = "an ASVspoof protocol of 5, 8, 10 or 13 fields"


def read_protocol(path: Path) -> RawTable:
    """Read and normalize an ASVspoof protocol or key file."""
    return normalize_protocol(read_headerless_table(path, PROTOCOL_LAYOUTS, PROTOCOL_DESCRIPTION))


def read_split_protocol(path: Path, split: str, root: Path, audio_directory: Path, audio_suffix: str) -> RawTable:
    """Read the protocol of `split`, and add the path of each utterance in `audio_directory`, relative to `root`."""
    table = read_protocol(path)
    relative_directory = audio_directory.relative_to(root).as_posix()
    paths = [f"{relative_directory}/{utterance}{audio_suffix}" for utterance in table.columns["utterance"]]
    return replace(table.with_columns(path=paths, split=split), root=root)


def read_corpus_splits(
    root: Path,
    search_directories: list[Path],
    split_files: dict[str, tuple[str, str]],
    audio_suffix: str,
    corpus_name: str,
    archive_name: str,
) -> list[RawTable]:
    """Read one table for each split whose protocol exists.

    Args:
        root: The directory that audio paths are relative to.
        search_directories: The directories that may contain protocols and audio directories.
        split_files: The protocol file name and the audio directory name of each split.
        audio_suffix: The suffix of the audio files.
        corpus_name: The name of the corpus in error messages.
        archive_name: The download that contains the protocols, for error messages.

    Raises:
        AllmError: A split has an audio directory but no protocol.
    """
    tables = []
    for split, (protocol_name, audio_name) in split_files.items():
        audio_candidates = (directory / audio_name for directory in search_directories)
        audio_directory = next(filter(Path.is_dir, audio_candidates), root / audio_name)
        protocol_candidates = (directory / protocol_name for directory in search_directories)
        protocol_path = next(filter(Path.is_file, protocol_candidates), None)
        if protocol_path:
            tables.append(read_split_protocol(protocol_path, split, root, audio_directory, audio_suffix))
        elif audio_directory.is_dir():
            raise AllmError(
                f"{root} is {corpus_name} without the labels of {audio_name}. "
                f"Extract {protocol_name} into it from {archive_name}, which is a separate download."
            )
    return tables


def normalize_protocol(table: RawTable) -> RawTable:
    """Normalize the `codec` and `generator` columns of a protocol, and add `language` and `challenge`.

    `challenge` selects the official score format and the speaker verifier.
    """
    columns = table.columns
    if "phase" in columns:
        challenge = "asvspoof2021"
    elif "gender" in columns:
        challenge = "asvspoof5"
    else:
        challenge = "asvspoof2019"
    if "codec" in columns:
        table = table.with_columns(codec=[codec or "none" for codec in columns["codec"]])
    generators = ["" if generator == "bonafide" else generator for generator in columns["generator"]]
    return table.with_columns(generator=generators, challenge=challenge, language="en")
