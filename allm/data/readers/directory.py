"""Read audio whose directory names give the labels: `real/a.wav`, `train/fake/b.wav`, `fake/test/generator/c.wav`."""

from pathlib import Path

from allm.audio.discovery import iter_audio_files
from allm.data.parsing import UNLABELED, lookup_directory_labels, lookup_directory_splits, lookup_label, lookup_split
from allm.data.table import RawTable
from allm.errors import AllmError
from allm.utils.formatting import format_truncated_list


def has_label_directories(root: Path, label_map: dict[str, str]) -> bool:
    """Return whether any audio file under `root` is in a directory whose name is a label."""
    directories = (file.relative_to(root).parts[:-1] for file in iter_audio_files(root))
    return any(lookup_directory_labels(names, label_map) for names in directories)


def read_label_directories(root: Path, label_map: dict[str, str]) -> RawTable:
    """List the audio files under `root`, with the label and the split that their directory names give.

    The first directory name that is neither a label nor a split becomes the row's `source`.

    Raises:
        AllmError: There is no audio, a file does not have exactly one label, or only some files have a split.
    """
    columns: dict[str, list[str | None]] = {"path": [], "label": [], "source": []}
    directories = []
    unlabeled_paths = []
    for file in iter_audio_files(root):
        path = file.relative_to(root)
        label_by_directory = {name: lookup_label(name, label_map) for name in path.parts[:-1]}
        labels = {label for label in label_by_directory.values() if label}
        if not labels and UNLABELED in label_map:
            labels = {label_map[UNLABELED]}
        if len(labels) != 1:
            unlabeled_paths.append(str(path))
            continue
        sources = [name for name, label in label_by_directory.items() if not label and not lookup_split(name)]
        columns["path"].append(path.as_posix())
        columns["label"].append(labels.pop())
        directories.append(path.parts[:-1])
        columns["source"].append(sources[0] if sources else None)

    if unlabeled_paths:
        raise AllmError(
            f"{root}: these files are not under exactly one of real/ and fake/: "
            f"{format_truncated_list(unlabeled_paths)}. Move them, list the labels in a metadata.csv, "
            "or map the directory names with --label_map human=real,tts=fake."
        )
    if not columns["path"]:
        raise AllmError(
            f"{root} contains no audio. Pass a directory with real/ and fake/, a manifest, a corpus root or a dataset."
        )
    split_by_directory = lookup_directory_splits(directories)
    columns["split"] = [split_by_directory[names] for names in directories]
    unsplit_paths = [str(path) for path, split in zip(columns["path"], columns["split"], strict=True) if not split]
    if len(unsplit_paths) == len(columns["path"]):
        del columns["split"]
    elif unsplit_paths:
        raise AllmError(
            f"{root}: these files are under none of train/, validation/ and test/: "
            f"{format_truncated_list(unsplit_paths)}. Move them."
        )
    return RawTable(columns, str(root), root=root)
