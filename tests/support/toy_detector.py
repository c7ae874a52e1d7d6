"""Fast plug-in detectors, for testing code that works with any detector."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from allm.audio import Audio
from allm.audio.constants import SAMPLING_RATE
from allm.audio.windowing import Windowing
from allm.data.rows import Trial, iter_trials
from allm.detector import DetectionTask, WindowDetector
from allm.scoring.calibration import Calibration
from allm.storage.config import DetectorConfig
from allm.storage.metadata import ModelMetadata

DEFAULT_BIAS = -2.4


class ToyDetector(WindowDetector):
    """Classifies audio with much high-frequency energy as fake.

    It appends the rank and name of each input to the file `$TOY_LOG`, and raises `KeyboardInterrupt` at the input named
    `$TOY_STOP`.
    """

    windowing = Windowing(1.0)
    batch_size = 3

    @dataclass
    class Options:
        lag: int = 1

    @classmethod
    def fit(cls, data, options, args, folder):
        (folder / "bias.json").write_text(str(DEFAULT_BIAS))
        return {}

    def restore(self, device, dtype):
        self.bias = json.loads((self.folder / "bias.json").read_text())

    def read(self, audios):
        return super().read(map(self._log_input, audios))

    def score_windows(self, waveforms):
        return [self._score_waveform(waveform) for waveform in waveforms]

    def _score_waveform(self, waveform):
        lag = self.options.lag
        differences = waveform[lag:] - waveform[:-lag]
        return self.bias - float(np.log(differences.var() / waveform.var()))

    def _log_input(self, audio):
        if audio.name and audio.name == os.environ.get("TOY_STOP"):
            raise KeyboardInterrupt
        if "TOY_LOG" in os.environ:
            with Path(os.environ["TOY_LOG"]).open("a") as log_file:
                log_file.write(f"{os.environ.get('RANK', 0)} {audio.name}\n")
        return audio


class ToyTamperingDetector(ToyDetector):
    """Takes unlabeled recordings, and generates two subtypes of fakes from each."""

    task = DetectionTask("synthesis", requires_labels=False, subtype_key="edit", subtypes=("none", "hiss", "mute"))

    def iter_trials(self, rows, seed):
        rng = np.random.default_rng(seed)
        for trial in iter_trials(rows):
            waveform = trial.audio.read(SAMPLING_RATE)
            waveforms_by_subtype = {
                "none": waveform,
                "hiss": waveform + 0.1 * rng.standard_normal(len(waveform)),
                "mute": 0 * waveform,
            }
            for subtype, edited_waveform in waveforms_by_subtype.items():
                trial_id = f"{trial.id}:{subtype}"
                label = "real" if subtype == "none" else "fake"
                yield Trial(trial_id, Audio((edited_waveform, SAMPLING_RATE), trial_id), label, trial.row, subtype)

    def build_result(self, audio, reading):
        result = super().build_result(audio, reading)
        subtype = {"real": "none", "fake": "hiss"}.get(result.verdict)
        return replace(result, details={"edit": subtype})


def register_toy_detectors(site_directory):
    """Write the entry points `toy` and `toy-tampering` to `site_directory`, which the caller adds to `sys.path`."""
    dist_info = site_directory / "toy-1.0.dist-info"
    dist_info.mkdir(parents=True, exist_ok=True)
    (dist_info / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(
        f"[allm.detectors]\ntoy = {__name__}:ToyDetector\ntoy-tampering = {__name__}:ToyTamperingDetector\n"
    )
    return site_directory


def write_toy_model(directory, detector_type="toy", bias=DEFAULT_BIAS, demo=False, **options):
    """Write a calibrated toy model without training it, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "bias.json").write_text(str(bias))
    ModelMetadata(["bias.json"]).save(directory)
    DetectorConfig(detector_type, options, Calibration(fitted=True), demo).save(directory)
    return directory
