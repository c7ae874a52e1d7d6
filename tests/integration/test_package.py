"""The built wheel, run offline in another directory with only its declared dependencies and without openSMILE."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
import requests
from huggingface_hub import snapshot_download
from packaging.requirements import Requirement

PROJECT_ROOT = Path(__file__).parents[2]
PACKAGE_DIRECTORIES = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
EXIT_CODE_PREFIX = "exit code: "
COMMAND_LOOP_SCRIPT = f"""
import json, sys, traceback
from allm.cli import main
for line in sys.stdin:
    try:
        exit_code = main(json.loads(line))
    except SystemExit as system_exit:
        exit_code = system_exit.code or 0
    except Exception:
        exit_code = traceback.format_exc()
    print("\\n{EXIT_CODE_PREFIX}" + json.dumps(exit_code), flush=True)
"""
AUDIO_PATH = PROJECT_ROOT / "allm/data/demo/test/fake-001.opus"
DEMO_SUBSET_FLAGS = ["--filter", "language=it", "--filter", "generator=recording,world"]


def build_distribution(distribution_type, source_directory):
    code = f"from setuptools import build_meta; build_meta.build_{distribution_type}('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=source_directory, check=True, capture_output=True)
    return next((source_directory / "dist").iterdir())


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    """A wheel that is built from the sdist, so that it lacks any file which either of them omits."""
    build_directory = tmp_path_factory.mktemp("wheel")
    for name in PACKAGE_DIRECTORIES.values():
        shutil.copytree(PROJECT_ROOT / name, build_directory / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT_ROOT / name, build_directory)
    with tarfile.open(build_distribution("sdist", build_directory)) as sdist:
        sdist.extractall(build_directory / "unpacked", filter="data")
    return build_distribution("wheel", next((build_directory / "unpacked").iterdir()))


def is_required(requirement, extras):
    return not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))


def link_dependencies(package, extras, site_directory, visited):
    """Symlink the transitive dependencies of `package[extras]`, except openSMILE, into `site_directory`."""
    for requirement in map(Requirement, package.requires or ()):
        key = (requirement.name, *requirement.extras)
        if key in visited or requirement.name == "opensmile" or not is_required(requirement, extras):
            continue
        visited.add(key)
        dependency = distribution(requirement.name)
        top_level_names = {line.split(",")[0].split("/")[0] for line in dependency.read_text("RECORD").splitlines()}
        for name in top_level_names:
            if not (site_directory / name).exists():
                (site_directory / name).symlink_to(dependency.locate_file(name))
        link_dependencies(dependency, requirement.extras, site_directory, visited)


@pytest.fixture(scope="module")
def run_installed_cli(wheel_path, tmp_path_factory):
    """A function that runs `allm ARGUMENTS` from the wheel, and returns its exit code and output.

    All calls share one subprocess, since imports take most of the time.
    """
    site_directory = tmp_path_factory.mktemp("site")
    shutil.unpack_archive(wheel_path, site_directory, "zip")
    package = PathDistribution(next(site_directory.glob("allm-*.dist-info")))
    link_dependencies(package, ["serve"], site_directory, set())
    working_directory = tmp_path_factory.mktemp("cwd")
    for name in PACKAGE_DIRECTORIES.values():
        if name != "allm":
            (working_directory / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")

    with subprocess.Popen(
        [sys.executable, "-S", "-c", COMMAND_LOOP_SCRIPT],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": str(site_directory), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:

        def run_command(*arguments, on_server_start=lambda url: None):
            print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
            lines = []
            for line in process.stdout:
                if line.startswith(EXIT_CODE_PREFIX):
                    return json.loads(line.removeprefix(EXIT_CODE_PREFIX)), "".join(lines)
                lines.append(line)
                if match := re.match(r"Serving .* at (http://\S+)", line):
                    try:
                        on_server_start(match[1])
                    finally:
                        process.terminate()  # the server handles SIGTERM, so the command loop continues
            pytest.fail("".join(lines))

        yield run_command
        process.kill()


def test_wheel_contains_all_files_under_one_package(wheel_path):
    expected_names = set()
    for package, directory_name in PACKAGE_DIRECTORIES.items():
        directory = PROJECT_ROOT / directory_name
        for path in directory.rglob("[!.]*"):
            if path.is_file() and "__pycache__" not in path.parts:
                expected_names.add(f"{package.replace('.', '/')}/{path.relative_to(directory).as_posix()}")
    assert {name for name in zipfile.ZipFile(wheel_path).namelist() if ".dist-info/" not in name} == expected_names


def test_installed_commands_run_offline_on_demo_data(run_installed_cli, fake_hub, base_model_factory):
    def check_output(*arguments, **kwargs):
        exit_code, output = run_installed_cli(*arguments, **kwargs)
        assert exit_code == 0, f"{output}{exit_code}"
        return output

    for name in ("wav2vec2", "qwen2"):
        fake_hub.add_repository(f"cached/{name}", base_model_factory(name))
        snapshot_download(f"cached/{name}")  # as `hf download` does
    model_flags = ["--encoder", "cached/wav2vec2", "--llm", "cached/qwen2", "--dtype", "float32", "--grounding", "none"]
    check_output("train", *model_flags, *DEMO_SUBSET_FLAGS, "--augment", "none", "--max_steps", 1)
    row = json.loads(check_output("detect", "runs/demo", AUDIO_PATH, "--explain", "--json"))
    assert "demo model" in row["warnings"][0]
    assert f"judges this voice to be {row['verdict']}" in check_output("ask", "runs/demo", AUDIO_PATH, "Why?")

    check_output("train", "--detector", "mfaan", *DEMO_SUBSET_FLAGS, "--max_steps", 1, "--output_dir", "mfaan")
    check_output("fuse", "runs/demo", "mfaan", "--output_dir", "both")
    check_output(
        "eval", "both", *DEMO_SUBSET_FLAGS, "--split", "validation", "--bootstrap", 0, "--output_dir", "report"
    )
    assert "EER" in check_output("metrics", "report/both.scores.tsv", "--bootstrap", 0)
    assert "duration" in check_output("audit", *DEMO_SUBSET_FLAGS, "--filter", "split=validation")

    def check_server(url):
        assert requests.get(url).ok
        response = requests.post(f"{url}/detect", files={"file": AUDIO_PATH.read_bytes()})
        assert response.json()["score"] == pytest.approx(row["score"])

    assert "Serving" in check_output("serve", "runs/demo", "--port", 0, on_server_start=check_server)


def test_missing_opensmile_error_gives_both_remedies(
    run_installed_cli, training_flags_factory, corpus_directory, model_directory
):
    for command in (
        ["train", *training_flags_factory("grounded")],
        ["detect", model_directory, AUDIO_PATH],
        ["eval", model_directory, "--data", corpus_directory, "--output_dir", "evaluation"],
        ["calibrate", model_directory, "--data", corpus_directory, "--split", "test", "--output_dir", "calibrated"],
        ["serve", model_directory, "--port", 0],
    ):
        exit_code, output = run_installed_cli(*command)
        assert exit_code == 2, command[0]
        assert "pip install opensmile" in output
        assert "--grounding none" in output


def test_missing_deepspeed_error_gives_install_command(run_installed_cli, training_flags_factory, tmp_path):
    config_path = tmp_path / "zero.json"
    config_path.write_text('{"zero_optimization": {"stage": 2}}')
    flags = training_flags_factory("zero", grounding="none", deepspeed=config_path)
    exit_code, output = run_installed_cli("train", *flags)
    assert exit_code == 2
    assert "-m pip install 'deepspeed>=" in output
