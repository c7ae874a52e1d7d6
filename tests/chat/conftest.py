from pathlib import Path

import pytest

from allm.cli import main

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1/audio-llm-rationales"


@pytest.fixture(scope="session")
def chat_model_directory(corpus_directory, tmp_path_factory):
    """The stored format-1 model with a chat adapter that has trained too briefly to give correct replies."""
    directory = tmp_path_factory.mktemp("chat") / "model"
    flags = ["--config", "cpu", "--init_from", FORMAT1_DIRECTORY, "--chat_only", "true", "--data", corpus_directory]
    flags += ["--writer_steps", 4, "--writer_learning_rate", 0.01, "--dtype", "float32", "--output_dir", directory]
    assert not main(["train", *map(str, flags)])
    return directory
