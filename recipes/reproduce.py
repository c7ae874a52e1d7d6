"""Reproduce the main experiment of the audio LLM paper (arXiv 2608.30622), and print its results next to ours.

python recipes/reproduce.py --asvspoof2019 LA --asvspoof2021 ASVspoof2021_LA_eval \\
    --in_the_wild release_in_the_wild --mlaad MLAAD --output_dir runs/paper

Run the same command again to resume after an interruption. Any other option is passed to the training of every cell.
"""

if __name__ == "__main__":
    from allm.utils.entrypoint import run_script

    run_script("allm.recipes.reproduce")

import argparse
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset

from allm.audio.constants import SAMPLING_RATE
from allm.data.loading import load_dataset
from allm.data.options import HELP_TEXTS, DataOptions
from allm.data.rows import get_column, get_row_audio, iter_trials
from allm.data.splits import select_evaluation_split
from allm.errors import AllmError, AudioError
from allm.grounding import egemaps
from allm.recipes import CONFIG_DIRECTORY
from allm.recipes.sweep import create_sweep_parser, print_chains, run_sweep
from allm.recipes.sweep_config import SweepRun, load_sweep
from allm.recipes.sweep_report import (
    EvaluationSuite,
    format_coverage,
    format_mean_metric,
    format_metric_with_interval,
    report_results,
)
from allm.utils.formatting import format_truncated_list
from allm.utils.yaml_config import convert_to_argv, load_yaml


class CorpusSpec(NamedTuple):
    """What the experiment expects of a corpus."""

    title: str
    identifier: str | None  # the expected return value of `_identify_corpus`
    split_sizes: dict[str | None, int | None]  # the published size of each split used; None is the evaluation split


CORPORA = {
    "asvspoof2019": CorpusSpec(
        "ASVspoof 2019 LA", "asvspoof2019", {"train": 25_380, "validation": 24_844, None: 71_237}
    ),
    "asvspoof2021": CorpusSpec("ASVspoof 2021 LA", "asvspoof2021", {None: 148_176}),
    "in_the_wild": CorpusSpec("In-the-Wild", None, {None: 31_779}),
    "mlaad": CorpusSpec("MLAAD", "mlaad", {None: None}),  # its size depends on the version
}
PAPER_MODELS = {  # keyed by the option that overrides each model
    "encoder": "openai/whisper-large-v3",
    "xls_r": "facebook/wav2vec2-xls-r-300m",
    "llm": "Qwen/Qwen2.5-0.5B-Instruct",
    "omni": "Qwen/Qwen2.5-Omni-3B",
}
PUBLISHED = {  # macro-F1 in percent, keyed by the cell names of sweeps/paper-grounding.yaml
    "Whisper, no LLM": {"In-the-Wild": 71.11, "MLAAD": 67.49},
    "Whisper, frozen LLM": {"In-the-Wild": 76.46, "MLAAD": 90.50, "mean": 91.09},
    "Whisper, LoRA": {"MLAAD": 68.18, "mean": 86.48},
    "Whisper, frozen LLM, openSMILE": {"In-the-Wild": 83.96, "MLAAD": 93.42, "mean": 93.54},
    "Whisper, LoRA, openSMILE": {"In-the-Wild": 87.53, "MLAAD": 91.17, "mean": 93.78},
    "XLS-R, frozen LLM": {"mean": 88.43},
    "XLS-R, LoRA": {"In-the-Wild": 75.60, "MLAAD": 74.24},
    "XLS-R, frozen LLM, openSMILE": {"In-the-Wild": 77.27, "MLAAD": 91.84},
}
METHOD_NOTE = (
    "Macro-F1 in percent with its 95% interval, after training on ASVspoof 2019 LA. MLAAD is its English subset. "
    "An unscored clip counts as an error. A dash is an unfinished cell, or a result of the paper that is unknown."
)


def _identify_corpus(rows: Dataset) -> str | None:
    """Identify a corpus from the columns of its first row."""
    first_row = rows[0]
    if (first_row.get("utterance") or "").startswith("DF_"):
        return "asvspoof2021 DF"
    return "mlaad" if "original_file" in first_row else first_row.get("challenge")


def _validate_mlaad_real_data(rows: Dataset) -> None:
    """Raise if a subset of M-AILABS is missing, which the MLAAD reader itself tolerates."""
    referenced_files = {name.removeprefix("./") for name in get_column(rows, "original_file") if name}
    missing_files = referenced_files - set(get_column(rows, "recording"))
    missing_subsets = sorted({name.partition("/")[0] for name in missing_files})
    if missing_subsets:
        raise AllmError(
            f"Its real recordings, {format_truncated_list(missing_subsets)} of M-AILABS, were not found. "
            "Pass their directory with --real_data."
        )


def _validate_split(rows: Dataset, split: str) -> None:
    """Raise unless the split has both classes, every file exists, and the first clip of each class decodes."""
    if "original_file" in rows.column_names:
        _validate_mlaad_real_data(rows)
    labels = get_column(rows, "label")
    missing_labels = sorted({"real", "fake"} - set(labels))
    if missing_labels:
        raise AllmError(f"Its {split} split has no {missing_labels[0]} clips.")
    sources = (trial.audio.source for trial in iter_trials(rows))
    missing_paths = [str(source) for source in sources if isinstance(source, Path) and not source.is_file()]
    if missing_paths:
        raise AllmError(
            f"{len(missing_paths):,} of the {len(rows):,} files of its {split} split are missing: "
            f"{format_truncated_list(missing_paths, 2)}."
        )
    for label in ("real", "fake"):  # a repository cloned without Git LFS contains only pointer files
        row = rows[labels.index(label)]
        try:
            get_row_audio(row).read(SAMPLING_RATE)
        except AudioError as error:
            raise AllmError(f"{row['id']} cannot be read: {error}") from error


def _validate_corpus(corpus: CorpusSpec, data: DataOptions) -> list[str]:
    """Raise if `data` is a different corpus or is incomplete. Return a note for each split of an unexpected size."""
    splits = load_dataset(data)
    if _identify_corpus(next(iter(splits.values()))) != corpus.identifier:
        raise AllmError(f"This is not {corpus.title}. Pass the directory into which that corpus was extracted.")
    size_notes = []
    for requested_split, expected_size in corpus.split_sizes.items():
        split_label = requested_split or "test"
        if len(corpus.split_sizes) > 1 and split_label not in splits:
            raise AllmError(f"It has no {split_label} split. Extract the complete corpus.")
        split, rows = select_evaluation_split(splits, requested_split)
        _validate_split(rows, split)
        if expected_size and len(rows) != expected_size:
            size_notes.append(f"{corpus.title} {split_label} has {len(rows):,} of {expected_size:,} clips")
    return size_notes


def _validate_corpora(datasets: dict[str, DataOptions]) -> list[str]:
    """Validate every corpus, and raise one error that lists all invalid ones. Return the notes on split sizes."""
    size_notes = []
    error_messages = []
    for name, corpus in CORPORA.items():
        try:
            size_notes += _validate_corpus(corpus, datasets[name])
        except AllmError as error:
            error_messages.append(f"--{name} {datasets[name].data[0]}: {error}")
    if error_messages:
        raise AllmError("\n".join(["Nothing was trained.", *error_messages]))
    return size_notes


def _build_corpus_options(args: argparse.Namespace) -> dict[str, DataOptions]:
    datasets = {name: DataOptions([getattr(args, name)]) for name in CORPORA}
    datasets["asvspoof2021"].keys = args.keys
    datasets["mlaad"].real_data = args.real_data
    datasets["mlaad"].filter = ["language=en"]
    return datasets


def _override_models(run: SweepRun, model_overrides: dict[str, str]) -> SweepRun:
    """Replace the run's encoder and LLM if they are keys of `model_overrides`."""
    if run.parent_directory_name:  # it inherits its parent's models
        return run
    effective_options = load_yaml(CONFIG_DIRECTORY / "paper.yaml") | run.options
    options = dict(run.options)
    for key in ("encoder", "llm"):
        if effective_options[key] in model_overrides:
            options[key] = model_overrides[effective_options[key]]
    return run._replace(options=options)


def _build_comparison_rows(run_name: str, summary: dict[str, Any]) -> list[dict[str, str]]:
    """Build a run's single table row, with the paper's macro-F1 next to each measured one."""
    results = summary["results"]
    measured_texts = {
        corpus.title: format_metric_with_interval(result, "macro_f1")
        for corpus, result in zip(CORPORA.values(), results, strict=True)
    }
    measured_texts["mean"] = format_mean_metric(results, "macro_f1")
    row = {"cell": run_name}
    for header, measured_text in measured_texts.items():
        row[header] = measured_text
        if any(header in published_scores for published_scores in PUBLISHED.values()):
            published_score = PUBLISHED.get(run_name, {}).get(header)
            row[f"{header}, paper"] = f"{published_score:.2f}" if published_score else "-"
    row["scored"] = format_coverage(results)
    return [row]


def main(argv: list[str]) -> int:
    """Validate the corpora, and run the paper's sweep. Return 1 if any cell failed, and 0 otherwise."""
    parser = create_sweep_parser(__doc__)
    for name, corpus in CORPORA.items():
        parser.add_argument(f"--{name}", metavar="ROOT", required="--list" not in argv, help=corpus.title)
    for name in ("keys", "real_data"):
        parser.add_argument(f"--{name}", action="extend", nargs="+", default=[], help=HELP_TEXTS[name])
    for name, model_id in PAPER_MODELS.items():
        parser.add_argument(f"--{name}", metavar="MODEL", help=f"a directory or Hub id to use instead of {model_id}")
    args, training_argv = parser.parse_known_args(argv)

    model_overrides = {model_id: getattr(args, name) for name, model_id in PAPER_MODELS.items() if getattr(args, name)}
    chains = []
    for chain in load_sweep("paper-grounding"):
        chains.append([_override_models(run, model_overrides) for run in chain])
    if args.list:
        print_chains(chains)
        return 0

    egemaps.load_extractor()  # fails before any training if openSMILE is not installed
    datasets = _build_corpus_options(args)
    deviations = _validate_corpora(datasets)
    data_argv = convert_to_argv(vars(datasets["asvspoof2019"]))
    run_directories = run_sweep(chains, args, [*training_argv, *data_argv], EvaluationSuite(datasets))

    deviations += [f"{replacement} replaces {model_id}" for model_id, replacement in model_overrides.items()]
    if training_argv:
        deviations.append(f"training has {shlex.join(training_argv)}")
    notes = [METHOD_NOTE]
    if deviations:
        notes.append(f"This run deviates from the paper's setup: {'; '.join(deviations)}.")
    report_results(run_directories, args.output_dir, _build_comparison_rows, notes)
    return 1 if None in run_directories.values() else 0
