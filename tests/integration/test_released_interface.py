"""Every import path, flag and JSON key in the released documentation must still exist."""

import json
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from support.docs_runner import run_module

from allm.data.options import DEMO_DIRECTORY

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
MODEL_DIRECTORY = FIXTURE_DIRECTORY / "format-1"
INTERFACE = yaml.safe_load((FIXTURE_DIRECTORY / "released/interface.yaml").read_text())


def collect_key_paths(value, prefix=""):
    """Return the dotted paths of all keys in a JSON value. List indices are not part of a path."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= collect_key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            paths |= {prefix + key} | collect_key_paths(item, f"{prefix}{key}.")
    return paths


@pytest.mark.parametrize("module_name", INTERFACE["python"])
def test_released_python_names_resolve(module_name):
    module = import_module(module_name)
    for attribute_path in INTERFACE["python"][module_name]:
        attrgetter(attribute_path)(module)  # raises AttributeError


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_released_flags_are_in_help(command, capsys):
    module_name, *arguments = command.split()
    assert run_module(module_name, [*arguments, "--help"]) == 0
    offered_flags = set(re.findall(r"--(\w+)", capsys.readouterr().out))
    assert set(INTERFACE["flags"][command]) - offered_flags == set()


@pytest.mark.parametrize("model_name", INTERFACE["detect_keys"])
def test_detect_prints_released_keys(model_name, run_cli, tmp_path):
    flags = ["--json", "--explain", "--per_channel", "--plot_dir", tmp_path]
    _, stdout, _ = run_cli("detect", MODEL_DIRECTORY / model_name, DEMO_DIRECTORY / "test/real-001.opus", *flags)
    assert set(INTERFACE["detect_keys"][model_name]) - collect_key_paths(json.loads(stdout)) == set()


def test_eval_writes_released_keys(run_cli, corpus_directory, tmp_path):
    flags = ["--data", corpus_directory, "--output_dir", tmp_path, "--explain", "--verifier", "asvspoof2019"]
    run_cli("eval", MODEL_DIRECTORY / "audio-llm-rationales", *flags)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert set(INTERFACE["eval_keys"]) - collect_key_paths(metrics) == set()
