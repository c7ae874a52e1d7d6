import json

import pytest

from allm import AllmError
from allm.recipes import sweep

SWEEP_YAML = """
settings: {grounding: none, max_steps: 2}
grid: {artefacts: [yes, no]}
cells:
  frozen: {llm_mode: frozen}
  a|b: {init_from: frozen}
"""


def test_sweep_runs_selected_cell_and_skips_finished_cells(training_flags_factory, tmp_path, capsys):
    (tmp_path / "grid.yaml").write_text(SWEEP_YAML)
    output_directory = tmp_path / "out"
    table_path = output_directory / "table.md"
    argv = [str(tmp_path / "grid.yaml"), *training_flags_factory(output_directory)]

    assert sweep.main([*argv, "--cell", "1"]) == 0
    modification_times = {path: path.stat().st_mtime_ns for path in output_directory.glob("*/**/*.json")}
    directory_names = sorted(path.name for path in output_directory.glob("*/"))
    assert directory_names == ["artefacts=false-a-b", "artefacts=false-frozen"]
    assert table_path.read_text().count("10 of 10") == 2

    assert sweep.main(argv) == 0
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    assert table_path.read_text().count("10 of 10") == 4
    assert r"| artefacts=True, a\|b |" in table_path.read_text()
    assert "macro-F1" in capsys.readouterr().out

    assert sweep.main([*argv, "--cell", "0", "--seed", "7"]) == 1  # these runs finished with a different seed
    assert table_path.read_text().count("10 of 10") == 2


@pytest.fixture
def probe_sweep_argv(corpus_directory, tmp_path):
    (tmp_path / "grid.yaml").write_text("cells: {probe: {detector: probe, encoder: none}}")
    return [str(tmp_path / "grid.yaml"), "--data", str(corpus_directory), "--output_dir", str(tmp_path / "out")]


def test_sweep_rejects_unknown_condition_before_training(probe_sweep_argv, tmp_path):
    with pytest.raises(AllmError, match="condition 'mp4'"):
        sweep.main([*probe_sweep_argv, "--conditions", "mp4"])
    assert not (tmp_path / "out").exists()


def test_sweep_reports_each_condition_with_intervals(probe_sweep_argv, tmp_path):
    assert sweep.main([*probe_sweep_argv, "--conditions", "noise"]) == 0
    _, table = (tmp_path / "out/table.md").read_text().split("\n\n")
    headers, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    results = json.loads((tmp_path / "out/probe/eval/metrics.json").read_text())["results"]
    assert [row[:2] for row in rows] == [["probe", "clean"], ["probe", "noise"]]
    for row, result in zip(rows, results, strict=True):
        lower_bound, upper_bound = result["intervals"]["cllr"]
        assert row[headers.index("Cllr")] == f"{result['cllr']:.2f} ({lower_bound:.2f}-{upper_bound:.2f})"
