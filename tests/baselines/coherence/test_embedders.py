"""Tests of both CLAP embedders, on the real architecture with random weights saved under the published keys."""

import re

import librosa
import numpy as np
import pytest
import torch
import transformers
from support.tiny_models import synthesize_speech, write_labeled_dataset

import allm
from allm.baselines.coherence import embedders
from allm.baselines.coherence.features import CoherenceFeatureExtractor
from allm.baselines.coherence.options import CoherenceOptions
from allm.baselines.frozen_encoder import load_frozen_encoder, save_frozen_encoder
from allm.encoders import EncoderSpec
from allm.errors import AllmError

TINY_AUDIO_CONFIG = {
    "patch_embeds_hidden_size": 8,
    "hidden_size": 64,
    "depths": [2, 2, 2, 2],
    "num_attention_heads": [1, 2, 2, 4],
}
TINY_TEXT_CONFIG = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 8,
    "vocab_size": 9,
}
WAVEFORMS = np.stack([synthesize_speech(0.7, seed, sampling_rate=48_000) for seed in range(2)])
TRANSFORMERS_TO_MSCLAP_KEYS = {
    "batch_norm": "bn0",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.output.dense": "attn.proj",
    "attention.self": "attn",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def perturb_parameters(model):
    """Add noise to every parameter. Position biases and norms have constant initial values that would mask a swap."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def compute_embeddings(encoder_path, model_directory, dtype=torch.float32):
    """Embed `WAVEFORMS` after a save and load round trip through `model_directory`."""
    family, pretrained_embedder = embedders.load_embedder(EncoderSpec(str(encoder_path)))
    save_frozen_encoder(model_directory, family, pretrained_embedder)
    embedder = load_frozen_encoder(model_directory, embedders.build_embedder)
    return CoherenceFeatureExtractor(embedder, CoherenceOptions(), torch.device("cpu"), dtype).embed_windows(WAVEFORMS)


def save_laion_clap(directory, enable_fusion):
    audio_config = {**TINY_AUDIO_CONFIG, "enable_fusion": enable_fusion}
    config = transformers.ClapConfig(text_config=TINY_TEXT_CONFIG, audio_config=audio_config, projection_dim=16)
    model = perturb_parameters(transformers.ClapModel(config))
    truncation = "fusion" if enable_fusion else "rand_trunc"
    feature_extractor = transformers.ClapFeatureExtractor(frequency_min=50, truncation=truncation)
    model.save_pretrained(directory)
    feature_extractor.save_pretrained(directory)
    return model, feature_extractor


@pytest.fixture
def htsat_model(monkeypatch):
    monkeypatch.setattr(embedders, "MSCLAP_CONFIG", TINY_AUDIO_CONFIG)
    return perturb_parameters(transformers.ClapAudioModel(transformers.ClapAudioConfig(**TINY_AUDIO_CONFIG)))


@pytest.fixture
def msclap_state_dict(htsat_model):
    """The weights of `htsat_model` and of a projection head, with the keys of the published MS-CLAP checkpoint."""
    htsat_weights = htsat_model.audio_encoder.state_dict()
    audio_weights = {}
    for key, tensor in htsat_weights.items():
        if re.search(r"\.(key|value)\.", key):
            continue
        if ".query." in key:
            tensor = torch.cat([htsat_weights[key.replace("query", name)] for name in ("query", "key", "value")])
            key = key.replace("query", "qkv")
        for transformers_name, msclap_name in TRANSFORMERS_TO_MSCLAP_KEYS.items():
            key = key.replace(transformers_name, msclap_name)
        audio_weights[f"base.htsat.{key}"] = tensor
    mel_filters = librosa.filters.mel(sr=32_000, n_fft=1024, n_mels=64, fmin=50, fmax=14_000)
    audio_weights |= {
        "base.htsat.logmel_extractor.melW": torch.from_numpy(mel_filters.T.copy()),
        "base.htsat.layers.0.blocks.1.attn_mask": torch.zeros(64, 64, 64),
        "base.htsat.tscam_conv.weight": torch.zeros(3),
        "projection.linear1.weight": torch.randn(1024, 64) / 8,
        "projection.linear2.weight": torch.randn(1024, 1024) / 32,
        "projection.layer_norm.weight": torch.rand(1024),
        "projection.layer_norm.bias": torch.rand(1024),
    }
    state_dict = {f"audio_encoder.{key}": tensor for key, tensor in audio_weights.items()}
    return state_dict | {"logit_scale": torch.ones(())}


def test_msclap_embeddings_match_unbatched_reference(htsat_model, msclap_state_dict, tmp_path):
    torch.save({"model": msclap_state_dict}, tmp_path / "CLAP_weights_2023.pth")
    head = {key.removeprefix("audio_encoder.projection."): tensor for key, tensor in msclap_state_dict.items()}
    mel_filters = msclap_state_dict["audio_encoder.base.htsat.logmel_extractor.melW"].numpy()
    expected = []
    for waveform in WAVEFORMS:
        spectrogram = librosa.stft(np.resize(waveform, 336_000), n_fft=1024, hop_length=320, pad_mode="reflect")
        mel_power = (np.abs(spectrogram) ** 2).T @ mel_filters
        log_mel = torch.from_numpy(librosa.power_to_db(mel_power, top_db=None))[None, None]
        first_crop_embedding = htsat_model(log_mel[:, :, :689]).pooler_output[0]
        second_crop_embedding = htsat_model(log_mel[:, :, 344:1033]).pooler_output[0]
        projected = head["linear1.weight"] @ ((first_crop_embedding + second_crop_embedding) / 2)
        residual_sum = projected + head["linear2.weight"] @ torch.nn.functional.gelu(projected)
        expected.append(torch.layer_norm(residual_sum, (1024,), head["layer_norm.weight"], head["layer_norm.bias"]))
    np.testing.assert_allclose(compute_embeddings(tmp_path, tmp_path), expected, atol=1e-4)
    np.testing.assert_allclose(compute_embeddings(tmp_path, tmp_path, torch.bfloat16), expected, atol=0.05)


def test_load_embedder_rejects_msclap_checkpoint_with_missing_weight(msclap_state_dict, tmp_path):
    del msclap_state_dict["audio_encoder.base.htsat.layers.2.blocks.1.attn.qkv.bias"]
    torch.save({"model": msclap_state_dict}, tmp_path / "incomplete.pth")
    with pytest.raises(AllmError, match="lacks the weights"):
        compute_embeddings(tmp_path / "incomplete.pth", tmp_path)


def test_load_embedder_rejects_msclap_checkpoint_with_pickled_object(msclap_state_dict, tmp_path):
    torch.save({"model": msclap_state_dict, "options": CoherenceOptions()}, tmp_path / "pickled.pth")
    with pytest.raises(AllmError, match="Weights only load failed"):
        compute_embeddings(tmp_path / "pickled.pth", tmp_path)


@pytest.mark.parametrize("enable_fusion", [False, True])
def test_laion_clap_embeddings_match_transformers(enable_fusion, tmp_path):
    model, feature_extractor = save_laion_clap(tmp_path / "clap", enable_fusion)
    input_features = feature_extractor(list(WAVEFORMS), sampling_rate=48_000, return_tensors="pt").input_features
    pooled = model.audio_model(input_features, torch.zeros(2, 1, dtype=torch.bool)).pooler_output
    np.testing.assert_allclose(
        compute_embeddings(tmp_path / "clap", tmp_path), model.audio_projection(pooled), atol=1e-4
    )


def test_train_and_detect_with_laion_clap(trained_model_factory, tmp_path):
    save_laion_clap(tmp_path / "clap", enable_fusion=False)
    data_directory = write_labeled_dataset(tmp_path / "data", real_count=3, fake_count=3)
    flags = ("--encoder", tmp_path / "clap", "--window_seconds", 0.5, "--rule", "percentile")
    model_directory = trained_model_factory("coherence", *flags, data=data_directory)
    assert allm.load(model_directory).detect(data_directory / "real/000.flac").segments[0].end == 1
