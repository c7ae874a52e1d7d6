import pytest

from allm import AllmError
from allm.recipes import CONFIG_DIRECTORY
from allm.recipes.sweep_config import SWEEP_DIRECTORY, load_sweep
from allm.training.arguments import parse_training_arguments


def parse_run_config(run, *user_argv):
    return parse_training_arguments(run.build_argv(list(user_argv)), CONFIG_DIRECTORY)


def test_user_flag_replaces_list_valued_grid_option(tmp_path):
    (tmp_path / "grid.yaml").write_text("grid: {encoder: [a/b, [a/b, c/d]]}")
    _, (run,) = load_sweep(str(tmp_path / "grid.yaml"))
    assert run.name == "encoder=a/b c/d"
    assert parse_run_config(run).options.encoder == ["a/b", "c/d"]
    assert parse_run_config(run, "--encoder=e/f").options.encoder == ["e/f"]


@pytest.mark.parametrize("sweep_name", sorted(path.stem for path in SWEEP_DIRECTORY.glob("*.yaml")))
def test_builtin_sweep_has_valid_distinct_runs(sweep_name):
    runs = [run for chain in load_sweep(sweep_name) for run in chain]
    distinct_configs = {(repr(parse_run_config(run).values), run.parent_directory_name) for run in runs}
    assert len(distinct_configs) == len(runs) > 1


@pytest.mark.parametrize(
    ("yaml_text", "expected_message"),
    [
        ("gird: {seed: [1]}", "nothing else"),
        ("grid: {augment: [[], [mp3]]}", "write none"),
        ("cells: {'?': {seed: 1}}", "cannot be converted to a directory name"),
        ("grid: {seed: 1}", "needs a list"),
        ("grid: {seed: [1, 1]}", "same directory"),
        ("cells: {a: {seed: 1}, a: {seed: 2}}", "sets a twice"),
        ("{grid: {seed: [1]}, cells: {a: {seed: 2}}}", "not in grid"),
    ],
)
def test_load_sweep_rejects_invalid_file(yaml_text, expected_message, tmp_path):
    (tmp_path / "grid.yaml").write_text(yaml_text)
    with pytest.raises(AllmError, match=expected_message):
        load_sweep(str(tmp_path / "grid.yaml"))
