import json
import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_two_processes_score_each_clip_once_and_match_single_process(
    run_cli, toy_model_factory, corpus_directory, tmp_path
):
    arguments = ["eval", toy_model_factory(), "--data", corpus_directory, "--split", "train"]
    arguments += ["--conditions", "noise", "--bootstrap", "20"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    log_path = tmp_path / "log"
    python_path = os.pathsep.join([str(tmp_path / "site"), str(TESTS_DIRECTORY)])

    subprocess.run(
        [*launcher, "-m", "allm", *arguments, "--output_dir", tmp_path / "distributed"],
        env=os.environ | {"PYTHONPATH": python_path, "TOY_LOG": str(log_path), "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=300,
    )
    exit_code, _, stderr = run_cli(*arguments, "--output_dir", tmp_path / "single")

    assert exit_code == 0, stderr
    log_entries = [line.split(" ") for line in log_path.read_text().splitlines()]
    assert Counter(rank for rank, _ in log_entries) == {"0": 24, "1": 24}
    clip_counts = Counter(clip_id for _, clip_id in log_entries)
    assert set(clip_counts.values()) == {2}  # once for each of the conditions `clean` and `noise`
    for file_name in ("metrics.json", "toy.scores.tsv", "toy.noise.scores.tsv"):
        assert (tmp_path / "distributed" / file_name).read_text() == (tmp_path / "single" / file_name).read_text()


def test_last_process_writes_results_without_synchronization(
    run_cli, toy_model_factory, corpus_directory, tmp_path, monkeypatch
):
    """The processes run sequentially, and the shard of rank 2 is empty."""
    model_directory = toy_model_factory()
    manifest_path, metrics_path = tmp_path / "manifest.csv", tmp_path / "output/metrics.json"
    manifest_path.write_text(
        f"path,label\n{corpus_directory}/test/real/000.flac,real\n{corpus_directory}/test/fake/000.flac,fake"
    )
    monkeypatch.setenv("WORLD_SIZE", "3")

    for rank, expects_results in (("0", False), ("2", False), ("1", True)):
        monkeypatch.setenv("RANK", rank)
        exit_code, _, stderr = run_cli(
            "eval", model_directory, "--data", manifest_path, "--output_dir", metrics_path.parent
        )
        assert exit_code == 0, stderr
        assert metrics_path.exists() == expects_results

    assert json.loads(metrics_path.read_text())["results"][0]["scored"] == 2
