"""Reproduce the ENF detector's result tables: train the models, evaluate them, and run the paper's ablations.

    python recipes/enf_results.py path/to/manifest.tsv --output_dir runs/enf [--only hum tracks models ablations]

The manifest has the columns `split` (train or test), `kind` (room or mains), `has_hum` (1 or 0), and `reference_file`
for a room that was recorded together with the mains. Each part writes PART.md. Finished models are reused.
"""

if __name__ == "__main__":
    from allm.utils.entrypoint import run_script

    run_script("allm.recipes.enf_results")

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import DatasetDict
from sklearn.base import ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import confusion_matrix
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from transformers import set_seed

import allm
from allm.audio import Audio
from allm.baselines.enf.baseband import ENF_SAMPLING_RATE, read_waveform
from allm.baselines.enf.datasets import (
    ClipFeatures,
    Recording,
    extract_evaluation_features,
    extract_training_features,
    load_recordings,
)
from allm.baselines.enf.edits import CLIP_SAMPLES, EDIT_TYPES, EditedClip, iter_evaluation_clips
from allm.baselines.enf.extraction import extract_tracks
from allm.baselines.enf.matching import find_best_match
from allm.baselines.enf.networks import build_network
from allm.baselines.enf.presence import detect_hum
from allm.baselines.enf.training import train_network
from allm.data.loading import load_dataset
from allm.data.options import DEMO_DIRECTORY, DataOptions
from allm.data.rows import get_row_audio
from allm.detector import Detector
from allm.errors import AllmError
from allm.eval.report.table import Table, format_markdown
from allm.recipes import CONFIG_DIRECTORY, run_training
from allm.training.arguments import parse_training_arguments
from allm.utils.atomic import create_output_directory, wrap_write_errors, write_text_atomically
from allm.utils.logging import logger
from allm.utils.runtime import configure_training_process

SEED = 0
REQUIRED_COLUMNS = {"kind", "has_hum", "reference_file"}
PAPER_ARGV = ["--config", "enf-paper"]
ABLATION_ARGV = [*PAPER_ARGV, "--clips", "2000", "--eval_strategy", "no", "--save_strategy", "no"]
ABLATION_ARGV += ["--logging_strategy", "no"]
LONG_RECORDING_SAMPLES = 300 * ENF_SAMPLING_RATE
LOCALIZATION_TOLERANCE_SECONDS = 0.5
UNDETERMINED_ID = -1  # in place of an index into `EDIT_TYPES`
ROOM_CLIPS = "rooms, 10 s"
LONG_ROOM_CLIPS = "rooms, 3 min"
# The harmonics (None: all that are detected) and the denoising stages of each way to extract a track.
TRACK_METHODS: dict[str, tuple[list[int] | None, tuple[str, ...]]] = {
    "all detected harmonics, combined (default)": (None, ()),
    "harmonic 2": ([2], ()),
    "harmonic 2, VMD": ([2], ("vmd",)),
    "harmonic 2, RFA": ([2], ("rfa",)),
    "harmonic 2, VMD and RFA": ([2], ("vmd", "rfa")),
}
ABLATION_FLAGS = {
    "the paper's settings": "",
    "no noise reduction": "--denoise none",
    "VMD alone": "--denoise vmd",
    "RFA alone": "--denoise rfa",
    "harmonic 1": "--harmonics 1",
    "harmonic 2": "--harmonics 2",
    "harmonic 3": "--harmonics 3",
    "harmonics 1, 2": "--harmonics 1 2",
    "harmonics 1 to 4": "--harmonics 1 2 3 4",
    "learning rate 0.01": "--learning_rate 0.01",
    "learning rate 0.1": "--learning_rate 0.1",
    "25 filters": "--filters 25",
    "filters of length 30": "--kernel_size 30",
    "200 clips": "--clips 200",
}
SKLEARN_ABLATIONS = ("the paper's settings", "harmonic 1", "harmonic 2")
SKLEARN_FACTORIES: dict[str, Callable[[], ClassifierMixin]] = {
    "SVM": SVC,
    "random forest": partial(RandomForestClassifier, random_state=SEED),
    "neural network": partial(MLPClassifier, early_stopping=True, random_state=SEED),
}

type TextTable = list[list[str]]  # the first row holds the headers


class Experiment(NamedTuple):
    """The data and the output directory that all parts share. A recording type is `room` or `mains`."""

    manifest_path: Path
    output_directory: Path
    splits: DatasetDict

    def select_rows(self, split: str, recording_type: str, has_hum: bool = True) -> list[dict[str, Any]]:
        """Return the rows of `split` with these values of `kind` and `has_hum`."""
        expected_values = (recording_type, "1" if has_hum else "0")
        return [row for row in self.splits[split] if (row["kind"], row["has_hum"]) == expected_values]

    def read_test_waveforms(self, recording_type: str, has_hum: bool = True) -> dict[str, np.ndarray]:
        """Decode the matching test recordings, keyed by their ids."""
        rows = self.select_rows("test", recording_type, has_hum)
        return {row["id"]: read_waveform(get_row_audio(row)) for row in rows}

    def generate_test_clips(self, recording_type: str, clip_samples: int) -> list[EditedClip]:
        """Generate the seeded clips of every edit type from the test recordings."""
        clips: list[EditedClip] = []
        for recording_id, waveform in self.read_test_waveforms(recording_type).items():
            clips.extend(iter_evaluation_clips(waveform, recording_id, SEED, clip_samples))
        return clips


class ClipPredictions(NamedTuple):
    """A detector's predictions on a set of clips. Ids are indices into `EDIT_TYPES`."""

    true_ids: np.ndarray
    predicted_ids: np.ndarray
    localization_errors_seconds: np.ndarray  # from each edit reported in an edited clip to the nearest splice point


def evaluate_hum_test(experiment: Experiment) -> list[TextTable]:
    """Measure how often the hum test passes on clips with and without hum."""
    waveform_sets = {
        "rooms with hum": list(experiment.read_test_waveforms("room").values()),
        "the room without hum": list(experiment.read_test_waveforms("room", has_hum=False).values()),
        "the demo set's test speech, concatenated": [_read_demo_speech()],
    }
    table = [["Hum detected in", "10 s clips", "30 s clips"]]
    for set_name, waveforms in waveform_sets.items():
        row = [set_name]
        for clip_samples in (CLIP_SAMPLES, 3 * CLIP_SAMPLES):
            detections = []
            for waveform in waveforms:
                for start in range(0, len(waveform) - clip_samples + 1, clip_samples):
                    detections.append(detect_hum(waveform[start : start + clip_samples]).has_hum)
            row.append(_format_rate(detections))
        table.append(row)
    return [table]


def evaluate_tracks(experiment: Experiment) -> list[TextTable]:
    """Compare each of `TRACK_METHODS` with the reference recordings of the mains."""
    columns = [["Track: CC / NM", *TRACK_METHODS]]
    for row in experiment.select_rows("test", "room"):
        if not row["reference_file"]:
            continue
        waveform = read_waveform(get_row_audio(row))
        reference_waveform = read_waveform(Audio(experiment.manifest_path.parent / row["reference_file"]))
        presence = detect_hum(waveform)
        reference_orders = detect_hum(reference_waveform).detected_orders
        reference_tracks = extract_tracks(reference_waveform, presence.nominal_hz, reference_orders)
        column = [Path(row["id"]).stem]
        for orders, stages in TRACK_METHODS.values():
            tracks = extract_tracks(
                waveform, presence.nominal_hz, orders or presence.detected_orders, denoising_stages=stages
            )
            match = find_best_match(tracks.combined_hz, reference_tracks.combined_hz)
            column.append(f"{match.correlation:.4f} / {match.misalignment:.1e}")
        columns.append(column)
    return [[list(table_row) for table_row in zip(*columns, strict=True)]]


def evaluate_models(experiment: Experiment) -> list[TextTable]:
    """Train four models, and measure their accuracy on each test set."""
    data_argv = ["--data", str(experiment.manifest_path)]
    argv_by_model = {
        "default": ["--detector", "enf", *data_argv],
        "simulated": ["--detector", "enf"],
        "paper-rooms": [*PAPER_ARGV, *data_argv, "--filter", "kind=room"],
        "paper-mains": [*PAPER_ARGV, *data_argv, "--filter", "kind=mains"],
    }
    test_sets = _build_test_sets(experiment)
    has_hum_by_set = {}
    hum_test_table = [["Set", "Clips", "Pass the hum test"]]
    for set_name, clips in test_sets.items():
        has_hum = np.array([detect_hum(clip.waveform).has_hum for clip in clips])
        has_hum_by_set[set_name] = has_hum
        hum_test_table.append([set_name, f"{len(has_hum):,}", f"{has_hum.mean():.1%}"])

    tables = [hum_test_table]
    values_by_metric: dict[str, dict[str, str]] = defaultdict(dict)
    for model_name, argv in argv_by_model.items():
        output_argv = ["--output_dir", str(experiment.output_directory / model_name)]
        detector = allm.load(run_training([*argv, *output_argv, "--resume_from_checkpoint", "auto"]))
        detector.options.hum_test = False
        for set_name, clips in test_sets.items():
            mismatched_model_name = "paper-rooms" if set_name.startswith("mains") else "paper-mains"
            if model_name == mismatched_model_name:
                continue
            predictions = _predict_clips(detector, clips)
            for metric_name, value in _summarize_predictions(set_name, predictions, has_hum_by_set[set_name]).items():
                logger.info("%s, %s: %s", model_name, metric_name, value)
                values_by_metric[metric_name][model_name] = value
            if (model_name, set_name) == ("default", ROOM_CLIPS):
                tables.append(_build_confusion_table(predictions))

    accuracy_table = [["Model", *argv_by_model]]
    for metric_name, values in values_by_metric.items():
        accuracy_table.append([metric_name, *(values.get(model_name, "") for model_name in argv_by_model)])
    return [*tables, accuracy_table]


def evaluate_ablations(experiment: Experiment) -> list[TextTable]:
    """Train the paper's CNN with each of `ABLATION_FLAGS`, and scikit-learn classifiers on some of its inputs.

    Each network is evaluated after its last epoch and without calibration, so the test clips select nothing.
    """
    room_accuracies = _run_ablations(experiment, "room")
    mains_accuracies = _run_ablations(experiment, "mains")
    row_names = sorted(room_accuracies, key=lambda name: not name.startswith("CNN"))
    rows = [[name, room_accuracies[name], mains_accuracies[name]] for name in row_names]
    return [[["Classifier and input", "Rooms, 10 s", "Mains, 10 s"], *rows]]


PARTS = {
    "hum": evaluate_hum_test,
    "tracks": evaluate_tracks,
    "models": evaluate_models,
    "ablations": evaluate_ablations,
}


def main(argv: list[str]) -> int:
    """Run the selected parts, and write and print their tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path, help="the list of recordings")
    parser.add_argument("--output_dir", type=Path, required=True, help="directory for the models and the tables")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="parts to run (default: all)")
    args = parser.parse_args(argv)
    splits = load_dataset(DataOptions([str(args.manifest)]), require_labels=False)
    if not {"train", "test"} <= set(splits) or not REQUIRED_COLUMNS.issubset(splits["test"].features):
        raise AllmError(f"{args.manifest} needs train and test rows, and the columns kind, has_hum and reference_file.")

    configure_training_process(process_index=0)
    create_output_directory(args.output_dir)
    experiment = Experiment(args.manifest, args.output_dir, splits)
    for part_name in args.only:
        tables = [Table(part_name, headers, rows) for headers, *rows in PARTS[part_name](experiment)]
        markdown = format_markdown(tables, [])
        with wrap_write_errors(args.output_dir):
            write_text_atomically(args.output_dir / f"{part_name}.md", markdown)
        print(markdown)
    return 0


def _format_rate(outcomes: Sequence[bool] | np.ndarray) -> str:
    return f"{np.mean(outcomes):.1%} of {len(outcomes):,}" if len(outcomes) else "none"


def _format_accuracies(true_ids: np.ndarray, predicted_ids: np.ndarray) -> str:
    """Format the balanced binary accuracy and the four-class accuracy. `UNDETERMINED_ID` counts as an error."""
    unedited_accuracy = np.mean(predicted_ids[true_ids == 0] == 0)
    edited_accuracy = np.mean(predicted_ids[true_ids > 0] > 0)
    binary_accuracy = (unedited_accuracy + edited_accuracy) / 2
    return f"{100 * binary_accuracy:.1f} / {100 * np.mean(true_ids == predicted_ids):.1f}"


def _read_demo_speech() -> np.ndarray:
    rows = load_dataset(DataOptions([str(DEMO_DIRECTORY)]))["test"]
    return np.concatenate([read_waveform(get_row_audio(row)) for row in rows])


def _add_speech(clips: list[EditedClip]) -> list[EditedClip]:
    """Mix speech into each clip, at the clip's own power below 500 Hz."""
    speech = _read_demo_speech()
    rng = np.random.default_rng(SEED)
    mixed_clips = []
    for clip in clips:
        shifted_speech = np.roll(speech, rng.integers(len(speech)))
        normalized_speech = np.resize(shifted_speech, len(clip.waveform)) / speech.std()
        mixed_clips.append(clip._replace(waveform=clip.waveform + clip.waveform.std() * normalized_speech))
    return mixed_clips


def _build_test_sets(experiment: Experiment) -> dict[str, list[EditedClip]]:
    room_clips = experiment.generate_test_clips("room", CLIP_SAMPLES)
    room_waveforms = experiment.read_test_waveforms("room").values()
    unedited_clips = [EditedClip(waveform[:LONG_RECORDING_SAMPLES], "none", []) for waveform in room_waveforms]
    return {
        ROOM_CLIPS: room_clips,
        "mains, 10 s": experiment.generate_test_clips("mains", CLIP_SAMPLES),
        "rooms, 10 s, with speech": _add_speech(room_clips),
        "rooms, 30 s": experiment.generate_test_clips("room", 3 * CLIP_SAMPLES),
        LONG_ROOM_CLIPS: experiment.generate_test_clips("room", 18 * CLIP_SAMPLES),
        "unedited rooms, 5 min": unedited_clips,
        "unedited rooms, 5 min, with speech": _add_speech(unedited_clips),
    }


def _predict_clips(detector: Detector, clips: list[EditedClip]) -> ClipPredictions:
    results = detector.detect([(clip.waveform, ENF_SAMPLING_RATE) for clip in clips])
    errors_seconds = []
    for clip, result in zip(clips, results, strict=True):
        if clip.splice_seconds:
            errors_seconds += [np.abs(np.subtract(clip.splice_seconds, seconds)).min() for seconds in result.edits]
    return ClipPredictions(
        true_ids=np.array([EDIT_TYPES.index(clip.edit_type) for clip in clips]),
        predicted_ids=np.array([EDIT_TYPES.index(result.tampering) for result in results]),
        localization_errors_seconds=np.array(errors_seconds),
    )


def _summarize_predictions(set_name: str, predictions: ClipPredictions, has_hum: np.ndarray) -> dict[str, str]:
    """Return the formatted metrics of one test set, keyed by their row names."""
    true_ids, predicted_ids, errors_seconds = predictions
    if not true_ids.any():
        return {f"{set_name}: false alarms": f"{np.sum(predicted_ids > 0)} of {len(predicted_ids)}"}
    metrics = {set_name: _format_accuracies(true_ids, predicted_ids)}
    if set_name in (ROOM_CLIPS, LONG_ROOM_CLIPS):
        metric_name = f"{set_name}: edits localized within {LOCALIZATION_TOLERANCE_SECONDS} s"
        metrics[metric_name] = _format_rate(errors_seconds <= LOCALIZATION_TOLERANCE_SECONDS)
    if set_name == ROOM_CLIPS:
        gated_ids = np.where(has_hum, predicted_ids, UNDETERMINED_ID)
        metrics[f"{set_name}, hum test on"] = _format_accuracies(true_ids, gated_ids)
    return metrics


def _build_confusion_table(predictions: ClipPredictions) -> TextTable:
    counts = confusion_matrix(predictions.true_ids, predictions.predicted_ids).astype(str)
    rows = [[edit_type, *row_counts] for edit_type, row_counts in zip(EDIT_TYPES, counts, strict=True)]
    return [["Predicted", *EDIT_TYPES], *rows]


def _run_ablations(experiment: Experiment, recording_type: str) -> dict[str, str]:
    """Return the formatted accuracies of every classifier and ablation on one recording type."""
    train_recordings = load_recordings(experiment.select_rows("train", recording_type), "train")
    test_recordings = [
        Recording(recording_id, waveform, detect_hum(waveform).nominal_hz)
        for recording_id, waveform in experiment.read_test_waveforms(recording_type).items()
    ]
    feature_cache: dict[str, tuple[ClipFeatures, ClipFeatures]] = {}
    accuracies = {}
    for ablation_name, flags in ABLATION_FLAGS.items():
        with tempfile.TemporaryDirectory() as output_directory:
            argv = [*ABLATION_ARGV, "--output_dir", output_directory, *flags.split()]
            config = parse_training_arguments(argv, CONFIG_DIRECTORY)
            set_seed(SEED)
            network = build_network(config.options)
            cache_key = repr(replace(config.options, filters=1, kernel_size=1))  # these two do not affect features
            if cache_key not in feature_cache:
                feature_cache[cache_key] = (
                    extract_training_features(network, train_recordings, SEED),
                    extract_evaluation_features(network, test_recordings, SEED),
                )
            train_clips, test_clips = feature_cache[cache_key]
            train_network(network, train_clips, test_clips, config.training_args)

        with torch.inference_mode():
            window_outputs = network.cpu().eval().compute_window_outputs(test_clips.features.float())
        predictions = {"CNN": window_outputs[:, : len(EDIT_TYPES)].argmax(-1).numpy()}
        if ablation_name in SKLEARN_ABLATIONS:
            predictions |= _predict_with_sklearn(train_clips, test_clips)
        for classifier_name, predicted_ids in predictions.items():
            row_name = f"{classifier_name}, {ablation_name}"
            accuracies[row_name] = _format_accuracies(test_clips.edit_type_ids.numpy(), predicted_ids)
            logger.info("%s, %s: %s", recording_type, row_name, accuracies[row_name])
    return accuracies


def _predict_with_sklearn(train_clips: ClipFeatures, test_clips: ClipFeatures) -> dict[str, np.ndarray]:
    """Fit each of `SKLEARN_FACTORIES` to the flattened tracks, and return its predicted ids for `test_clips`."""
    train_inputs = train_clips.features.flatten(1).float().numpy()
    test_inputs = test_clips.features.flatten(1).float().numpy()
    predictions = {}
    for classifier_name, create_classifier in SKLEARN_FACTORIES.items():
        classifier = create_classifier().fit(train_inputs, train_clips.edit_type_ids.numpy())
        predictions[classifier_name] = classifier.predict(test_inputs)
    return predictions
