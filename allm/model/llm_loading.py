"""Loading of the pretrained chat LLM and its tokenizer, from a causal language model or from Qwen2.5-Omni."""

from dataclasses import fields
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, Qwen2Config
lazy from transformers import Qwen2_5OmniThinkerConfig

from allm.encoders.qwen_omni import get_thinker_config
from allm.errors import AllmError
from allm.nn.packing import PACKED_ATTENTION_IMPLEMENTATION, is_packing_supported
from allm.utils.pretrained import (
    load_model_json,
    load_pretrained_strict,
    suppress_transformers_logging,
    wrap_download_errors,
)

SUPPORTED_LLMS_HINT = "Use Qwen2.5, Qwen3, Qwen2.5-Omni, another attention-only chat model, or --llm none."
OMNI_KEY_MAPPING = {r"^(thinker\.)?model\.(language_model\.)?": "model.", r"^thinker\.lm_head\.": "lm_head."}


def load_omni_config(name: str) -> dict[str, Any] | None:
    """Return the thinker config of the Hub model or directory `name`, or None if it is not Qwen2.5-Omni."""
    with wrap_download_errors("--llm", name):
        return get_thinker_config(load_model_json(name, "config.json"))


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Load the tokenizer of the Hub model or directory `name`.

    Raises:
        AllmError: If it cannot be loaded, or has no chat template or end-of-sequence token.
    """
    with wrap_download_errors("--llm", name), suppress_transformers_logging():
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.chat_template:
            tokenizer.chat_template = load_model_json(name, "chat_template.json").get("chat_template")
    if not tokenizer.chat_template or tokenizer.eos_token_id is None:
        raise AllmError(f"--llm {name} has no chat template. {SUPPORTED_LLMS_HINT}")
    return tokenizer


def load_llm(name: str, dtype: torch.dtype) -> PreTrainedModel:
    """Load the Hub model or directory `name` as a causal language model with packed attention.

    Raises:
        AllmError: If it cannot be loaded, or its architecture does not support sequence packing.
    """
    omni_config = load_omni_config(name)
    with wrap_download_errors("--llm", name):
        overrides = {}
        if omni_config:
            overrides = {"config": _convert_to_qwen2_config(omni_config), "key_mapping": dict(OMNI_KEY_MAPPING)}
        llm = load_pretrained_strict(AutoModelForCausalLM, name, dtype=dtype, **overrides)
    if llm._supports_attention_backend and llm._supports_sdpa:
        llm.set_attn_implementation(PACKED_ATTENTION_IMPLEMENTATION)
        if is_packing_supported(llm):
            return llm
    raise AllmError(f"--llm {name} is a {llm.config.model_type} model, which is not supported. {SUPPORTED_LLMS_HINT}")


def _convert_to_qwen2_config(omni_config: dict[str, Any]) -> Qwen2Config:
    """Convert Omni's text config. The model is Qwen2 with three position axes, which coincide without image input."""
    text_config = Qwen2_5OmniThinkerConfig(**omni_config).text_config.to_dict()
    rope_theta = text_config["rope_parameters"]["rope_theta"]
    text_config["rope_parameters"] = {"rope_type": "default", "rope_theta": rope_theta}
    text_config["tie_word_embeddings"] = False
    field_names = [field.name for field in fields(Qwen2Config)]
    return Qwen2Config(**{name: text_config[name] for name in field_names if name in text_config})
