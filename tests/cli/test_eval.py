import csv
import json
import os
import re
import shutil
from html.parser import HTMLParser
from typing import NamedTuple

import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio, write_labeled_dataset

from allm.eval.conditions import CONDITIONS
from allm.scoring.postprocessing import DEMO_WARNING

REPORT_FILE_NAMES = ("metrics.json", "report.html", "results.md", "results.tex")


class EvalOutput(NamedTuple):
    metrics: dict  # the content of metrics.json
    stdout: str
    scored_ids: list  # the clips that a toy detector received

    @property
    def entry(self):
        (entry,) = self.metrics["results"]
        return entry


class ReportParser(HTMLParser):
    """Collects the tag names, URLs and text of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def data_directory(corpus_directory, tmp_path):
    """A writable dataset of 5 real and 5 fake clips."""
    return shutil.copytree(corpus_directory / "test", tmp_path / "data")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def eval_runner(run_cli, output_directory, tmp_path):
    """A function that runs `allm eval`, asserts exit code 0, and returns an `EvalOutput`."""

    def run_eval(*arguments):
        log_path = tmp_path / "log"
        log_path.write_text("")
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("TOY_LOG", str(log_path))
            exit_code, stdout, stderr = run_cli("eval", *arguments, "--output_dir", output_directory, "--bootstrap", 50)
        assert exit_code == 0, stderr
        scored_ids = [line.partition(" ")[2] for line in log_path.read_text().splitlines()]
        return EvalOutput(json.loads((output_directory / "metrics.json").read_text()), stdout, scored_ids)

    return run_eval


def read_scores(path):
    with path.open(newline="") as file:
        return {row["filename"]: row["cm-score"] for row in csv.DictReader(file, delimiter="\t")}


def run_json_metrics(run_cli, *arguments):
    exit_code, stdout, stderr = run_cli("metrics", *arguments, "--json")
    assert exit_code == 0, stderr
    return json.loads(stdout)


def test_eval_scores_audio_llm_and_reports_training_overlap(
    eval_runner, model_directory, corpus_directory, data_directory
):
    # A re-encoded, attenuated copy of train/real/003.flac.
    write_audio(data_directory / "real/copy.mp3", 0.5 * synthesize_speech(seed=3))

    output = eval_runner(model_directory, "--data", data_directory)

    assert (output.entry["clips"], output.entry["heard"]) == (11, 1)
    assert output.entry["eer"] <= 0.2
    assert re.search(r"1 of 11 clips was in this model's training data.*real/copy.mp3", output.stdout)
    validation_output = eval_runner(model_directory, "--data", corpus_directory, "--split", "dev", "--max_seconds", 0.6)
    assert "validation data" in validation_output.stdout


def test_unscored_clips_count_as_errors_in_eval_and_metrics(
    eval_runner, run_cli, toy_model_factory, data_directory, output_directory
):
    write_audio(data_directory / "real/silent.wav", np.zeros(SAMPLING_RATE))
    (data_directory / "fake/empty.wav").touch()

    output = eval_runner(toy_model_factory(), "--data", data_directory)

    entry = output.entry
    assert [entry[key] for key in ("clips", "scored", "undetermined", "failed")] == [12, 10, 1, 1]
    np.testing.assert_allclose([entry[key] for key in ("eer", "accuracy", "macro_f1")], [1 / 6, 5 / 6, 5 / 6])
    assert entry["scored_only"]["eer"] == 0
    assert entry["scored_only"]["cllr"] < entry["cllr"]
    for expected_text in ("10 of 12", "real/silent.wav", "fake/empty.wav"):
        assert expected_text in output.stdout
    recomputed = run_json_metrics(run_cli, output_directory / entry["score_file"], "--bootstrap", 50)
    for name in ("eer", "cllr", "min_dcf", "macro_f1"):
        assert recomputed[name] == entry[name]
        assert recomputed["intervals"][name] == entry["intervals"][name]


def test_eval_reports_every_model_and_dataset_pair(
    eval_runner, toy_model_factory, data_directory, output_directory, tmp_path
):
    second_data_directory = write_labeled_dataset(tmp_path / "second/data", 6, 3, seed=50)
    models = toy_model_factory("strong"), toy_model_factory("weak", lag=32, demo=True)

    output = eval_runner(*models, "--data", data_directory, "--data", second_data_directory)

    entries = output.metrics["results"]
    clip_counts = [(entry["model_name"], entry["clips"]) for entry in entries]
    assert clip_counts == [("strong", 10), ("strong", 9), ("weak", 10), ("weak", 9)]
    assert len({entry["score_file"] for entry in entries}) == 4
    assert output.metrics["comparisons"][0]["eer"]["difference"] == entries[0]["eer"] - entries[2]["eer"] < 0
    reports = {file_name: (output_directory / file_name).read_text() for file_name in REPORT_FILE_NAMES}
    assert "| strong | 0.00% (0.00 to 0.00) | 0.00% (0.00 to 0.00) |" in reports["results.md"]
    assert r"strong & 0.00\% (0.00 to 0.00) & 0.00\% (0.00 to 0.00) \\" in reports["results.tex"]
    for text in (output.stdout, *reports.values()):
        assert DEMO_WARNING.partition(":")[0] in text


def test_breakdowns_report_errors_by_generator_and_source(eval_runner, toy_model_factory, tmp_path):
    manifest_lines = ["path,label,system,source,lang,speaker"]
    for index in range(24):
        label, generator = [("real", ""), ("real", ""), ("fake", "detectable"), ("fake", "undetectable")][index % 4]
        source = "web" if index % 4 == 0 else "lab"
        language = "de" if index < 20 else "fr"
        write_audio(tmp_path / f"{index}.wav", synthesize_speech(seed=index, fake=generator == "detectable"))
        manifest_lines.append(f"{index}.wav,{label},{generator},{source},{language},s{index // 4}")
    manifest_path = tmp_path / "manifest.csv"
    manifest_path.write_text("\n".join(manifest_lines))

    entry = eval_runner(toy_model_factory(), "--data", manifest_path, "--filter", "language=DE").entry

    breakdowns = entry["breakdowns"]
    assert breakdowns.keys() == {"generator", "source"}
    generator_rows = [(row["real"], row["fake"], row["fake_wrong"]) for row in breakdowns["generator"]]
    assert generator_rows == [(10, 5, 0), (10, 5, 1)]
    (web_row,) = (row for row in breakdowns["source"] if row["value"] == "web")
    assert (web_row["eer"], web_row["real_wrong"]) == (None, 0)
    assert (entry["bootstrap"]["unit"], entry["bootstrap"]["groups"]) == ("speaker", 5)
    assert {error["generator"] for error in entry["worst_errors"]} == {"undetectable"}


def test_shortcut_audit_is_identical_in_initial_and_cached_runs(
    eval_runner, toy_model_factory, output_directory, tmp_path
):
    for index in range(24):
        label, silence_seconds = ("real", 0.5) if index % 2 else ("fake", 0)
        silence = np.zeros(int(silence_seconds * SAMPLING_RATE))
        waveform = np.r_[silence, synthesize_speech(1.6 - silence_seconds, index)]
        write_audio(tmp_path / "data" / label / f"{index}.wav", waveform)
    arguments = toy_model_factory(), "--data", tmp_path / "data"

    initial_output = eval_runner(*arguments)
    cached_output = eval_runner(*arguments)

    assert initial_output.metrics["audits"] == cached_output.metrics["audits"]
    assert "Leading silence alone" in initial_output.stdout
    assert "Leading silence alone" in (output_directory / "report.html").read_text()


def test_single_class_data_reports_only_defined_metrics(eval_runner, toy_model_factory, data_directory):
    output = eval_runner(toy_model_factory(), "--data", data_directory, "--filter", "label=spoof")
    assert [output.entry[name] for name in ("eer", "cllr", "recall_real", "recall_fake")] == [None, None, None, 1]
    assert "Every clip is fake" in output.stdout


def test_interrupted_run_resumes_from_prediction_cache(
    eval_runner, run_cli, toy_model_factory, data_directory, output_directory, tmp_path, monkeypatch
):
    arguments = toy_model_factory(), "--data", data_directory
    monkeypatch.setenv("TOY_STOP", "real/002.flac")
    exit_code, _, _ = run_cli("eval", *arguments, "--output_dir", output_directory)
    monkeypatch.delenv("TOY_STOP")
    assert exit_code == 130
    assert not (output_directory / "metrics.json").exists()
    (cache_path,) = (output_directory / ".progress").rglob("*.jsonl")
    cache_text = cache_path.read_text()
    cache_path.write_text(cache_text[:-9])  # truncate the last line
    num_cached = cache_text.count("\n") - 1

    resumed_output = eval_runner(*arguments)

    assert 0 < num_cached < 10
    assert len(resumed_output.scored_ids) == 10 - num_cached
    exit_code, _, stderr = run_cli("eval", *arguments, "--output_dir", tmp_path / "uninterrupted")
    assert exit_code == 0, stderr
    assert read_scores(output_directory / "toy.scores.tsv") == read_scores(tmp_path / "uninterrupted/toy.scores.tsv")


def test_audio_setting_and_model_changes_invalidate_prediction_cache(eval_runner, toy_model_factory, data_directory):
    arguments = toy_model_factory(), "--data", data_directory
    clip_path = write_audio(data_directory / "real/same-size.wav", synthesize_speech(seed=1))
    assert len(eval_runner(*arguments).scored_ids) == 11
    assert eval_runner(*arguments).scored_ids == []

    original_status = clip_path.stat()
    write_audio(clip_path, synthesize_speech(seed=1, fake=True))
    os.utime(clip_path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    output = eval_runner(*arguments)
    assert output.scored_ids == ["real/same-size.wav"]
    assert output.entry["recall_real"] == 5 / 6

    for flags in (["--max_seconds", 0.7], ["--dtype", "float32"], ["--seed", 1]):
        assert len(eval_runner(*arguments, *flags).scored_ids) == 11
    for model_settings in ({"bias": -9.4}, {"bias": -9.4, "lag": 2}):
        assert len(eval_runner(toy_model_factory(**model_settings), "--data", data_directory).scored_ids) == 11


def test_output_files_in_model_directory_do_not_invalidate_prediction_cache(run_cli, toy_model_factory, data_directory):
    model_directory = toy_model_factory()
    arguments = "eval", model_directory, "--data", data_directory, "--output_dir", model_directory / "eval"
    run_cli(*arguments)
    _, _, stderr = run_cli(*arguments)
    assert "10 of 10 clips scored by an earlier run" in stderr


def test_max_seconds_truncates_clips(eval_runner, toy_model_factory, data_directory):
    write_audio(data_directory / "real/spliced.wav", np.r_[synthesize_speech(1), synthesize_speech(4, fake=True)])
    arguments = toy_model_factory(), "--data", data_directory
    assert eval_runner(*arguments).entry["recall_real"] == 5 / 6
    assert eval_runner(*arguments, "--max_seconds", 1).entry["recall_real"] == 1


def test_each_condition_produces_distinct_scores(eval_runner, toy_model_factory, output_directory, tmp_path):
    data_directory = write_labeled_dataset(tmp_path / "data", 2, 2)
    write_audio(data_directory / "real/padded.wav", np.r_[0.002 * synthesize_speech(0.3, 5), synthesize_speech(1.2)])
    # 12 dB of attenuation puts this clip below the silence threshold.
    write_audio(data_directory / "real/low-level.wav", 0.008 * synthesize_speech())
    (data_directory / "fake/empty.wav").touch()

    output = eval_runner(toy_model_factory(), "--data", data_directory, "--conditions", "all")

    entries = {entry["condition"]: entry for entry in output.metrics["results"]}
    assert list(entries) == ["clean", *CONDITIONS]
    assert {entry["failed"] for entry in entries.values()} == {1}
    assert (entries["clean"]["undetermined"], entries["gain"]["undetermined"]) == (0, 1)
    distinct_scores = {str(read_scores(output_directory / entry["score_file"])) for entry in entries.values()}
    assert len(distinct_scores) == len(entries)


def test_generated_trials_produce_subtype_confusion_matrix(
    eval_runner, toy_model_factory, data_directory, output_directory
):
    output = eval_runner(toy_model_factory(detector_type="toy-tampering"), "--data", data_directory / "real")

    entry = output.entry
    counts = entry["kinds"]["counts"]
    assert [counts["none"]["none"], counts["hiss"]["hiss"], counts["mute"]["no answer"]] == [5, 5, 5]
    assert (entry["clips"], entry["kinds"]["accuracy"], entry["bootstrap"]["unit"]) == (15, 2 / 3, "recording")
    assert "predicted hiss" in output.stdout
    assert "predicted hiss" in (output_directory / "report.html").read_text()


def test_asvspoof2021_official_file_includes_all_phases_and_metrics_use_one(
    eval_runner, run_cli, toy_model_factory, output_directory, tmp_path
):
    corpus_directory = tmp_path / "ASVspoof2021_LA_eval"
    key_lines = []
    for index, phase in enumerate(["eval"] * 6 + ["progress", "hidden"]):
        is_fake = index % 2
        waveform = synthesize_speech(seed=index, fake=is_fake) if index else np.zeros(SAMPLING_RATE)
        write_audio(corpus_directory / f"flac/LA_E_{index}.flac", waveform)
        attack_and_label = "A07 spoof" if is_fake else "bonafide bonafide"
        key_lines.append(f"LA_1 LA_E_{index} alaw ita_tx {attack_and_label} notrim {phase}\n")
    key_path = tmp_path / "keys/LA/CM/trial_metadata.txt"
    key_path.parent.mkdir(parents=True)
    key_path.write_text("".join(key_lines))

    entry = eval_runner(toy_model_factory(), "--data", corpus_directory, "--official").entry

    official_path = output_directory / entry["official_file"]
    official_rows = [line.split(" ") for line in official_path.read_text().splitlines()]
    assert [utterance for utterance, _ in official_rows] == [f"LA_E_{index}" for index in range(8)]
    assert (entry["clips"], entry["undetermined"]) == (6, 1)
    assert run_json_metrics(run_cli, official_path, key_path)["eer"] == entry["eer"] > 0


@pytest.mark.parametrize(
    ("protocol_name", "row_template", "audio_template", "first_line_pattern"),
    [
        pytest.param(
            "ASVspoof2019_LA_cm_protocols/ASVspoof2019.LA.cm.eval.trl.txt",
            "S LA_E_{index} - {attack} {label}",
            "ASVspoof2019_LA_eval/flac/LA_E_{index}.flac",
            r"LA_E_0 - bonafide [\d.]+",
            id="asvspoof2019",
        ),
        pytest.param(
            "ASVspoof5.eval.track_1.tsv",
            "S E_{index} F - 0 - - {attack} {label} -",
            "flac_E_eval/E_{index}.flac",
            "filename\tcm-score",
            id="asvspoof5",
        ),
    ],
)
def test_official_file_format_and_tdcf_match_challenge(
    eval_runner,
    run_cli,
    toy_model_factory,
    output_directory,
    tmp_path,
    protocol_name,
    row_template,
    audio_template,
    first_line_pattern,
):
    corpus_directory = tmp_path / "corpus"
    protocol_lines = []
    for index in range(4):
        attack, label = ("A07", "spoof") if index % 2 else ("-", "bonafide")
        write_audio(
            corpus_directory / audio_template.format(index=index), synthesize_speech(seed=index, fake=index == 1)
        )
        protocol_lines.append(row_template.format(index=index, attack=attack, label=label))
    protocol_path = corpus_directory / protocol_name
    protocol_path.parent.mkdir(exist_ok=True)
    protocol_path.write_text("\n".join(protocol_lines))

    entry = eval_runner(toy_model_factory(), "--data", corpus_directory, "--official").entry

    official_path = output_directory / entry["official_file"]
    assert re.fullmatch(first_line_pattern, official_path.read_text().splitlines()[0])
    for score_path in (official_path, output_directory / entry["score_file"]):
        assert run_json_metrics(run_cli, score_path, protocol_path)["min_tdcf_2021"] == entry["min_tdcf_2021"] > 0


def test_outputs_escape_clip_names_and_html_report_is_self_contained(
    eval_runner, toy_model_factory, output_directory, tmp_path
):
    # The two silent clips are listed in the warnings, and the two misclassified clips in the worst errors.
    silence = np.zeros(SAMPLING_RATE)
    clips = [
        ("=1+1.wav", "real", synthesize_speech(seed=0, fake=True)),
        ("<img src=x>.wav", "fake", synthesize_speech(seed=1)),
        ("a%_&{b}$#.wav", "real", silence),
        ("[red]\x1b[2J.wav", "fake", silence),
    ]
    manifest_lines = ["path,label,generator"]
    for index, (file_name, label, waveform) in enumerate(clips):
        write_audio(tmp_path / file_name, waveform)
        manifest_lines.append(f"{file_name},{label},<script>{index}")
    manifest_path = tmp_path / "manifest.csv"
    manifest_path.write_text("\n".join(manifest_lines))

    output = eval_runner(toy_model_factory(), "--data", manifest_path, "--official")

    report = ReportParser((output_directory / "report.html").read_text())
    assert not report.tags & {"img", "script"}
    assert report.urls == ["data:,"]
    plot_titles = "DET curve", "ROC curve", "Score distributions", "Calibration"
    table_texts = "predicted real", "By generator", "Worst errors", "<img src=x>.wav", "<script>1"
    for expected_text in plot_titles + table_texts:
        assert expected_text in report.text
    assert r"a\%\_\&\{b\}\$\#.wav" in (output_directory / "results.tex").read_text()
    assert "[red]\\x1b[2J.wav" in output.stdout
    for file_name in ("toy.scores.tsv", "toy.official.tsv"):
        assert "./=1+1.wav" in read_scores(output_directory / file_name)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--conditions", "mp4"], "Unknown condition 'mp4'"),
        (["--filter", "language=en"], "no such column"),
        (["--official", "--filter", "label=real"], "every row"),
        (["--max_seconds", "0"], "at least 0.5"),
        (["--data", "ASVspoof2021_DF_eval"], "DF-keys-full.tar.gz"),
        (["--data", "manifest.csv"], "lists 1 clip in its all split, and none"),
        (["--device", "cpu", "mistyped"], "no model at mistyped"),
    ],
)
def test_invalid_arguments_fail_before_inference(
    run_cli, toy_model_factory, data_directory, output_directory, tmp_path, monkeypatch, flags, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ASVspoof2021_DF_eval/flac").mkdir(parents=True)
    (tmp_path / "manifest.csv").write_text("path,label\nmissing.wav,real\n")

    exit_code, _, stderr = run_cli(
        "eval", toy_model_factory(), "--data", data_directory, "--output_dir", output_directory.name, *flags
    )

    assert exit_code == 2
    assert expected_message in stderr
    assert not output_directory.exists()


def test_training_split_is_evaluated_only_on_request(run_cli, eval_runner, toy_model_factory, tmp_path):
    write_labeled_dataset(tmp_path / "data/train", 5, 5)
    arguments = [toy_model_factory(), "--data", tmp_path / "data"]
    for command in ("eval", "calibrate"):
        exit_code, _, stderr = run_cli(command, *arguments, "--output_dir", tmp_path / command)
        assert exit_code == 2
        assert "--split train" in stderr
    assert eval_runner(*arguments, "--split", "train").entry["clips"] == 10


def test_reversed_labels_are_reported_as_swapped_classes(eval_runner, toy_model_factory, data_directory):
    arguments = [toy_model_factory(), "--data", data_directory]
    assert "swapped" not in eval_runner(*arguments).stdout
    warning = eval_runner(*arguments, "--label_map", "real=fake,fake=real").entry["warnings"][0]
    assert re.search("look swapped.*--label_map.*--fake_label", warning)


def test_max_seconds_defaults_to_that_of_the_model(eval_runner, toy_model_factory, tmp_path, monkeypatch):
    monkeypatch.setattr("support.toy_detector.ToyDetector.max_seconds", 1.0)
    waveform = np.concatenate([synthesize_speech(1), synthesize_speech(3, fake=True)])
    write_audio(tmp_path / "data/fake/0.wav", waveform)
    arguments = [toy_model_factory(), "--data", tmp_path / "data"]
    output = eval_runner(*arguments)
    assert output.entry["recall_fake"] == 0
    assert "only the first 1 s" in output.stdout
    assert eval_runner(*arguments, "--max_seconds", 4).entry["recall_fake"] == 1
