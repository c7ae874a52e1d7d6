import os
import re
from dataclasses import fields

import pytest
import torch
import yaml

from allm import AllmError
from allm.audio_llm.options import AudioLLMOptions
from allm.recipes import CONFIG_DIRECTORY
from allm.training.arguments import parse_training_arguments
from allm.training.deepspeed import override_mixed_precision


def parse_with_config(directory, config_text, *flags):
    config_path = directory / "run.yaml"
    config_path.write_bytes(config_text.encode())
    return parse_training_arguments(["--config", str(config_path), *flags], CONFIG_DIRECTORY)


def test_flags_override_config_values(tmp_path):
    text = "\ufefflearning_rate: 1e-4\r\nlora_rank: 4\r\nartefacts: no\r\nencoder_layers: 2\r\neval_strategy: no\r\n"
    config = parse_with_config(tmp_path, text, "--lora_rank", "8", "--seed", "3", "--llm_mode", "Frozen")
    options, args = config.options, config.training_args
    assert (options.llm_mode, options.lora_rank, args.seed) == ("frozen", 8, 3)
    assert (args.learning_rate, args.eval_strategy) == (1e-4, "no")
    assert (options.artefacts, options.encoder_layers) == (False, ["2"])


@pytest.mark.parametrize("config_name", sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.yaml")))
def test_saved_values_round_trip_and_omit_hub_token(tmp_path, config_name):
    config = parse_training_arguments(["--config", config_name, "--hub_token", "hf_secret"], CONFIG_DIRECTORY)
    saved_text = yaml.safe_dump(config.values)
    assert "hf_secret" not in saved_text
    assert parse_with_config(tmp_path, saved_text).values == config.values


def test_push_settings_are_removed_from_training_arguments(tmp_path):
    config = parse_with_config(tmp_path, "hub_model_id: me/model", "--push_to_hub", "--hub_token", "hf_secret")
    assert (config.hub_repository.repo_id, config.hub_repository.token) == ("me/model", "hf_secret")
    assert (config.training_args.push_to_hub, config.training_args.hub_token) == (False, None)


def test_override_mixed_precision_sets_dtype_and_restores_environment(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    values = {"deepspeed": None, "bf16": False, "dtype": "auto"}
    with override_mixed_precision(values):
        assert os.environ["ACCELERATE_MIXED_PRECISION"] == "no"
    assert os.environ["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert values["dtype"] == "bfloat16"


def test_launcher_fp16_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    with pytest.raises(AllmError, match="Use --bf16"):
        parse_with_config(tmp_path, "seed: 1")


def test_training_selects_cpu_instead_of_mps(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("transformers.training_args.is_torch_mps_available", lambda: True)
    config = parse_with_config(tmp_path, "seed: 1")
    assert config.training_args.device.type == "cpu"
    assert not config.values["use_cpu"]  # `training.yaml` must repeat the run on a machine with CUDA


def test_help_is_short_grouped_and_omits_rejected_options(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    exit_code, stdout, _ = run_cli("train", "--config", "gpu", "--help")
    assert exit_code == 0
    assert len(stdout.splitlines()) < 180
    assert {"run:", "data:", "detector:", "optimization:"} <= set(stdout.splitlines())
    assert "xls-r-300m" in re.sub(r"\s", "", stdout)  # the default from the config
    assert not re.search("fsdp|fp16|save_only_model|save_on_each_node", stdout)


def test_paper_config_pins_all_effective_model_options():
    pinned_names = set(yaml.safe_load((CONFIG_DIRECTORY / "paper.yaml").read_text()))
    unpinned_names = {option.name for option in fields(AudioLLMOptions)} - pinned_names
    assert unpinned_names == {
        "cache_dir",
        "init_from",
        "compact_features",
        "augment_copies",
        "augment_share",
        "rawboost_mode",
        "writer_learning_rate",
        "chat_epochs",
        "chat_only",
        "use_rationales",
    }


@pytest.mark.parametrize(
    ("config_text", "flags", "message"),
    [
        ("lora_rnak: 4", [], "unknown key lora_rnak .* Did you mean lora_rank"),
        ("seed: 1", ["--grouding", "none"], "Did you mean --grounding"),
        ("grounding:", [], "grounding has no value"),
        ("grounding: lots", [], r"run\.yaml: .*--grounding"),
        ("encoder: []", [], "encoder has no value"),
        ("learning_rate: nan", [], "learning_rate must be a finite"),
        ("report_to: trackr", [], "trackr is not installed"),
        ("fp16: true", [], "not supported.*Use --bf16"),
        ("seed: 1", ["--save_only_model"], "--save_only_model is not supported"),
        ("max_unreadable_fraction: 5", [], "must be from 0 to 1"),
        ("seed: -1", [], "seed must be from 0"),
        ("seed: 1", ["--max_seconds", "inf"], "max_seconds must be a finite"),
        ("seed: 1", ["--per_device_train_batch_size", "0"], "at least 1"),
        ("seed: 1", ["--accelerator_config", "none.json"], "options are invalid"),
        ("seed: 1", ["--encoder_layers", "0"], "encoder_layers must be"),
        ("seed: 1", ["--detector", "oracle"], "Installed: allm"),
    ],
)
def test_parse_training_arguments_rejects_invalid_option(tmp_path, config_text, flags, message):
    with pytest.raises(AllmError, match=message):
        parse_with_config(tmp_path, config_text, *flags)
