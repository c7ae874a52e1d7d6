import os
import tempfile
import threading
from pathlib import Path

# Isolate the tests from the network and from the user's caches, tokens and settings, before any library reads them.
for _name in [name for name in os.environ if name.startswith("HF_")]:
    del os.environ[_name]
_HF_HOME = tempfile.TemporaryDirectory(prefix="allm-tests-", ignore_cleanup_errors=True)
os.environ.update(
    ALLM_SPEECH_DETECTION="0",  # `synthesize_speech` is a synthetic vowel; the `speech_detection` fixture enables it
    HF_HOME=_HF_HOME.name,
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_ENDPOINT="http://127.0.0.1:0",
    NO_PROXY="127.0.0.1",
    no_proxy="127.0.0.1",
)

import huggingface_hub.hf_api  # noqa: E402
import pytest  # noqa: E402
import transformers.utils.hub  # noqa: E402
from support.fake_hub import VALID_TOKEN, FakeHub  # noqa: E402
from support.tiny_models import ENCODERS, LLMS, get_base_model, write_labeled_dataset  # noqa: E402
from support.toy_detector import register_toy_detectors, write_toy_model  # noqa: E402

from allm.cli import main  # noqa: E402


@pytest.fixture(scope="session")
def reference_data_directory():
    """The directory of the datasets that are not distributed with allm."""
    directory = Path(os.environ.get("ALLM_REFERENCE_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not directory.is_dir():
        pytest.skip("the reference data is absent; set ALLM_REFERENCE_DATA")
    return directory


@pytest.fixture(scope="session")
def base_model_factory(tmp_path_factory):
    """A function that returns the directory of a tiny base model, by its name in `ENCODERS` or `LLMS`."""
    root = tmp_path_factory.mktemp("bases")
    return lambda name: get_base_model(root, name)


@pytest.fixture(scope="session")
def corpus_directory(tmp_path_factory):
    """A dataset with 12, 4 and 5 one-second clips per class in `train`, `validation` and `test`."""
    root = tmp_path_factory.mktemp("corpus")
    for split, clip_count, seed in (("train", 12, 0), ("validation", 4, 100), ("test", 5, 200)):
        write_labeled_dataset(root / split, clip_count, clip_count, seed=seed)
    return root


@pytest.fixture(scope="session")
def training_flags_factory(base_model_factory, corpus_directory):
    """A function that returns the flags of a short training run. Keywords override flags, and None removes one."""

    def build_training_flags(output_dir, encoder="whisper", llm="qwen2", **overrides):
        settings = {
            "config": "cpu",
            "data": corpus_directory,
            "output_dir": output_dir,
            "encoder": base_model_factory(encoder) if encoder in ENCODERS else encoder,
            "llm": base_model_factory(llm) if llm in LLMS else llm,
            "dtype": "float32",
            "window_seconds": 1,
            "augment": "none",
            "num_train_epochs": 1,
            "per_device_train_batch_size": 4,
            "learning_rate": 0.01,
            "writer_steps": 0,
            **overrides,
        }
        flags = []
        for name, value in settings.items():
            if value is not None:
                flags += [f"--{name}", str(value)]
        return flags

    return build_training_flags


@pytest.fixture(scope="session")
def model_directory(training_flags_factory, tmp_path_factory):
    """A tiny audio LLM that is trained to classify the output of `synthesize_speech`."""
    directory = tmp_path_factory.mktemp("models") / "tiny"
    flags = training_flags_factory(
        directory,
        num_train_epochs=12,
        learning_rate=0.02,
        metric_for_best_model="loss",
        # These make the model use the audio, and not memorize the grounding text of the 24 training clips.
        auxiliary_weight=30,
        feature_dropout=0.6,
        llm_learning_rate=0.0005,
        augment="gain,noise",
        augment_fresh=True,
        augment_share=0.8,
    )
    main(["train", *flags])
    return directory


@pytest.fixture
def toy_model_factory(tmp_path, monkeypatch):
    """A function that writes a toy model to `tmp_path / name`. Its keywords are those of `write_toy_model`."""
    monkeypatch.syspath_prepend(register_toy_detectors(tmp_path / "site"))
    return lambda name="toy", **settings: write_toy_model(tmp_path / name, **settings)


@pytest.fixture
def fake_hub(monkeypatch):
    """A running `FakeHub`. The real clients are configured with its URL and a valid token."""
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        for client in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):  # each caches its endpoint
            monkeypatch.setattr(client, "endpoint", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", server.url)
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", VALID_TOKEN)
        yield server
        server.shutdown()


@pytest.fixture
def run_cli(capsys):
    """A function that runs `allm ARGUMENTS` in this process, and returns its exit code, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        try:
            exit_code = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            exit_code = system_exit.code
        stdout, stderr = capsys.readouterr()
        return exit_code, stdout, stderr

    return run_command


@pytest.fixture
def speech_detection(monkeypatch):
    """Restore the default, in which audio without speech is not scored."""
    monkeypatch.delenv("ALLM_SPEECH_DETECTION")
