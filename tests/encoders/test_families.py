import json
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support.tiny_models import ENCODERS, SAMPLING_RATE, synthesize_speech

import allm
from allm import AllmError
from allm.encoders import EncoderSpec, load_encoder
from allm.encoders.registry import build_encoder
from allm.encoders.wav2vec2 import Wav2Vec2Encoder

WAVEFORMS = [torch.from_numpy(synthesize_speech(seconds, seed)) for seed, seconds in enumerate((1.0, 0.63, 1.51))]
# From EAT's parameter names to those of torch.nn.TransformerEncoderLayer.
EAT_PREFIX_MAPPING = {
    "attn.qkv.": "self_attn.in_proj_",
    "attn.proj.": "self_attn.out_proj.",
    "mlp.fc1.": "linear1.",
    "mlp.fc2.": "linear2.",
    "norm1.": "norm1.",
    "norm2.": "norm2.",
}


def load_eval_encoder(model_directory, **spec_kwargs):
    _, encoder = load_encoder(EncoderSpec(str(model_directory), **spec_kwargs))
    return encoder.eval()


def extract_inputs(feature_extractor, waveform):
    return feature_extractor(waveform.numpy(), sampling_rate=SAMPLING_RATE, return_tensors="pt")


def assert_frames_close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("name", ["whisper", "whisper-v3"])
@torch.no_grad()
def test_padded_whisper_matches_transformers(base_model_factory, name):
    model_directory = base_model_factory(name)
    reference_model = transformers.WhisperModel.from_pretrained(model_directory).encoder
    feature_extractor = transformers.WhisperFeatureExtractor(feature_size=reference_model.config.num_mel_bins)
    expected = reference_model(extract_inputs(feature_extractor, WAVEFORMS[1]).input_features).last_hidden_state
    assert_frames_close(load_eval_encoder(model_directory, pad_whisper=True)(WAVEFORMS)[1], expected[0, :32])


@pytest.mark.parametrize("name", ["wav2vec2", "xls-r", "wavlm", "wavlm-large"])
@torch.no_grad()
def test_wav2vec2_matches_transformers(base_model_factory, name):
    model_directory = base_model_factory(name)
    inputs = extract_inputs(transformers.Wav2Vec2FeatureExtractor(), WAVEFORMS[1])
    expected = transformers.AutoModel.from_pretrained(model_directory)(**inputs).last_hidden_state[0]
    assert_frames_close(load_eval_encoder(model_directory)(WAVEFORMS)[1], expected)


@pytest.mark.parametrize(("norm_type", "kernel_size"), [("group", 16), ("group", 15), ("layer", 16)])
@torch.no_grad()
def test_wav2vec2_matches_float64_reference_on_hum_with_dc_offset(base_model_factory, norm_type, kernel_size):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(
        base_model_factory("wav2vec2"), feat_extract_norm=norm_type, conv_bias=True, num_conv_pos_embeddings=kernel_size
    )
    reference_model = transformers.Wav2Vec2Model(config).eval()
    for parameter in reference_model.feature_extractor.parameters():  # also moves the norms off their initial values
        parameter += torch.randn_like(parameter) / 9
    highpass_kernel = torch.tensor([9.0, -18, 9, 0, 0, 0, 0, 0, 0, 0])
    reference_model.feature_extractor.conv_layers[0].conv.weight[0, 0] = highpass_kernel
    encoder = Wav2Vec2Encoder({"config": reference_model.config.to_dict(), "normalise": False}).eval()
    encoder.model.load_state_dict(reference_model.state_dict())

    waveform = 0.3 + 0.6 * torch.sin(torch.arange(SAMPLING_RATE) / 50) + WAVEFORMS[0] / 100
    expected = reference_model.double()(waveform[None].double()).last_hidden_state[0].float()
    assert_frames_close(encoder([waveform])[0], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["wav2vec2", "xls-r"])
@torch.no_grad()
def test_wav2vec2_bfloat16_approximates_float32(base_model_factory, name):
    encoder = load_eval_encoder(base_model_factory(name))
    expected = encoder(WAVEFORMS)[0]
    with torch.autocast("cpu", torch.bfloat16):
        autocast_frames = encoder(WAVEFORMS)[0]
        optimized_frames = encoder.optimize_for_inference(torch.bfloat16)(WAVEFORMS)[0]
    assert (autocast_frames - expected).norm() < 0.05 * expected.norm()
    assert (optimized_frames - expected).norm() < 0.05 * expected.norm()


@torch.no_grad()
def test_num_layers_selects_intermediate_hidden_state(base_model_factory):
    model_directory = base_model_factory("wav2vec2")
    inputs = extract_inputs(transformers.Wav2Vec2FeatureExtractor(), WAVEFORMS[0])
    reference_output = transformers.AutoModel.from_pretrained(model_directory)(**inputs, output_hidden_states=True)
    frames = load_eval_encoder(model_directory, num_layers=2)(WAVEFORMS)[0]
    assert_frames_close(frames, reference_output.hidden_states[2][0])


@pytest.mark.parametrize("name", ENCODERS)
@torch.no_grad()
def test_forward_is_batch_invariant(base_model_factory, name):
    encoder = load_eval_encoder(base_model_factory(name))
    for waveform, batched_frames in zip(WAVEFORMS, encoder(WAVEFORMS), strict=True):
        assert_frames_close(encoder([waveform])[0], batched_frames)


@pytest.mark.parametrize("name", ["whisper", "xls-r", "wavlm", "eat"])
@torch.no_grad()
def test_hidden_states_match_truncated_and_rebuilt_encoder(base_model_factory, name):
    model_directory = base_model_factory(name)
    hidden_states = load_eval_encoder(model_directory).get_hidden_states(WAVEFORMS)[1]
    for num_layers, expected in enumerate(hidden_states):
        truncated_encoder = load_eval_encoder(model_directory)
        truncated_encoder.truncate_layers(num_layers)
        rebuilt_encoder = type(truncated_encoder)(truncated_encoder.settings).eval()
        rebuilt_encoder.load_state_dict(truncated_encoder.state_dict())
        assert_frames_close(rebuilt_encoder(WAVEFORMS)[1], expected)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@torch.no_grad()
def test_eat_matches_torch_transformer_on_kaldi_features(base_model_factory):
    model_directory = base_model_factory("eat")
    checkpoint = safetensors.torch.load_file(f"{model_directory}/model.safetensors")

    def get_weight_and_bias(module_name):
        return checkpoint[f"model.{module_name}.weight"], checkpoint[f"model.{module_name}.bias"]

    feature_extractor = transformers.ASTFeatureExtractor(mean=-4.268, std=4.569, max_length=112)
    log_mel = extract_inputs(feature_extractor, WAVEFORMS[0] - WAVEFORMS[0].mean()).input_values
    patches = torch.nn.functional.conv2d(log_mel[None], *get_weight_and_bias("local_encoder.proj"), stride=16)
    patches = patches.flatten(2).mT + checkpoint["model.fixed_positional_encoder.positions"][:, :56]
    hidden_states = torch.cat([checkpoint["model.extra_tokens"], patches], 1)
    hidden_states = torch.nn.functional.layer_norm(hidden_states, (16,), *get_weight_and_bias("pre_norm"), 1e-6)
    for block_index in range(3):
        state_dict = {}
        for (eat_prefix, torch_prefix), suffix in product(EAT_PREFIX_MAPPING.items(), ("weight", "bias")):
            state_dict[torch_prefix + suffix] = checkpoint[f"model.blocks.{block_index}.{eat_prefix}{suffix}"]
        layer = torch.nn.TransformerEncoderLayer(16, 2, 64, 0.0, "gelu", 1e-6, batch_first=True)
        layer.load_state_dict(state_dict)
        hidden_states = layer(hidden_states)
    assert_frames_close(load_eval_encoder(model_directory)(WAVEFORMS)[0], hidden_states[0], atol=2e-3)


@pytest.mark.parametrize("num_codebooks", [4, 6])
@torch.no_grad()
def test_dac_sums_first_codebooks_in_training_mode(base_model_factory, num_codebooks):
    model_directory = base_model_factory("dac")
    reference_output = transformers.DacModel.from_pretrained(model_directory).encode(
        WAVEFORMS[0][None, None], num_codebooks
    )
    encoder = load_eval_encoder(model_directory, num_codebooks=num_codebooks).train()
    torch.testing.assert_close(encoder(WAVEFORMS)[0], reference_output.quantized_representation[0].T)


@torch.no_grad()
def test_dac_ignores_published_hop_length_but_keeps_saved_one(base_model_factory, tmp_path):
    model_directory = shutil.copytree(base_model_factory("dac"), tmp_path / "dac")
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"hop_length": 512}))
    waveforms = [torch.randn(3300)]
    encoder = load_eval_encoder(str(model_directory))
    assert (encoder.frames_per_second, len(encoder(waveforms)[0])) == (50, 11)
    assert build_encoder("dac", encoder.settings).frames_per_second == 50

    format_1_settings = {"config": encoder.settings["config"] | {"hop_length": 512}}
    assert build_encoder("dac", format_1_settings).frames_per_second == 31.25


@pytest.mark.parametrize("num_codebooks", [4, 6])
@torch.no_grad()
def test_speechtokenizer_matches_residual_vector_quantization(base_model_factory, num_codebooks):
    model_directory = base_model_factory("speechtokenizer")
    checkpoint = torch.load(f"{model_directory}/speechtokenizer_hubert_avg/SpeechTokenizer.pt")
    encoder = load_eval_encoder(model_directory, num_codebooks=num_codebooks)
    frames = encoder(WAVEFORMS)[1]
    latents = encoder.network(WAVEFORMS[1][None, None])[0].T
    assert frames.shape == (32, 8)
    assert len(frames.unique(dim=0)) > 16
    for frame, latent in zip(frames, latents, strict=True):
        residual = latent
        for codebook_index in range(num_codebooks):
            codebook = checkpoint[f"quantizer.vq.layers.{codebook_index}._codebook.embed"]
            residual = min(residual - codebook, key=torch.norm)
        torch.testing.assert_close(frame, latent - residual)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("whisper", "model.encoder.conv1.bias"),
        ("xls-r", "wav2vec2.encoder.layer_norm.bias"),
        ("wavlm", "encoder.layers.0.attention.rel_attn_embed.weight"),
        ("eat", "model.blocks.2.attn.qkv.bias"),
        ("dac", "quantizer.quantizers.3.codebook.weight"),
        ("speechtokenizer", "encoder.model.13.lstm.weight_ih_l1_reverse"),
        ("omni", "thinker.audio_tower.proj.bias"),
    ],
)
def test_load_encoder_rejects_checkpoint_with_missing_key(base_model_factory, tmp_path, name, key):
    model_directory = shutil.copytree(base_model_factory(name), tmp_path / name)
    (checkpoint_path,) = (path for path in model_directory.rglob("*") if path.suffix in (".pt", ".safetensors"))
    if checkpoint_path.suffix == ".pt":
        checkpoint = torch.load(checkpoint_path)
        save_checkpoint = torch.save
    else:
        checkpoint = safetensors.torch.load(checkpoint_path.read_bytes())
        save_checkpoint = safetensors.torch.save_file
    del checkpoint[key]
    save_checkpoint(checkpoint, checkpoint_path)
    with pytest.raises(AllmError, match=f"lacks the weights .*{key.split('.')[-1]}"):
        load_eval_encoder(model_directory)


def test_load_encoder_lists_supported_families_for_unknown_model_type(base_model_factory):
    with pytest.raises(AllmError, match=r"Supported: .*whisper"):
        load_eval_encoder(base_model_factory("qwen2"))


def test_documented_encoder_plugin_trains_and_loads(training_flags_factory, run_cli, tmp_path, monkeypatch):
    documentation = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    code_blocks = re.findall(r"```python\n(.*?)```", documentation, re.DOTALL)
    (plugin_source,) = (block for block in code_blocks if "(Encoder):" in block)
    plugin_class_name = re.search(r"class (\w+)\(Encoder\)", plugin_source)[1]
    (tmp_path / "my_package.py").write_text(plugin_source)
    dist_info_directory = tmp_path / "my_package-1.0.dist-info"
    dist_info_directory.mkdir()
    (dist_info_directory / "METADATA").write_text("Name: my_package\nVersion: 1.0\n")
    (dist_info_directory / "entry_points.txt").write_text(
        f"[allm.encoders]\nstrided = my_package:{plugin_class_name}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "strided", "width": 8}')
    checkpoint = {"convolution.weight": torch.randn(8, 1, 400), "convolution.bias": torch.zeros(8)}
    safetensors.torch.save_file(checkpoint, tmp_path / "model.safetensors")

    output_directory = tmp_path / "run"
    flags = training_flags_factory(output_directory, encoder=tmp_path, max_steps=1, grounding="none")
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0, stderr
    assert allm.load(output_directory).detect((synthesize_speech(), SAMPLING_RATE)).score is not None
