"""WaveFake (Frank and Schönherr, 2021): LJSpeech and JSUT resynthesized by neural vocoders, from Zenodo.

It contains only fakes. The real class consists of those two corpora. `source` is the original utterance, so that a
real clip and its vocoded versions stay in the same split.
"""

import re
from pathlib import Path

from allm.data.corpora.discovery import (
    find_nested_directories,
    find_related_directories,
    list_audio_file_names,
    list_subdirectories,
)
from allm.data.options import DataOptions
from allm.data.table import RawTable
from allm.utils.logging import logger

GENERATOR_PATTERN = r"(ljspeech|jsut)_(.*gan.*|waveglow)|common_voices_prompts_from_.*"
REAL_DIRECTORY_PATTERN = r"LJSpeech(-1\.1)?|jsut(_ver1\.1)?|real"
# For each language: the corpus name, its audio subdirectory, and a glob pattern that identifies its files.
REAL_CORPORA = {"en": ("LJSpeech-1.1", "wavs", "LJ0*.wav"), "ja": ("jsut_ver1.1", "basic5000/wav", "BASIC5000*.wav")}


def read_wavefake(directory: Path, options: DataOptions) -> list[RawTable]:
    """Read one table for each WaveFake generator in `directory`, and one for each real corpus that is found."""
    candidates = find_nested_directories(directory, r"generated_audio|wavefake.*")
    root = next((candidate for candidate in candidates if list_subdirectories(candidate, GENERATOR_PATTERN)), None)
    if root is None:
        return []
    tables = []
    # The listing is not recursive, because the text-to-speech directory duplicates its files in a subdirectory.
    for generator_directory in list_subdirectories(root, GENERATOR_PATTERN):
        if next(generator_directory.glob("*.wav"), None):
            language = "ja" if generator_directory.name.startswith("jsut") else "en"
            table = _read_audio_directory(root, generator_directory, language)
            tables.append(table.with_columns(label="fake", generator=generator_directory.name))

    search_directories = find_related_directories(root, options.real_data, REAL_DIRECTORY_PATTERN)
    search_directories += find_related_directories(directory, [], REAL_DIRECTORY_PATTERN)
    for language in sorted({table.columns["language"][0] for table in tables}):
        tables += _read_real_corpus(search_directories, language)
    return tables


def _read_real_corpus(search_directories: list[Path], language: str) -> list[RawTable]:
    corpus_name, audio_subdirectory, file_pattern = REAL_CORPORA[language]
    for directory in search_directories:
        audio_directory = directory / audio_subdirectory
        if next(audio_directory.glob(file_pattern), None):
            return [_read_audio_directory(directory.parent, audio_directory, language).with_columns(label="real")]
    logger.warning(
        "The real class of WaveFake requires %s, a separate download, which was not found. Its real clips are "
        "excluded. Pass its directory as --real_data.",
        corpus_name,
    )
    return []


def _read_audio_directory(root: Path, directory: Path, language: str) -> RawTable:
    file_names = list_audio_file_names(directory)
    relative_directory = directory.relative_to(root).as_posix()
    columns = {
        "path": [f"{relative_directory}/{name}" for name in file_names],
        "source": [_parse_source_utterance(name) for name in file_names],
    }
    return RawTable(columns, str(directory), root=root).with_columns(language=language)


def _parse_source_utterance(file_name: str) -> str:
    match = re.match(r"LJ\d+-\d+|BASIC5000_\d+", file_name)
    return match[0] if match else ""
