import csv
import json
import subprocess
import sys

import numpy as np
import pytest

SCORES = {"a": 2.5, "b": 0.5, "c": -1.25, "d": 0.75, "e": -2.0, "f": -3.5}
LABELS = dict(zip(SCORES, ["bonafide"] * 3 + ["spoof"] * 3, strict=True))
SCORE_HEADER = "filename\tcm-score\n"
KEY_HEADER = "filename\tcm-label\n"


def format_rows(template):
    """Format one line per trial from `template`, which can have the fields `name`, `score` and `label`."""
    return "".join(template.format(name=name, score=SCORES[name], label=LABELS[name]) + "\n" for name in SCORES)


TWO_COLUMN_SCORES = format_rows("{name} {score}")
LABELED_SCORES = format_rows("{name} A07 {label} {score}")
ASVSPOOF5_SCORES = SCORE_HEADER + format_rows("{name}\t{score}")
ASVSPOOF5_KEY = KEY_HEADER + format_rows("{name}\t{label}")


@pytest.fixture
def metrics_runner(run_cli, tmp_path):
    """A function that runs `allm metrics` on file contents, and returns the JSON report, or stderr on failure."""

    def run_metrics(score_text, key_text=ASVSPOOF5_KEY, *flags):
        paths = []
        for file_name, text in (("scores.txt", score_text), ("key.txt", key_text)):
            if text is not None:
                (tmp_path / file_name).write_bytes(text.encode())
                paths.append(tmp_path / file_name)
        exit_code, stdout, stderr = run_cli("metrics", *paths, "--json", "--bootstrap", 0, *flags)
        return json.loads(stdout) if exit_code == 0 else stderr

    return run_metrics


def test_metrics_match_official_asvspoof_packages(run_cli, reference_data_directory):
    with (reference_data_directory / "scores/expected.tsv").open() as file:
        cases = list(csv.DictReader(file, delimiter="\t"))
    assert cases
    for case in cases:
        stem = reference_data_directory / "scores" / case.pop("case")
        expected = {name: float(value) for name, value in case.items()}
        _, stdout, _ = run_cli("metrics", f"{stem}.scores.tsv", f"{stem}.key.tsv", "--json", "--bootstrap", 0)
        report = json.loads(stdout)
        assert {name: report[name] for name in expected} == pytest.approx(expected, abs=1e-9, rel=0)


@pytest.mark.parametrize(
    ("score_text", "key_text"),
    [
        pytest.param(ASVSPOOF5_SCORES, format_rows("S {name} F - 0 - - A17 {label} -"), id="asvspoof5"),
        pytest.param(
            TWO_COLUMN_SCORES,
            format_rows("S {name} alaw ita_tx A07 {label} notrim eval") + "S z - - - spoof notrim hidden",
            id="asvspoof2021-la",
        ),
        pytest.param(
            TWO_COLUMN_SCORES,
            format_rows("S {name} nocodec vcc2018 - {label} notrim eval unknown - - - -"),
            id="asvspoof2021-df",
        ),
        pytest.param(LABELED_SCORES, format_rows("S {name} - A07 {label}"), id="asvspoof2019"),
        pytest.param(LABELED_SCORES, None, id="no-key"),
        pytest.param(TWO_COLUMN_SCORES, format_rows("{name} {label}"), id="two-column-key"),
        pytest.param(
            "sep=,\n" + format_rows('"{name} 1.wav", "{score}",,'),
            format_rows("{name} 1.wav,{label}"),
            id="spreadsheet-csv",
        ),
        pytest.param(
            format_rows("my {name}\t{score}").replace(".", ","),
            "# labels\n" + format_rows("my {name}\t{label}"),
            id="decimal-comma",
        ),
        pytest.param(
            format_rows("{name}\xe9 {score}").replace(".", ","),
            format_rows("{name}e\u0301;{label}"),
            id="unicode-normalization",
        ),
        pytest.param(
            format_rows("{name},{score}"), "path,label\n" + format_rows("flac/{name}.flac,{label}"), id="manifest-key"
        ),
        pytest.param(
            "\ufeffMy system\r\n\r\nScore;File\r\n" + format_rows("{score};{name}\r").replace(".", ","),
            format_rows("S {name} - - {label}"),
            id="bom-crlf-title",
        ),
    ],
)
def test_file_formats_produce_identical_metrics(metrics_runner, score_text, key_text):
    expected = {"eer": 1 / 3, "min_dcf": 1 / 3, "act_dcf": 2.9 / 3, "accuracy": 2 / 3}
    report = metrics_runner(score_text, key_text)
    assert {name: report[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("score_text", "expected_message"),
    [
        (TWO_COLUMN_SCORES.replace("c -1.25\n", ""), "no score for 1 of the 6 trials (c)"),
        (TWO_COLUMN_SCORES + "z 1\n", "does not list (z)"),
        (TWO_COLUMN_SCORES + "b 1\n", "repeats 1 of its trials: b"),
        (TWO_COLUMN_SCORES.replace("0.75", "nan").replace("-2.0", "-inf"), "d has 'nan', e has '-inf'"),
        (ASVSPOOF5_SCORES.replace("0.75", ""), "line 5"),
        (TWO_COLUMN_SCORES + "g\n", "line 7 has 1 fields"),
        (SCORE_HEADER + format_rows("{name}\t1,250"), "thousands or decimals"),
        ("", "no rows"),
    ],
)
def test_error_message_identifies_invalid_score(metrics_runner, score_text, expected_message):
    assert expected_message in metrics_runner(score_text)


def test_numeric_labels_require_label_map(metrics_runner):
    key_text = ASVSPOOF5_KEY.replace("bonafide", "1").replace("spoof", "0")
    assert "--label_map" in metrics_runner(TWO_COLUMN_SCORES, key_text)

    report = metrics_runner(TWO_COLUMN_SCORES, key_text, "--label_map", "1=real,0=fake")
    assert report["eer"] == pytest.approx(1 / 3)

    inverted_report = metrics_runner(TWO_COLUMN_SCORES, key_text, "--label_map", "0=real,1=fake")
    assert "look swapped" in inverted_report["warnings"][0]
    assert "--label_map" in inverted_report["warnings"][0]


def test_single_class_key_reports_recall_and_warning(metrics_runner):
    report = metrics_runner(TWO_COLUMN_SCORES, KEY_HEADER + format_rows("{name}\tFake"))
    assert report["eer"] is None
    assert report["recall_fake"] == 0.5
    assert "Every clip is fake" in report["warnings"][0]


def test_verifier_score_file_and_error_rates_produce_identical_tdcf(metrics_runner, tmp_path):
    asv_scores = {"target": [1, 3, 4, 5], "nontarget": [-2, -1, 0, 2], "spoof": [0, 3]}
    asv_path = tmp_path / "asv.txt"
    with asv_path.open("w") as file:
        for trial_type, scores in asv_scores.items():
            file.writelines(f"x {trial_type} {score}\n" for score in scores)
    key_text = format_rows("S {name} - - {label}")

    file_report = metrics_runner(TWO_COLUMN_SCORES, key_text, "--verifier", asv_path)
    rates_report = metrics_runner(TWO_COLUMN_SCORES, key_text, "--verifier", "0,.25,.5")

    assert file_report["min_tdcf_2021"] == rates_report["min_tdcf_2021"]
    assert file_report["min_tdcf_2021"] == pytest.approx((0.02375 + 0.25 / 3) / 0.27375)


def test_against_prints_paired_test_p_value(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    for file_name, real_mean in (("strong", 3), ("weak", 0.3)):
        with (tmp_path / file_name).open("w") as file:
            for index in range(200):
                label, mean = ("bonafide", real_mean) if index % 2 else ("spoof", 0)
                file.write(f"u{index} - {label} {mean + rng.normal()}\n")

    _, stdout, _ = run_cli("metrics", tmp_path / "strong", "--against", tmp_path / "weak", "--bootstrap", 199)

    eer_line = next(line for line in stdout.splitlines() if line.startswith("EER"))
    assert eer_line.endswith("0.010")  # 2 / (199 + 1), the smallest possible p-value


def test_corrupted_score_file_produces_metrics_or_error_message(metrics_runner):
    rng = np.random.default_rng(0)
    replacements = [*',;"\n\t #-9e.é', "", "\0"]
    for score_text in (ASVSPOOF5_SCORES, LABELED_SCORES) * 60:
        characters = list(score_text)
        characters[rng.integers(len(characters))] = str(rng.choice(replacements))
        output = metrics_runner("".join(characters))
        if isinstance(output, str):
            assert output.startswith("error: ")
        else:
            assert output["n_bonafide"] == output["n_spoof"] == 3


def test_metrics_command_does_not_import_torch_datasets_or_scipy(tmp_path):
    score_path = tmp_path / "scores"
    score_path.write_text(LABELED_SCORES)
    script = "import sys; from allm.cli import main; main(sys.argv[1:]); "
    script += "print({'torch', 'datasets', 'scipy'} & set(sys.modules))"

    process = subprocess.run([sys.executable, "-c", script, "metrics", score_path], capture_output=True, text=True)

    assert "33.33%" in process.stdout
    assert process.stdout.endswith("set()\n")
