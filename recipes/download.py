"""Download what a training run needs from the Hub, for nodes without internet access.

    python -m allm.recipes.download --config gpu --data /shared/LA

The arguments are those of `allm train`.
"""

import sys
from pathlib import Path

lazy from huggingface_hub import snapshot_download

from allm.recipes import CONFIG_DIRECTORY
from allm.utils.entrypoint import enter_cli_context
from allm.utils.hub import is_hub_id, wrap_hub_errors
from allm.utils.logging import logger
lazy from allm.storage.metadata import get_base_model_revisions
lazy from allm.training.arguments import parse_training_arguments

OTHER_FRAMEWORK_PATTERNS = ["*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite"]


def main(argv: list[str]) -> None:
    """Download the models and the datasets that the flags and the config name to the Hugging Face cache."""
    config = parse_training_arguments(argv, CONFIG_DIRECTORY)
    for repo_id, revision in get_base_model_revisions(config.options).items():
        with wrap_hub_errors(f"Cannot download {repo_id}", "Check the id."):
            snapshot_download(repo_id, revision=revision, ignore_patterns=OTHER_FRAMEWORK_PATTERNS)
        logger.info("Downloaded %s.", repo_id)
    if any(is_hub_id(name) and not Path(name).exists() for name in config.run_options.data):
        config.detector_class.load_dataset(config.run_options)


if __name__ == "__main__":
    with enter_cli_context():
        main(sys.argv[1:])
