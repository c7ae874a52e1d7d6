"""Process-wide settings are applied by entry points, and never by library calls."""

import gc
import json
import os
import subprocess
import sys

import pytest
from support.tiny_models import synthesize_speech, write_audio

from allm.utils.runtime import GC_THRESHOLD, KERNEL_CACHE_VARIABLES, pause_garbage_collection

# Third-party libraries change some settings when they are imported, so each change is attributed to its caller.
LIBRARY_CALL_SCRIPT = """
import ctypes, gc, json, logging, os, sys, warnings
import accelerate.utils.other, torch

calls_from_allm = []

def record_calls(owner, name):
    original = getattr(owner, name)

    def call_original(*args, **kwargs):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("collections.abc", "os"):  # as in os.environ.setdefault
            frame = frame.f_back
        if frame.f_globals["__name__"].partition(".")[0] == "allm":
            calls_from_allm.append(f"{frame.f_globals['__name__']} calls {name}")
        return original(*args, **kwargs)

    setattr(owner, name, call_original)

for name in ("enable", "disable", "freeze", "unfreeze", "set_threshold"):
    record_calls(gc, name)
for name in ("__setitem__", "__delitem__"):
    record_calls(type(os.environ), name)
for name in ("filterwarnings", "simplefilter"):
    record_calls(warnings, name)
record_calls(ctypes, "CDLL")

def get_process_state():
    return {
        "gc": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()],
        "thread_count": torch.get_num_threads(),
        "accelerate": id(accelerate.utils.other.is_deepspeed_available),
        "log_levels": [logging.getLogger().level, logging.getLogger("allm").level],
    }

before = get_process_state()
import allm, allm.hf
assert allm.load(sys.argv[1]).detect(sys.argv[2], explain=True).score is not None
assert "allm.utils.runtime" not in sys.modules
print(json.dumps([before, get_process_state(), calls_from_allm]))
"""
ENTRY_POINT_SCRIPT = """
import gc, json, logging, os, sys
from allm.utils.entrypoint import enter_cli_context
from allm.utils.runtime import KERNEL_CACHE_VARIABLES, configure_training_process

def get_cache_capacities():
    return [os.environ.get(name) for name in KERNEL_CACHE_VARIABLES]

with enter_cli_context():
    state = {"gc_threshold": gc.get_threshold()[0], "inference_capacities": get_cache_capacities()}
    import accelerate.utils.other
    configure_training_process(process_index=1)
    state["training_capacities"] = get_cache_capacities()
    state["log_level"] = logging.getLevelName(logging.getLogger("allm").level)
    state["is_deepspeed_available"] = accelerate.utils.other.is_deepspeed_available()
    print(json.dumps(state))
"""


def run_json_script(script, *arguments, **variables):
    """Run `script` with the environment `variables`, and parse the last line of its stdout."""
    environment = {name: value for name, value in os.environ.items() if name not in KERNEL_CACHE_VARIABLES}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    stdout = subprocess.check_output(command, text=True, env=environment | variables)
    return json.loads(stdout.splitlines()[-1])


def test_library_calls_preserve_process_settings(model_directory, tmp_path):
    audio_path = write_audio(tmp_path / "clip.wav", synthesize_speech())
    state_before, state_after, calls_from_allm = run_json_script(LIBRARY_CALL_SCRIPT, model_directory, audio_path)
    assert state_after == state_before
    assert calls_from_allm == []


def test_entry_point_applies_settings_and_preserves_user_variables():
    assert run_json_script(ENTRY_POINT_SCRIPT, LRU_CACHE_CAPACITY="7") == {
        "gc_threshold": GC_THRESHOLD,
        "inference_capacities": ["7", "64"],
        "training_capacities": ["7", None],
        "log_level": "ERROR",
        "is_deepspeed_available": False,
    }


@pytest.mark.parametrize("is_enabled", [True, False])
def test_pause_garbage_collection_restores_state_after_exception(is_enabled):
    had_frozen_objects = bool(gc.get_freeze_count())
    if not is_enabled:
        gc.disable()
    try:
        with pytest.raises(ValueError), pause_garbage_collection():
            assert not gc.isenabled()
            raise ValueError
        assert (gc.isenabled(), bool(gc.get_freeze_count())) == (is_enabled, had_frozen_objects)
    finally:
        gc.enable()
