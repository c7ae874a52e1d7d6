import itertools
import json
import shutil

import pytest
from support.tiny_models import synthesize_speech, write_audio

from allm import AllmError
from allm.recipes import reproduce
from allm.recipes.sweep_config import load_sweep

LABELS = ("bonafide", "spoof") * 2


@pytest.fixture
def corpus_flags(tmp_path):
    """The flags for miniature versions of the four corpora, which are written to `tmp_path` in their real layouts."""
    seeds = itertools.count()

    def write_clip(relative_path, label):
        write_audio(tmp_path / relative_path, synthesize_speech(0.6, next(seeds), fake=label == "spoof"))

    def write_protocol(relative_path, lines):
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines))

    for split, protocol_suffix in (("train", "trn"), ("dev", "trl"), ("eval", "trl")):
        lines = []
        for index, label in enumerate(LABELS):
            utterance_id = f"LA_{split[0].upper()}_{index}"
            write_clip(f"LA/ASVspoof2019_LA_{split}/flac/{utterance_id}.flac", label)
            lines.append(f"S {utterance_id} - - {label}")
        write_protocol(f"LA/ASVspoof2019_LA_cm_protocols/ASVspoof2019.LA.cm.{split}.{protocol_suffix}.txt", lines)

    lines = []
    for index, label in enumerate(LABELS):
        write_clip(f"ASVspoof2021_LA_eval/flac/LA_E_{index}.flac", label)
        lines.append(f"S LA_E_{index} alaw - - {label} notrim eval")
    write_protocol("external/keys/LA/CM/trial_metadata.txt", lines)

    lines = ["file,speaker,label"]
    for index, label in enumerate(LABELS):
        write_clip(f"wild/{index}.wav", label)
        lines.append(f"{index}.wav,A B,{label}")
    write_protocol("wild/meta.csv", lines)

    for language, locales in (("en", ("en_US", "en_UK")), ("de", ("de_DE",))):
        lines = ["path|original_file|language"]
        for locale in locales:
            fake_path = f"fake/{language}/a/{locale}.wav"
            real_path = f"{locale}/by_book/female/ann/book/wavs/1.wav"
            write_clip(f"MLAAD/{fake_path}", "spoof")
            write_clip(f"external/M-AILABS/{real_path}", "bonafide")
            lines.append(f"./{fake_path}|{real_path}|{language}")
        write_protocol(f"MLAAD/fake/{language}/a/meta.csv", lines)

    directory_names = {
        "asvspoof2019": "LA",
        "asvspoof2021": "ASVspoof2021_LA_eval",
        "in_the_wild": "wild",
        "mlaad": "MLAAD",
        "keys": "external",
        "real_data": "external",
        "output_dir": "out",
    }
    return [f"--{option}={tmp_path / name}" for option, name in directory_names.items()]


def test_reproduce_writes_comparison_table_and_resumes(corpus_flags, base_model_factory, tmp_path):
    """Runs three cells: the one without an LLM, and both stages of the paper's best configuration."""
    argv = [*corpus_flags, f"--encoder={base_model_factory('whisper')}", f"--llm={base_model_factory('qwen2')}"]
    argv += ["--max_steps=1", "--dtype=float32", "--pad_whisper=false"]
    output_directory = tmp_path / "out"
    assert reproduce.main([*argv, "--cell=0"]) == 0
    modification_times = {path: path.stat().st_mtime_ns for path in output_directory.glob("*/**/*.json")}
    assert reproduce.main([*argv, "--cell=2"]) == 0
    assert reproduce.main([*argv, "--cell=0"]) == 0
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times

    _, table, notes = (output_directory / "table.md").read_text().split("\n\n")
    headers, _, *table_rows = (line[2:-2].split(" | ") for line in table.splitlines())
    rows = {values[0]: dict(zip(headers, values, strict=True)) for values in table_rows}
    assert [row["scored"] for row in rows.values()].count("16 of 16") == 3  # excludes MLAAD's German clips
    assert reproduce.PUBLISHED.keys() <= rows.keys()
    best_row = rows["Whisper, LoRA, openSMILE"]
    metrics_path = output_directory / "whisper-lora-opensmile/eval/mlaad/metrics.json"
    (result,) = json.loads(metrics_path.read_text())["results"]
    assert best_row["MLAAD"].split()[0] == f"{100 * result['macro_f1']:.1f}"
    assert best_row["MLAAD, paper"] == "91.17"
    assert "In-the-Wild test has 4 of 31,779 clips" in notes
    assert r"--max\_steps=1" in notes


def test_override_models_replaces_only_matching_model():
    model_overrides = {model_id: option for option, model_id in reproduce.PAPER_MODELS.items()}
    root_runs = [reproduce._override_models(chain[0], model_overrides) for chain in load_sweep("paper-grounding")]
    expected_pairs = {("encoder", "none"), ("encoder", "llm"), ("xls_r", "llm"), ("encoder", "omni")}
    assert {(run.options["encoder"], run.options["llm"]) for run in root_runs} == expected_pairs


def test_reproduce_validates_all_corpora_before_training(corpus_flags, tmp_path):
    (tmp_path / "LA/ASVspoof2019_LA_eval/flac/LA_E_3.flac").unlink()
    (tmp_path / "wild/1.wav").write_text("version https://git-lfs.github.com/spec/v1")
    shutil.rmtree(tmp_path / "external/M-AILABS/en_UK")
    with pytest.raises(AllmError) as error_info:
        reproduce.main([*corpus_flags, f"--asvspoof2021={tmp_path / 'LA'}"])
    error_lines = str(error_info.value).splitlines()[1:]
    expected_messages = ("1 of the 4 files", "not ASVspoof 2021 LA", "1.wav cannot be read", "en_UK of M-AILABS")
    for line, expected_message in zip(error_lines, expected_messages, strict=True):
        assert expected_message in line
    assert not (tmp_path / "out").exists()
