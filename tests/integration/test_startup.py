"""The modules that each command imports, which determine its start-up time. `make bench` measures the times."""

import json
import subprocess
import sys

import pytest
from support.tiny_models import synthesize_speech, write_audio

SLOW_MODULES = {"torch", "transformers", "datasets", "peft", "pandas", "sklearn", "matplotlib", "opensmile"}
LIST_MODULES_SCRIPT = """
import json, sys, allm
if sys.argv[1:]:
    from allm.cli import main
    try:
        exit_code = main(sys.argv[1:])
    except SystemExit as system_exit:
        exit_code = system_exit.code
    assert not exit_code
print(json.dumps(list(sys.modules)))
"""


def get_imported_modules(*arguments):
    stdout = subprocess.check_output([sys.executable, "-c", LIST_MODULES_SCRIPT, *map(str, arguments)], text=True)
    return set(json.loads(stdout.splitlines()[-1]))


@pytest.mark.parametrize("arguments", [[], ["--help"]], ids=str)
def test_import_and_help_load_no_slow_module(arguments):
    assert not get_imported_modules(*arguments) & {*SLOW_MODULES, "numpy", "rich", "tqdm"}


def test_detect_loads_no_training_module(model_directory, tmp_path):
    audio_path = write_audio(tmp_path / "clip.wav", synthesize_speech())
    modules = get_imported_modules("detect", model_directory, audio_path)
    assert not modules & {"datasets", "peft", "matplotlib", "transformers.trainer"}
