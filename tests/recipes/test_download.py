import os
import subprocess
from pathlib import Path

import pytest
import yaml

from allm.recipes import CONFIG_DIRECTORY, download

SBATCH_PATH = Path(__file__).parents[2] / "recipes/slurm/train.sbatch"


@pytest.mark.parametrize("flags", [[], ["--llm", "someone/other-llm"]])
def test_download_fetches_every_model_of_config_and_flags(monkeypatch, flags):
    repo_ids = []
    monkeypatch.setattr(download, "snapshot_download", lambda repo_id, **kwargs: repo_ids.append(repo_id))
    download.main(["--config", "gpu", *flags])
    values = yaml.safe_load((CONFIG_DIRECTORY / "gpu.yaml").read_text())
    assert repo_ids == [*values["encoder"], flags[-1] if flags else values["llm"]]


def test_sbatch_script_downloads_and_submits_same_config(tmp_path):
    for name in ("python", "sbatch"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    stdout = subprocess.check_output(["bash", SBATCH_PATH, "--data", "LA"], env=environment, text=True)
    assert stdout.splitlines() == [
        "python -m allm.recipes.download --config gpu --data LA",
        f"sbatch {SBATCH_PATH} --config gpu --data LA",
    ]
