"""Runs the documentation's examples on tiny models and synthetic audio.

bash runs each `sh` block, so loops, pipes and quoting behave as they do for a user. It forwards allm's commands to this
process, which avoids importing torch for each. A launcher's options are parsed, and its script runs as one process.
"""

import argparse
import io
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
from accelerate.commands.launch import launch_command_parser
from support.tiny_models import synthesize_speech, train_classifier, write_audio, write_labeled_dataset
from torch.distributed.run import get_args_parser

from allm import cli
from allm.app.server import AppServer, get_socket_url
from allm.baselines.enf.simulation import simulate_recording

ROOT = Path(__file__).parents[2]

# The paths that examples may use. A Hub id becomes a local directory, which takes precedence over the Hub.
MODEL_PATHS = ("runs/mine", "runs/cpu", "runs/probe", "runs/cnn-lstm", "runs/enf", "runs/a", "runs/b")
DATA_PATHS = ("my-recordings", "other-recordings", "interviews", "SPEECH", "LA", "release_in_the_wild")
DATA_PATHS += tuple(f"corpora/{name}" for name in ("deepspeak", "audeter", "asvspoof-deepspeak", "asvspoof", "mlaad"))
CLIP_SECONDS = {"call.mp3": 2, "call.m4a": 2, "clip.wav": 1}
HUM_SEEDS = {"interview.wav": 3, "mains.wav": 3} | {f"untouched-recordings/{seed}.wav": seed for seed in range(3, 9)}
TINY_MODEL_BY_HUB_ID = {
    "facebook/wav2vec2-base-960h": "wav2vec2",
    "facebook/wav2vec2-xls-r-300m": "wav2vec2",
    "openai/whisper-tiny": "whisper",
    "openai/whisper-large-v3": "whisper",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "qwen2",
    "Qwen/Qwen2.5-0.5B-Instruct": "qwen2",
}
ARGUMENT_SUBSTITUTIONS = {"microsoft/msclap": "openai/whisper-tiny"}

# Flags that are appended to shorten a run.
TRAINING_FLAGS_BY_DETECTOR = {
    "allm": "--max_steps 1 --augment none --writer_steps 0 --dtype float32 --pad_whisper false"
    " --dataloader_num_workers 0",
    "coherence": "--window_seconds 0.5 --selection none",
    "enf": "--max_steps 1 --clips 16",
}
DEMO_SUBSET_FLAGS = "--filter language=it --filter generator=recording,world --max_seconds 1"
SWEEP_FLAGS = "--cell 0 --max_steps 1 --dtype float32"

PARSE_ONLY_PATTERNS = (
    r"(uv )?pip ",  # would change this environment
    r"make ",  # would install, and run these tests
    r"python -m allm\.eval\.bench",  # takes minutes
    r"python recipes/enf_results\.py",  # takes minutes, on recordings that are not distributed
    r"python recipes/grpo\.py",  # needs a chat adapter; tests/chat runs it
    r"python recipes/reproduce\.py",  # needs four corpora; tests/recipes runs it on copies of their layouts
)
SHELL_PRELUDE = r"""
set -euo pipefail
forward_command() {
  echo "$(printf '%q ' "$@")" >&$REQUEST_FD
  read -r exit_code SERVER_ADDRESS <&$RESPONSE_FD
  [[ $exit_code == 0 ]] || exit 1
}
for name in allm accelerate torchrun pip uv make; do eval "$name() { forward_command $name \"\$@\"; }"; done
python() { if [[ $1 == -c ]]; then "$PYTHON" "$@"; else forward_command python "$@"; fi; }
source() { [[ $1 == .venv/bin/activate ]]; }
curl() { command curl --silent --show-error --fail --noproxy '*' --connect-to "::$SERVER_ADDRESS" "$@"; }
"""


class ArgumentsParsed(BaseException):
    """Stops a command after argument parsing. Its argument is the list of unknown options."""


def create_workspace(root, base_model_factory, model_directory):
    """Fill `root` with every file and directory that the examples assume."""
    for index, (split, count) in enumerate({"train": 6, "validation": 5, "test": 2}.items()):
        write_labeled_dataset(root / "speech" / split, count, count, seed=100 * index)
    symlink_targets = {"recipes": ROOT / "recipes"}
    symlink_targets |= dict.fromkeys(DATA_PATHS, root / "speech")
    symlink_targets |= dict.fromkeys(MODEL_PATHS, model_directory)
    symlink_targets |= {hub_id: base_model_factory(name) for hub_id, name in TINY_MODEL_BY_HUB_ID.items()}
    for path, target in symlink_targets.items():
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).symlink_to(target)
    for path, seconds in CLIP_SECONDS.items():
        write_audio(root / path, synthesize_speech(seconds))
    for path, seed in HUM_SEEDS.items():
        hum, _ = simulate_recording(40, np.random.default_rng(seed))
        write_audio(root / path, hum / abs(hum).max(), 1000)
    (root / "scores.txt").write_text("a 2.5\nb 0.1\nc 0.4\nd -3\n")
    (root / "key.txt").write_text("a bonafide\nb bonafide\nc spoof\nd spoof\n")
    train_classifier(root / "OWNER/NAME")
    return root


class ExampleRunner(ExitStack):
    """Runs examples in the working directory. A server runs until the next one starts or the context exits."""

    server_address = ""

    def run_python(self, code):
        exec(code, {"__name__": "example"})

    def run_shell(self, script):
        request_read_fd, request_write_fd = os.pipe()
        response_read_fd, response_write_fd = os.pipe()
        child_fds = (request_write_fd, response_read_fd)
        environment = os.environ | {
            "REQUEST_FD": str(request_write_fd),
            "RESPONSE_FD": str(response_read_fd),
            "PYTHON": sys.executable,
            "SERVER_ADDRESS": self.server_address,
        }
        with (
            subprocess.Popen(["bash", "-c", SHELL_PRELUDE + script], env=environment, pass_fds=child_fds) as bash,
            os.fdopen(request_read_fd) as requests,
            os.fdopen(response_write_fd, "w", buffering=1) as responses,
        ):
            for fd in child_fds:
                os.close(fd)
            for line in requests:
                print("$", line, end="")
                exit_code = self.run_command(shlex.split(line))
                print(exit_code, self.server_address, file=responses)
        assert bash.returncode == 0, script

    def run_command(self, argv):
        argv = [ARGUMENT_SUBSTITUTIONS.get(argument, argument) for argument in argv]
        if any(re.match(pattern, " ".join(argv)) for pattern in PARSE_ONLY_PATTERNS):
            return validate_command(argv)
        clear_output_directory(Path(get_option_value("--output_dir", argv, "runs/allm")))
        module_name, *arguments = strip_launcher(argv)
        if module_name.endswith("lora") or arguments[0] == "train":
            detector_type = get_option_value("--detector", arguments, "allm")
            arguments += TRAINING_FLAGS_BY_DETECTOR.get(detector_type, "--max_steps 1").split()
            if "--chat_only" in arguments:
                arguments += ["--writer_steps", "1"]
            if "--data" not in arguments and detector_type != "enf":
                arguments += DEMO_SUBSET_FLAGS.split()
        elif module_name.endswith("sweep"):
            arguments += SWEEP_FLAGS.split()
        elif arguments[0] == "serve":
            return self.start_server(arguments)
        return run_module(module_name, arguments)

    def start_server(self, arguments):
        """Start `allm serve` on loopback and a free port, whichever address the example gives."""
        self.close()
        startup, original_run = Future(), AppServer.run

        def run_and_report_address(server, sockets):
            startup.set_result((server, get_socket_url(sockets[0])))
            original_run(server, sockets)

        executor = self.enter_context(ThreadPoolExecutor(1))
        with patch.object(AppServer, "run", run_and_report_address), patch.object(signal, "signal"):
            job = executor.submit(cli.main, [*arguments, "--host", "127.0.0.1", "--port", "0"])
            job.add_done_callback(lambda job: startup.done() or startup.set_exception(job.exception()))
            server, url = startup.result()
        self.callback(setattr, server, "should_exit", True)
        self.server_address = url.removeprefix("http://")
        return 0


def get_option_value(option, argv, default):
    return argv[argv.index(option) + 1] if option in argv else default


def clear_output_directory(output_directory):
    """Remove what an earlier example left, since examples reuse directory names."""
    if output_directory.is_symlink():
        output_directory.unlink()
    assert Path.cwd() in output_directory.resolve().parents, "An example must write below the working directory."
    shutil.rmtree(output_directory, ignore_errors=True)


def strip_launcher(argv):
    """Return the module or script that `argv` runs, followed by its arguments."""
    if argv[0] in ("accelerate", "torchrun"):
        if argv[0] == "accelerate":
            launcher_args = launch_command_parser().parse_args(argv[2:])
        else:
            launcher_args = get_args_parser().parse_args(argv[1:])
        assert Path(vars(launcher_args).get("config_file") or ".").exists()
        argv = [launcher_args.training_script, *launcher_args.training_script_args]
    elif argv[0] == "python":
        argv = argv[2:] if argv[1] == "-m" else argv[1:]
    return [re.sub(r"^recipes/(\w+)\.py$", r"allm.recipes.\1", argv[0]).removesuffix(".py"), *argv[1:]]


def run_module(module_name, arguments):
    """Run a module as `python -m` does, with one question on stdin, and return its exit code."""
    stdin = io.TextIOWrapper(io.BytesIO(b"Why?\n"))
    search_path = [*sys.path, str(Path.cwd())]
    with patch.multiple(sys, argv=[module_name, *arguments], stdin=stdin, path=search_path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* found in sys.modules")
        try:
            runpy.run_module(module_name, run_name="__main__")
        except SystemExit as system_exit:
            return system_exit.code or 0
    return 0


def validate_command(argv):
    """Check a command's arguments without running it, and return 0 if they are valid."""
    program, *arguments = argv
    if program == "make":
        return subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, stdout=subprocess.DEVNULL).returncode
    if program in ("pip", "uv"):
        return validate_pip_arguments(arguments)
    original_parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *args, **kwargs):
        raise ArgumentsParsed(original_parse(parser, *args, **kwargs)[1])

    module_name, *arguments = strip_launcher(argv)
    try:
        with patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop):
            return run_module(module_name, arguments) or 1
    except ArgumentsParsed as parsed:
        return len(parsed.args[0])


def validate_pip_arguments(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(",".join(re.findall(r"\[(.*?)\]", " ".join(arguments))).split(",")) - {""}
    # The name `allm` on PyPI does not belong to this project.
    installs_from_pypi = any(re.fullmatch(r"allm(\[.*\])?", argument) for argument in arguments)
    return int(installs_from_pypi or not extras <= project["optional-dependencies"].keys())
