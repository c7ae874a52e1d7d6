import pytest
import torch
import transformers
from support.tiny_models import build_wav2vec2

from allm.cli import main


@pytest.fixture(scope="session")
def trained_model_factory(corpus_directory, tmp_path_factory):
    """A function that runs `allm train` and returns the model directory. It is memoized on its arguments."""
    model_directories = {}

    def train_model(detector_type, *flags, data=corpus_directory):
        argv = tuple(map(str, ("--detector", detector_type, "--data", data, *flags)))
        if argv not in model_directories:
            output_directory = tmp_path_factory.mktemp(detector_type) / "model"
            main(["train", *argv, "--output_dir", str(output_directory)])
            model_directories[argv] = output_directory
        return model_directories[argv]

    return train_model


@pytest.fixture(scope="session")
def probe_directory(trained_model_factory, base_model_factory):
    flags = ("--encoder", base_model_factory("whisper"), "--window_seconds", 1, "--dtype", "float32")
    return trained_model_factory("probe", *flags)


@pytest.fixture(scope="session")
def coherence_flags(base_model_factory):
    return "--encoder", base_model_factory("whisper"), "--window_seconds", 0.5, "--dtype", "float32"


@pytest.fixture(scope="session")
def coherence_directory(trained_model_factory, coherence_flags):
    return trained_model_factory("coherence", *coherence_flags, "--selection", "none")


@pytest.fixture
def classifier_factory(tmp_path):
    """A function that saves a tiny wav2vec2 classifier in the transformers format, and returns its directory."""

    def save_classifier(*class_names):
        model_directory = tmp_path / "-".join(class_names)
        torch.manual_seed(0)
        model = build_wav2vec2(transformers.Wav2Vec2ForSequenceClassification, id2label=dict(enumerate(class_names)))
        model.save_pretrained(model_directory)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(model_directory)
        return model_directory

    return save_classifier
