"""Loading of a saved audio LLM."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from allm.model.configuration import AllmConfig
from allm.model.modeling import CHAT_ADAPTER, SCORING_ADAPTER, AllmModel
from allm.model.processing import AllmProcessor
from allm.nn.lora import DEFAULT_ADAPTER, merge_lora_state_dict
from allm.utils.error_handling import wrap_model_read_errors
from allm.utils.pretrained import check_missing_keys, suppress_transformers_logging


def load_model_and_processor(
    directory: Path, dtype: torch.dtype, keep_lora: bool = False, adapter: str = SCORING_ADAPTER
) -> tuple[AllmModel, AllmProcessor]:
    """Load the model and the processor that are saved in `directory`, on CPU.

    Args:
        directory: A local model directory.
        dtype: The dtype of the LLM's base weights and of matrix products.
        keep_lora: Keep all LoRA adapters separate, for further training.
        adapter: Without `keep_lora`, the adapter to merge into the LLM. The other is discarded.

    Raises:
        AllmError: If a file is damaged or a weight is missing.
    """
    with wrap_model_read_errors(directory), suppress_transformers_logging():
        processor = AllmProcessor.from_pretrained(directory, trust_remote_code=False)
        state_dict = _load_state_dict(directory)
        config = AllmConfig.from_pretrained(directory)
        if not keep_lora:
            check_missing_keys(directory, _merge_adapters(state_dict, config, adapter, dtype))
        model, loading_info = AllmModel.from_pretrained(
            None, config=config, state_dict=state_dict, dtype=dtype, output_loading_info=True
        )
    check_missing_keys(directory, loading_info["missing_keys"])
    model.merged_adapter = None if keep_lora else adapter
    return model, processor


def _merge_adapters(state_dict: dict[str, Tensor], config: AllmConfig, adapter: str, dtype: torch.dtype) -> set[str]:
    """Merge the encoder's adapter and the LLM's `adapter` in place, and return the adapter keys that are missing."""
    lora_config = config.chat_lora if adapter == CHAT_ADAPTER else config.lora
    missing_keys = merge_lora_state_dict(state_dict, "llm.", adapter, lora_config, dtype)
    missing_keys |= merge_lora_state_dict(state_dict, "encoder.", DEFAULT_ADAPTER, config.encoder_lora, torch.float32)
    config.lora = config.chat_lora = config.encoder_lora = None
    return missing_keys


def _load_state_dict(directory: Path) -> dict[str, Tensor]:
    state_dict: dict[str, Tensor] = {}
    index_path = directory / SAFE_WEIGHTS_INDEX_NAME
    file_names = (
        set(json.loads(index_path.read_bytes())["weight_map"].values()) if index_path.exists() else {SAFE_WEIGHTS_NAME}
    )
    for file_name in file_names:
        # A memory-mapped file would stay resident in addition to the weights that are converted for inference.
        state_dict = load_file(directory / Path(file_name).name, backend="pread") | state_dict
    return state_dict
