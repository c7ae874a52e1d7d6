"""Construction of an audio LLM for training, from pretrained base models or from a saved model."""

from dataclasses import asdict
from typing import Any

import jinja2
import torch
from transformers import ByT5Tokenizer, PreTrainedModel, PreTrainedTokenizerBase

from allm.audio.constants import SAMPLING_RATE
from allm.audio_llm.options import ARCHITECTURE_OPTIONS, LORA_OPTIONS, AudioLLMOptions
from allm.encoders import EncoderSpec, load_encoder
from allm.errors import AllmError
from allm.grounding import artefacts, egemaps
from allm.grounding.prompt import Prompt
from allm.model.chat import apply_template_without_thinking
from allm.model.configuration import AllmConfig
from allm.model.llm_loading import SUPPORTED_LLMS_HINT, load_llm, load_omni_config, load_tokenizer
from allm.model.loading import load_model_and_processor
from allm.model.modeling import SCORING_ADAPTER, AllmModel
from allm.model.processing import AUDIO_TOKEN, AllmProcessor
from allm.nn.lora import add_lora, find_called_linear_layers
from allm.options import format_cli_value, parse_layer_counts, redact_local_paths
from allm.storage.config import DetectorConfig
from allm.storage.feature_cache import compute_weights_digest
from allm.storage.integrity import verify_model_files
from allm.storage.resolve import resolve_model_directory
from allm.utils.error_handling import wrap_errors
from allm.utils.logging import logger
from allm.utils.pretrained import serialize_config

LORA_CONFIG_KEYS = {"r", "lora_alpha", "lora_dropout"}  # loading merges the adapter without peft, and knows only these
LINEAR_HEAD_OVERRIDES = {"grounding": "none", "llm_mode": "frozen"}
# Qwen2.5-Omni was pretrained together with its encoder, and takes that encoder's output unchanged.
OMNI_OVERRIDES = {
    "encoder_layers": ["all"],
    "audio_tokens_per_second": 25.0,
    "standardise": False,
    "artefacts": False,
    "feature_dropout": 0.0,
    "prototypes": 0,
}


def build_model(options: AudioLLMOptions, dtype: torch.dtype) -> tuple[AllmModel, AllmProcessor]:
    """Load the pretrained encoder and LLM and connect them with a new projector, or load `options.init_from`.

    Call `configure_lora` next.

    Args:
        options: The training options. Those that the chosen LLM does not support are overridden in place, so that the
            saved options describe the model.
        dtype: The dtype of the LLM's base weights and of matrix products.

    Returns:
        The model, on CPU, and its processor.

    Raises:
        AllmError: If a base model cannot be loaded, or is incompatible with `options`.
    """
    if options.grounding != "none" and options.llm != "none":
        egemaps.load_extractor()  # report a missing openSMILE before any download
    if options.init_from:
        model, processor = _load_initial_model(options.init_from, options, dtype)
    else:
        model, processor = _build_from_base_models(options, dtype)

    model.encoder.validate_mode(options.encoder_mode)
    max_samples = model.encoder.max_samples
    if max_samples and options.window_seconds * SAMPLING_RATE > max_samples:
        raise AllmError(
            f"--encoder {format_cli_value(options.encoder)} accepts at most {max_samples / SAMPLING_RATE:g} s. "
            "Lower --window_seconds."
        )
    if options.encoder_mode == "lora" and not model.config.encoder_lora:
        _add_encoder_lora(model, options.lora_hyperparameters)
    model.config.encoder_digest = compute_weights_digest(model.encoder) if options.encoder_mode == "frozen" else None
    return model, processor


def configure_lora(model: AllmModel, lora_config: dict[str, Any] | None) -> None:
    """Add a LoRA adapter to the LLM, and freeze every parameter that is not trained.

    Args:
        model: The result of `build_model`. If it has an adapter from `--init_from`, that adapter is trained further.
        lora_config: Arguments of `peft.LoraConfig`. With None, the LLM is frozen, and any adapter is merged into it.

    Raises:
        AllmError: If `lora_config` has an unsupported key, or no parameter is trainable.
    """
    unsupported_keys = (lora_config or {}).keys() - LORA_CONFIG_KEYS
    if unsupported_keys:
        raise AllmError(f"lora_config has {sorted(unsupported_keys)}, and supports only {sorted(LORA_CONFIG_KEYS)}.")
    if not lora_config and model.config.lora:
        model.remove_adapters(merged_adapter=SCORING_ADAPTER)
    elif lora_config and not model.config.lora:
        add_lora(model.llm, lora_config)
    model.config.lora = lora_config
    model.freeze_parameters()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise AllmError("The model has no trainable parameters. Use --llm_mode lora, or --encoder_mode finetune.")


def _add_encoder_lora(model: AllmModel, lora_config: dict[str, Any]) -> None:
    target_modules = find_called_linear_layers(
        model.encoder, [torch.randn(SAMPLING_RATE, generator=torch.Generator().manual_seed(0)) / 10], None
    )
    if not target_modules:
        raise AllmError("This encoder has no linear layers for --encoder_mode lora. Use frozen or finetune.")
    model.config.encoder_lora = {**lora_config, "target_modules": target_modules}
    add_lora(model.encoder, model.config.encoder_lora)


def _build_from_base_models(options: AudioLLMOptions, dtype: torch.dtype) -> tuple[AllmModel, AllmProcessor]:
    has_llm = options.llm != "none"
    omni_config = load_omni_config(options.llm) if has_llm else None
    if omni_config:
        encoder_mode = "frozen" if options.encoder_mode == "weighted" else options.encoder_mode
        overrides = {"encoder": [options.llm], "encoder_mode": encoder_mode, **OMNI_OVERRIDES}
        _override_options(options, overrides, reason="uses its own audio encoder")

    if has_llm:
        tokenizer = load_tokenizer(options.llm)
        tokenizer.add_tokens([AUDIO_TOKEN], special_tokens=True)
        audio_delimiters = ["", ""]
        if omni_config:
            delimiter_ids = [omni_config["audio_start_token_id"], omni_config["audio_end_token_id"]]
            audio_delimiters = tokenizer.convert_ids_to_tokens(delimiter_ids)
        processor = _build_processor(options, tokenizer, audio_delimiters)
    else:
        _override_options(options, LINEAR_HEAD_OVERRIDES, reason="takes no text input")
        # transformers requires a tokenizer in every processor. This one needs no files, and is never called.
        processor = AllmProcessor(ByT5Tokenizer(extra_ids=0), with_artefacts=options.artefacts)

    layer_counts = parse_layer_counts(options.encoder, options.encoder_layers)
    encoder_specs = [
        EncoderSpec(name, num_layers, options.pad_whisper, options.codebooks)
        for name, num_layers in zip(options.encoder, layer_counts, strict=True)
    ]
    encoder_family, encoder = load_encoder(*encoder_specs)
    llm = load_llm(options.llm, dtype) if has_llm else None
    llm_fields = _build_llm_config_fields(options.llm, llm, processor.tokenizer) if llm else {}
    config = AllmConfig(
        encoder_family=encoder_family,
        encoder_settings=encoder.settings,
        encoder_mode=options.encoder_mode,
        frames_per_token=max(1.0, encoder.frames_per_second / options.audio_tokens_per_second),
        projected=not omni_config,
        artefact_widths=list(artefacts.FEATURE_GROUP_SIZES) if options.artefacts else [],
        prototypes=options.prototypes,
        feature_dropout=options.feature_dropout,
        auxiliary_weight=options.auxiliary_weight,
        rationale_version=2,
        dtype=dtype,
        **llm_fields,
    )
    return AllmModel(config, encoder, llm), processor


def _override_options(options: AudioLLMOptions, overrides: dict[str, Any], reason: str) -> None:
    """Apply `overrides` to `options` in place, and warn about those that change a value."""
    changes = {name: value for name, value in overrides.items() if getattr(options, name) != value}
    if changes:
        flags = ", ".join(f"--{name} {format_cli_value(value)}" for name, value in changes.items())
        logger.warning("--llm %s %s, so this run has %s.", options.llm, reason, flags)
        vars(options).update(changes)


def _build_llm_config_fields(name: str, llm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Return the fields of `AllmConfig` that depend on the LLM."""
    answer_ids = {
        label: [*tokenizer.encode(f"<answer>{label}</answer>", add_special_tokens=False), tokenizer.eos_token_id]
        for label in ("real", "fake")
    }
    if answer_ids["real"] == answer_ids["fake"]:
        raise AllmError(f"The tokenizer of --llm {name} encodes 'real' and 'fake' identically. {SUPPORTED_LLMS_HINT}")
    return {
        "llm_settings": serialize_config(llm.config),
        "audio_token_id": tokenizer.convert_tokens_to_ids(AUDIO_TOKEN),
        "answer_ids": answer_ids,
        "tie_word_embeddings": bool(getattr(llm.config, "tie_word_embeddings", False)),
    }


def _build_processor(
    options: AudioLLMOptions, tokenizer: PreTrainedTokenizerBase, audio_delimiters: list[str]
) -> AllmProcessor:
    prompt = Prompt.load(options.prompt, options.grounding != "none")
    contents = {"system": prompt.system, "user": prompt.user}
    turns = [{"role": role, "content": content} for role, content in contents.items() if content]
    hint = 'If it does not support a system turn, pass a --prompt file with system: "".'
    with wrap_errors(f"The chat template of {options.llm} rejects the prompt", hint, jinja2.TemplateError):
        rendered_template = apply_template_without_thinking(tokenizer, turns, add_generation_prompt=True)
    if rendered_template.count("{audio}") != 1 or AUDIO_TOKEN in rendered_template:
        raise AllmError(f"--prompt {options.prompt} must contain the audio exactly once, as {{audio}} in `user`.")
    return AllmProcessor(
        tokenizer,
        chat=rendered_template,
        audio_marks=audio_delimiters,
        wording=asdict(prompt),
        grounding=options.grounding,
        compact_count=options.compact_features,
        with_artefacts=options.artefacts,
    )


def _load_initial_model(name: str, options: AudioLLMOptions, dtype: torch.dtype) -> tuple[AllmModel, AllmProcessor]:
    """Load the weights and the statistics of the saved model `name`, and apply the options that may change."""
    directory = resolve_model_directory(name)
    config = DetectorConfig.load(directory)
    saved_options = AudioLLMOptions(**config.options)
    _validate_unchanged_options(options, saved_options)
    with verify_model_files(directory, config):
        model, processor = load_model_and_processor(directory, dtype, keep_lora=True)
    model.config.encoder_mode = options.encoder_mode
    if model.llm is None:
        _override_options(options, LINEAR_HEAD_OVERRIDES, reason="takes no text input")
        return model, processor

    if options.prompt != saved_options.prompt:
        processor = _build_processor(options, processor.tokenizer, processor.audio_marks)
    elif options.grounding != "none" and "{grounding}" not in processor.chat:
        raise AllmError(f"The prompt of {name} has no {{grounding}} placeholder. Pass a --prompt that has one.")
    processor.grounding = options.grounding
    processor.compact_count = options.compact_features
    return model, processor


def _validate_unchanged_options(options: AudioLLMOptions, saved_options: AudioLLMOptions) -> None:
    """Raise `AllmError` if `options` changes the architecture of the `--init_from` model."""
    fixed_names = list(ARCHITECTURE_OPTIONS)
    if saved_options.lora_config and options.lora_config:
        fixed_names += LORA_OPTIONS
    if "weighted" in (saved_options.encoder_mode, options.encoder_mode):
        fixed_names.append("encoder_mode")
    requested_values = redact_local_paths(options)  # the saved options are redacted too
    for name in fixed_names:
        saved_value = getattr(saved_options, name)
        if requested_values[name] != saved_value:
            raise AllmError(
                f"--init_from {options.init_from} has --{name} {format_cli_value(saved_value)}, which cannot change."
            )
