"""The cases of `python -m allm.eval.bench`: each is one command, for one detector, at one input size."""

import json
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allm.eval.bench import jobs
from allm.eval.bench.inputs import SEGMENTS_PER_RECORDING, HumGenerator, InputGenerator, InputSize
from allm.eval.bench.runner import Measurement, measure_allm, measure_job, measure_python
from allm.utils.atomic import remove_on_failure

TRAINABLE_DETECTOR_TYPES = ("allm", "probe", "cnn-lstm", "mfaan", "coherence", "enf", "ensemble")
DETECTOR_TYPES = (*TRAINABLE_DETECTOR_TYPES, "classifier")
FASTEST_DETECTOR_TYPE = "mfaan"  # exposes most of a command's own cost
SIZE_NAMES = ("one", "few", "many", "short", "long")  # three clip counts and two recording lengths
DATASET_SIZE_NAMES = ("few", "many", "short", "long")
FILE_SIZE_NAMES = ("one", "short", "long")
NOT_APPLICABLE = ("",)
# The detector types and sizes that each command accepts.
COMMANDS = {
    "import": (NOT_APPLICABLE, NOT_APPLICABLE),
    "help": (NOT_APPLICABLE, NOT_APPLICABLE),
    "metrics": (NOT_APPLICABLE, ("few", "many")),
    "detect": (DETECTOR_TYPES, SIZE_NAMES),
    "explain": (DETECTOR_TYPES, SIZE_NAMES),
    "python": (DETECTOR_TYPES, SIZE_NAMES),
    "ask": (("allm",), FILE_SIZE_NAMES),
    "enf": (NOT_APPLICABLE, FILE_SIZE_NAMES),
    "audit": (NOT_APPLICABLE, DATASET_SIZE_NAMES),
    "eval": (DETECTOR_TYPES, DATASET_SIZE_NAMES),
    "calibrate": (DETECTOR_TYPES, DATASET_SIZE_NAMES),
    "fuse": (DETECTOR_TYPES, DATASET_SIZE_NAMES),
    "serve": (DETECTOR_TYPES, SIZE_NAMES),
    "train": (TRAINABLE_DETECTOR_TYPES, DATASET_SIZE_NAMES),
    "loader": (NOT_APPLICABLE, ("few",)),
    "no-bf16": (("allm",), NOT_APPLICABLE),
}
COMMAND_TITLES = {"import": "import allm", "help": "allm --help", "explain": "allm detect --explain"}
NO_BFLOAT16_ENV = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
NO_BFLOAT16_SIZE = InputSize(8)
TRAINING_SIZE = InputSize(48)  # for models that the user does not provide
TRAINING_FLAGS = {"allm": "--config cpu --augment none", "probe": "--encoder openai/whisper-tiny --layer 2"}


class BenchmarkCase(NamedTuple):
    """One measurement. A field that does not apply to `command` is empty."""

    command: str
    detector_type: str
    size_name: str

    @property
    def is_default(self) -> bool:
        """Whether the case runs without `--all`. Beyond one clip, only `detect` runs for every detector."""
        if self.command == "detect" or not self.detector_type:
            return True
        if self.size_name in ("", "one"):
            return self.command != "serve" or self.detector_type in ("allm", FASTEST_DETECTOR_TYPE)
        if self.detector_type != FASTEST_DETECTOR_TYPE or self.command == "explain":
            return False
        return self.command in ("python", "serve") or self.size_name in ("few", "many")


CASES = [BenchmarkCase(command, *values) for command, axes in COMMANDS.items() for values in product(*axes)]


class Suite:
    """Measures cases, and trains a small model in `work_directory` for each detector type that `models` lacks."""

    def __init__(self, work_directory: Path, speech: InputGenerator, models: dict[str, Path]) -> None:
        self.work_directory = work_directory
        self.speech = speech
        self.hum = HumGenerator(work_directory / "hum")
        self.models = models

    def measure_case(self, case: BenchmarkCase, size: InputSize) -> list[jobs.Timing]:
        """Return one timing for a command, or several for Python calls."""
        command, detector_type, _ = case
        if command == "python":
            paths = self._get_generator(detector_type).write_files(size)
            return measure_job(jobs.time_python_api, self._prepare_model(detector_type), *paths).result
        if command == "loader":
            paths = self.speech.write_files(size)
            return measure_job(jobs.time_data_loader, *paths, env={"OMP_NUM_THREADS": "1"}).result
        if command == "no-bf16":
            paths = self.speech.write_files(size)
            return measure_job(jobs.time_dtypes, self._prepare_model(detector_type), *paths, env=NO_BFLOAT16_ENV).result
        with tempfile.TemporaryDirectory(dir=self.work_directory) as case_directory:
            _, seconds, peak_gb = self._measure_command(command, detector_type, size, Path(case_directory))
        return [(COMMAND_TITLES.get(command, f"allm {command}"), seconds, peak_gb)]

    def _measure_command(self, command: str, detector_type: str, size: InputSize, directory: Path) -> Measurement:
        generator = self._get_generator(detector_type or command)
        output_flags = ["--output_dir", directory / "output"]
        match command:
            case "import":
                return measure_python("-c", "import allm")
            case "help":
                return measure_allm("--help")
            case "metrics":
                return measure_allm("metrics", *_write_score_files(size.clip_count, directory))
            case "enf":
                return measure_allm("enf", *generator.write_files(size), *output_flags)
            case "audit":
                return measure_allm("audit", "--data", generator.write_manifest(size))
            case "train":
                return self._train_model(detector_type, size, directory / "output")

        models = [self._prepare_model(detector_type)]
        match command:
            case "detect" | "explain":
                flags = ["--explain", "--plot_dir", directory] if command == "explain" else []
                measurement = measure_allm("detect", *models, *generator.write_files(size), "--json", *flags)
                jobs.validate_scores([json.loads(line) for line in measurement.result.splitlines()])
                return measurement
            case "ask":
                return measure_allm("ask", *models, *generator.write_files(size), "Is this voice real? Why?")
            case "serve":
                return measure_job(jobs.score_through_server, *models, *generator.write_files(size))
            case "fuse":
                models.append(self._prepare_model("enf" if detector_type == "enf" else FASTEST_DETECTOR_TYPE))
        return measure_allm(command, *models, "--data", generator.write_manifest(size), *output_flags)

    def _get_generator(self, detector_type: str) -> InputGenerator:
        return self.hum if detector_type == "enf" else self.speech

    def _train_model(self, detector_type: str, size: InputSize, output_directory: Path) -> Measurement:
        """Train for one epoch, with an empty cache."""
        # The automatic validation split never divides one recording.
        splits = ["train", "train", "validation"] * (SEGMENTS_PER_RECORDING // 3) if size.minutes else []
        flags: list[object] = ["--data", self._get_generator(detector_type).write_manifest(size, splits)]
        flags += ["--num_train_epochs", 1, *TRAINING_FLAGS.get(detector_type, "").split()]
        with tempfile.TemporaryDirectory(dir=self.work_directory) as cache_directory:
            match detector_type:
                case "allm" | "probe" | "coherence":
                    flags += ["--cache_dir", cache_directory]
                case "ensemble":
                    flags += ["--members", self._prepare_model("cnn-lstm"), self._prepare_model("mfaan")]
                case "enf":
                    flags += ["--clips", 10 * size.clip_count or round(40 * size.minutes)]
            return measure_allm("train", "--detector", detector_type, *flags, "--output_dir", output_directory)

    def _prepare_model(self, detector_type: str) -> Path:
        directory = self.models.get(detector_type, self.work_directory / detector_type)
        if not directory.exists():
            with remove_on_failure(directory):
                if detector_type == "classifier":
                    measure_job(jobs.write_classifier, directory, *self.speech.write_files(TRAINING_SIZE))
                else:
                    self._train_model(detector_type, TRAINING_SIZE, directory)
        return directory


def _write_score_files(trial_count: int, directory: Path) -> tuple[Path, Path]:
    scores = np.random.default_rng(0).normal(np.arange(trial_count) % 2 * 2)
    score_path = directory / "scores.txt"
    score_path.write_text("".join(f"{index} {score}\n" for index, score in enumerate(scores)))
    key_lines = [f"{index},{'real' if index % 2 else 'fake'}\n" for index in range(trial_count)]
    key_path = directory / "key.csv"
    key_path.write_text("path,label\n" + "".join(key_lines))
    return score_path, key_path
