import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.encoders import EncoderSpec, load_encoder
from allm.encoders.registry import build_encoder
from allm.encoders.whisper import WhisperEncoder
from allm.recipes import CONFIG_DIRECTORY
from allm.training.arguments import parse_training_arguments

WAVEFORMS = [torch.from_numpy(synthesize_speech(seconds, seed)) for seed, seconds in enumerate((1.0, 0.63))]


def load_concat_encoder(base_model_factory, **num_layers_by_name):
    specs = [EncoderSpec(base_model_factory(name), num_layers) for name, num_layers in num_layers_by_name.items()]
    _, encoder = load_encoder(*specs)
    return encoder.eval()


@torch.no_grad()
def test_forward_concatenates_frames_at_highest_frame_rate(base_model_factory):
    encoder = load_concat_encoder(base_model_factory, omni=None, wav2vec2=2, whisper=1)
    omni_frames, wav2vec2_frames, whisper_frames = (member(WAVEFORMS[:1])[0] for member in encoder.members)
    assert (len(omni_frames), len(wav2vec2_frames), len(whisper_frames)) == (25, 49, 50)
    upsampled_omni_frames = omni_frames.repeat_interleave(2, dim=0)
    expected = torch.cat([upsampled_omni_frames[:49], wav2vec2_frames, whisper_frames[:49]], dim=1)
    torch.testing.assert_close(encoder(WAVEFORMS)[0], expected, atol=1e-4, rtol=0)
    assert encoder.frames_per_second == 50
    assert encoder.width == expected.shape[1]
    assert encoder.max_samples == 30 * SAMPLING_RATE


@torch.no_grad()
def test_forward_normalizes_layer_weights_per_member(base_model_factory):
    encoder = load_concat_encoder(base_model_factory, wav2vec2=2, dac=None, whisper=1)
    logits = torch.arange(encoder.num_layer_weights).float()
    member_frames = []
    for member, member_logits in zip(encoder.members, logits.split([3, 1, 2]), strict=True):
        member_frames.append(member(WAVEFORMS, member_logits.softmax(0))[0][:49])
    torch.testing.assert_close(encoder(WAVEFORMS, logits.softmax(0))[0], torch.cat(member_frames, dim=1))


@torch.no_grad()
def test_hidden_states_match_truncated_and_rebuilt_encoder(base_model_factory):
    encoder = load_concat_encoder(base_model_factory, wav2vec2=1, whisper=3)
    hidden_states = encoder.get_hidden_states(WAVEFORMS)[1]
    for num_layers in (3, 2, 0):
        encoder.truncate_layers(num_layers)
        rebuilt_encoder = build_encoder("joined", encoder.settings).eval()
        rebuilt_encoder.load_state_dict(encoder.state_dict())
        torch.testing.assert_close(rebuilt_encoder(WAVEFORMS)[1], hidden_states[num_layers], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["frozen", "weighted", "finetune"])
def test_two_encoder_model_trains_and_reloads_without_base_models(
    training_flags_factory, run_cli, base_model_factory, tmp_path, mode
):
    def train_model(output_directory, llm, *extra_flags):
        flags = training_flags_factory(
            output_directory, encoder=None, llm=llm, max_steps=2, warmup_steps=0, grounding="none", artefacts=False
        )
        exit_code, _, stderr = run_cli("train", *flags, *extra_flags)
        assert exit_code == 0, stderr
        return load_file(output_directory / "model.safetensors")

    base_directories = [shutil.copytree(base_model_factory(name), tmp_path / name) for name in ("wav2vec2", "whisper")]
    encoder_flags = ["--encoder", *base_directories, "--encoder_layers", 1, 2, "--encoder_mode", mode]
    state_dict = train_model(tmp_path / "first", "qwen2", *encoder_flags)
    updated_member_indices = set()
    for key, pretrained_tensor in load_concat_encoder(base_model_factory, wav2vec2=1, whisper=2).state_dict().items():
        if not state_dict[f"encoder.{key}"].equal(pretrained_tensor):
            updated_member_indices.add(key.split(".")[1])
    assert updated_member_indices == ({"0", "1"} if mode == "finetune" else set())
    if mode == "weighted":
        assert state_dict["layer_weights"].shape == (5,)
        assert state_dict["layer_weights"].all()
    assert str(tmp_path) not in (tmp_path / "first/detector.json").read_text()

    for base_directory in base_directories:
        shutil.rmtree(base_directory)
    with mock.patch.object(
        WhisperEncoder, "embed_inputs", autospec=True, side_effect=WhisperEncoder.embed_inputs
    ) as embed_inputs_spy:
        continued_state_dict = train_model(tmp_path / "second", None, "--init_from", tmp_path / "first")
    assert continued_state_dict.keys() == state_dict.keys()
    assert embed_inputs_spy.called == (mode != "frozen")  # the output of a frozen encoder is cached
    detector = allm.load(tmp_path / "second", dtype="bfloat16")
    assert detector.detect((synthesize_speech(), SAMPLING_RATE)).score is not None


@pytest.mark.parametrize(
    ("yaml_value", "extra_flags", "expected"),
    [
        ("a/b", [], ["a/b"]),
        ("[a/b, c/d]", [], ["a/b", "c/d"]),
        ("[a/b, c/d]", ["--encoder", "e/f"], ["e/f"]),
    ],
)
def test_encoder_option_accepts_string_or_list(tmp_path, yaml_value, extra_flags, expected):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(f"encoder: {yaml_value}")
    config = parse_training_arguments(["--config", str(config_path), *extra_flags], CONFIG_DIRECTORY)
    assert config.options.encoder == expected
