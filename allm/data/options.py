"""The options of every command that takes `--data`. This module imports only the standard library."""

from dataclasses import dataclass, field
from pathlib import Path

DEMO_DIRECTORY = Path(__file__).parent / "demo"

HELP_TEXTS = {
    "data": "Directories, manifests, corpus roots or Hub datasets. Default: the embedded demo dataset.",
    "label_map": "Map other label values to real and fake, as in 0=real,1=fake.",
    "columns": "Select the columns of a manifest or dataset, as in label=truth,split=usage. start= selects none.",
    "dataset_config": "The configuration of a Hub or Parquet dataset that has several.",
    "filter": "Keep only matching rows, as in language=en, codec=alaw,ulaw or speaker!=p225.",
    "phase": "The ASVspoof 2021 phase to load: eval, progress, hidden or all.",
    "keys": "The directory of the ASVspoof 2021 keys, if they are not in or next to the corpus.",
    "real_data": "The directory of M-AILABS (for MLAAD) or LJSpeech and JSUT (for WaveFake), if not in or next to it.",
}


@dataclass
class DataOptions:
    """Select the datasets and rows to load. Each field is also a command-line flag."""

    data: list[str] = field(default_factory=list, metadata={"help": HELP_TEXTS["data"]})
    label_map: str | None = field(default=None, metadata={"help": HELP_TEXTS["label_map"]})
    filter: list[str] = field(default_factory=list, metadata={"help": HELP_TEXTS["filter"]})
    phase: str = field(default="eval", metadata={"help": HELP_TEXTS["phase"]})
    keys: list[str] = field(default_factory=list, metadata={"help": HELP_TEXTS["keys"]})
    real_data: list[str] = field(default_factory=list, metadata={"help": HELP_TEXTS["real_data"]})
    columns: str | None = field(default=None, metadata={"help": HELP_TEXTS["columns"]})
    dataset_config: str | None = field(default=None, metadata={"help": HELP_TEXTS["dataset_config"]})

    @property
    def is_demo(self) -> bool:
        """Whether `data` is empty or selects only parts of the embedded demo dataset."""
        return all(Path(name).resolve().is_relative_to(DEMO_DIRECTORY.resolve()) for name in self.data)
