import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.tiny_models import synthesize_speech, write_audio

import allm
from allm.baselines.enf.detector import EDITS_ONLY_WARNING, INTERMITTENT_HUM_WARNING, EnfDetector
from allm.data.options import DataOptions

DELETED_SAMPLES = 1403  # at 1 kHz: 70.15 cycles of 50 Hz


@pytest.fixture(scope="module")
def detector(enf_model_directory):
    return allm.load(enf_model_directory)


@pytest.fixture(scope="module")
def recording_directory(hum_factory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rooms")
    for seed in range(5):
        waveform, _ = hum_factory(40, nominal_hz=60 if seed % 2 else 50, seed=seed)
        write_audio(directory / f"{seed}.wav", waveform, 1000)
    return directory


def delete_samples(waveform, start, sample_count=DELETED_SAMPLES):
    return np.delete(waveform, slice(start, start + sample_count))


@pytest.mark.parametrize(
    ("edit_type", "sample_ranges", "expected_seconds"),
    [
        ("none", [(0, 10_000)], []),
        ("deletion", [(0, 4000), (4000 + DELETED_SAMPLES, 11_403)], [4]),
        ("insertion", [(0, 3000), (20_004, 21_807), (3000, 8200)], [3, 4.8]),
        ("replacement", [(0, 2000), (5406, 7009), (3303, 5406), (2000, 3303), (7009, 10_000)], [2, 3.6, 5.7, 7]),
    ],
)
def test_detect_classifies_and_localizes_edit(detector, hum_factory, edit_type, sample_ranges, expected_seconds):
    waveform, _ = hum_factory(40)
    result = detector.detect((np.concatenate([waveform[start:end] for start, end in sample_ranges]), 1000))
    assert (result.tampering, result.verdict) == (edit_type, "fake" if expected_seconds else "real")
    assert result.edits == pytest.approx(expected_seconds, abs=0.3)


def test_detect_finds_all_edits_in_long_recording_without_false_alarms(detector, hum_factory):
    waveform, _ = hum_factory(600, seed=3)
    assert detector.detect((waveform, 1000)).tampering == "none"
    edit_seconds = [31, 150, 290, 433, 580]
    for seconds in edit_seconds:
        waveform = delete_samples(waveform, 1000 * seconds)
    assert detector.detect((waveform, 1000)).edits == pytest.approx(edit_seconds, abs=0.5)


def test_simulated_model_uses_length_penalty_of_real_rooms(detector):
    assert detector.network.compute_length_penalty(300_000) == pytest.approx(2 * np.log(30))


def test_every_result_states_that_it_is_about_editing(detector, hum_factory):
    waveform, _ = hum_factory(20)
    results = detector.detect([(waveform, 1000), (delete_samples(waveform, 8000), 1000), (0 * waveform, 1000)])
    assert [result.verdict for result in results] == ["real", "fake", "undetermined"]
    assert all(EDITS_ONLY_WARNING in result.warnings for result in results)


def test_detect_per_channel_explains_edited_channel(detector, hum_factory, tmp_path):
    waveform, _ = hum_factory(25)
    stereo = np.stack([waveform[:20_000], delete_samples(waveform, 8000)[:20_000]])
    result = detector.detect((stereo, 1000), explain=True, plots=tmp_path, per_channel=True)
    assert [channel.tampering for channel in result.channels] == ["none", "deletion"]
    assert (result.channel, result.edits, len(result.evidence)) == (1, pytest.approx([8], abs=0.3), 1)
    assert len({channel.plot for channel in result.channels}) == 2


def test_detect_scores_are_independent_of_batch(detector, hum_factory):
    durations_seconds = [5, 10, 7.33, 10.1, 23.57, 10]
    inputs = [(hum_factory(seconds, seed=seed)[0], 1000) for seed, seconds in enumerate(durations_seconds)]
    batched_scores = [result.score for result in detector.detect(inputs)]
    assert batched_scores == pytest.approx([detector.detect(audio).score for audio in inputs], abs=0.02)


def test_detect_returns_no_score_but_all_keys_for_unscorable_input(detector, hum_factory):
    noise = np.random.default_rng(0).standard_normal(20_000).astype(np.float32)
    inputs = [(noise, 1000), (0 * noise, 1000), (synthesize_speech(8), 16_000), (hum_factory(3)[0], 1000), b"not audio"]
    rows = [result.to_dict() for result in detector.detect(inputs)]
    assert [row["verdict"] for row in rows] == ["undetermined"] * 4 + [None]
    assert [row["reason"].partition(":")[0] for row in rows[:4]] == ["no hum"] * 3 + ["too short"]
    assert all((row["tampering"], row["edits"], row["score"]) == (None, [], None) for row in rows)


def test_detect_warns_of_intermittent_hum(detector, hum_factory):
    with_hum, _ = hum_factory(90)
    without_hum, _ = hum_factory(30, amplitudes=(0,))
    assert INTERMITTENT_HUM_WARNING in detector.detect((np.concatenate([with_hum, without_hum]), 1000)).warnings
    assert INTERMITTENT_HUM_WARNING not in detector.detect((with_hum, 1000)).warnings


def test_detect_command_prints_edit_verdicts_and_preserves_existing_plots(
    enf_model_directory, hum_factory, run_cli, tmp_path
):
    waveform, _ = hum_factory(20, sampling_rate=8000)
    unedited_path = write_audio(tmp_path / "unedited.flac", waveform, 8000)
    edited_path = write_audio(tmp_path / "cut $_$.flac", delete_samples(waveform, 80_000, 8 * DELETED_SAMPLES), 8000)
    existing_plot_path = tmp_path / "unedited.phase.png"
    existing_plot_path.write_text("existing")
    flags = ["--explain", "--plot_dir", tmp_path]

    exit_code, stdout, _ = run_cli("detect", enf_model_directory, unedited_path, edited_path, *flags)
    assert exit_code == 0
    assert "no edit found" in stdout
    assert "a deletion, at 0:" in stdout
    assert existing_plot_path.read_text() == "existing"

    _, stdout, _ = run_cli("detect", enf_model_directory, edited_path, *flags, "--json")
    row = json.loads(stdout)
    assert Path(row["plot"]).read_bytes().startswith(b"\x89PNG")
    assert row["evidence"][0]["value"] == pytest.approx(2 * 0.15 * 360, abs=30)


def test_iter_trials_is_balanced_seeded_and_independent_of_other_rows(detector, recording_directory):
    rows = EnfDetector.load_dataset(DataOptions([str(recording_directory)]))["all"]

    def collect_trials(selected_rows, seed):
        trials = detector.iter_trials(selected_rows, seed)
        return {(trial.id, trial.category, trial.audio.read(1000).tobytes()) for trial in trials}

    all_trials = collect_trials(rows, 0)
    assert list(Counter(category for _, category, _ in all_trials).values()) == [20] * 4
    assert collect_trials(rows.select([3]), 0) <= all_trials
    assert not collect_trials(rows.select([3]), 1) & all_trials


def test_eval_generates_edited_clips(enf_model_directory, recording_directory, run_cli, tmp_path):
    exit_code, stdout, _ = run_cli("eval", enf_model_directory, "--data", recording_directory, "--output_dir", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())["results"][0]
    assert (exit_code, metrics["clips"]) == (0, 80)
    assert metrics["accuracy"] > 0.9
    assert "replacement" in stdout


def test_paper_method_trains_on_manifest_rows_with_hum(hum_factory, run_cli, tmp_path):
    amplitudes = (0.3, 0.1, 0.1)
    manifest_lines = ["file,split,has_hum"]
    for seed in range(6):
        # Files 0 and 1 have no hum, but the manifest marks only file 0.
        waveform, _ = hum_factory(60, seed=seed, amplitudes=amplitudes if seed > 1 else (0,))
        write_audio(tmp_path / f"{seed}.wav", waveform, 1000)
        manifest_lines.append(f"{seed}.wav,{'validation' if seed == 5 else 'train'},{int(seed > 0)}")
    (tmp_path / "list.csv").write_text("\n".join(manifest_lines) + "\n")
    flags = ["--data", tmp_path / "list.csv", "--output_dir", tmp_path / "model", "--clips", 800, "--denoise", "vmd"]
    exit_code, _, stderr = run_cli("train", "--config", "enf-paper", *flags, "--num_train_epochs", 8)
    assert exit_code == 0
    assert "without hum: 0.wav" in stderr
    assert "excludes 1.wav" in stderr

    waveform, _ = hum_factory(40, seed=9, amplitudes=amplitudes)
    inputs = [(waveform, 1000), (delete_samples(waveform, 17_000, 1406), 1000)]
    unedited, edited = allm.load(tmp_path / "model").detect(inputs)
    assert (unedited.verdict, edited.verdict) == ("real", "fake")
    assert edited.edits == pytest.approx([17], abs=0.7)


def test_train_rejects_data_without_hum(run_cli, tmp_path):
    for seed in range(4):
        write_audio(tmp_path / f"data/{seed}.wav", synthesize_speech(15, seed, sampling_rate=8000), 8000)
    flags = ["--data", tmp_path / "data", "--output_dir", tmp_path / "model", "--clips", 8]
    exit_code, _, stderr = run_cli("train", "--detector", "enf", *flags)
    assert exit_code == 2
    assert "No train recording has mains hum" in stderr
