import shutil

import pytest
from support.toy_detector import register_toy_detectors

from allm.recipes import CONFIG_DIRECTORY
from allm.training.arguments import parse_training_arguments


@pytest.fixture
def data_directory(corpus_directory, tmp_path):
    """A copy of `corpus_directory` that the test may modify."""
    return shutil.copytree(corpus_directory, tmp_path / "data")


@pytest.fixture
def toy_config_factory(data_directory, tmp_path, monkeypatch):
    """A function that returns the config of a toy detector's run on `data_directory`. Later flags override."""
    monkeypatch.syspath_prepend(register_toy_detectors(tmp_path / "site"))

    def build_config(*flags, data=data_directory):
        argv = ["--detector", "toy", "--data", data, "--output_dir", tmp_path / "run", *flags]
        return parse_training_arguments(list(map(str, argv)), CONFIG_DIRECTORY)

    return build_config
