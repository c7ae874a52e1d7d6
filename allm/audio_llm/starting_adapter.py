"""Chat adapters that ship with allm, so that a short training run need not learn the built-in tasks from scratch."""

import json
from pathlib import Path
from typing import Any

import torch
import xxhash

from allm.model.modeling import CHAT_ADAPTER, AllmModel
from allm.nn.lora import load_peft_adapter, save_peft_adapter

ADAPTERS_DIRECTORY = Path(__file__).parent / "adapters"
BASE_MODEL_FILE_NAME = "base_model.json"
CHAT_LORA_CONFIG: dict[str, Any] = {"r": 8, "lora_alpha": 16}
NUM_DIGEST_ROWS = 256


def load_starting_adapter(model: AllmModel) -> bool:
    """Initialize the chat adapter from the one that was trained on the model's LLM, and return whether there is one."""
    digest = _compute_llm_digest(model)
    for path in ADAPTERS_DIRECTORY.glob(f"*/{BASE_MODEL_FILE_NAME}"):
        if json.loads(path.read_bytes())["embedding_digest"] == digest:
            load_peft_adapter(model.llm, CHAT_ADAPTER, path.parent)
            return True
    return False


def save_starting_adapter(model: AllmModel, llm_name: str, directory: Path) -> None:
    """Write the chat adapter in peft's format, with the digest that identifies its LLM."""
    lora_config = {**CHAT_LORA_CONFIG, "base_model_name_or_path": llm_name}
    save_peft_adapter(model.llm, CHAT_ADAPTER, lora_config, directory, torch.float16)
    metadata = {"embedding_digest": _compute_llm_digest(model)}
    (directory / BASE_MODEL_FILE_NAME).write_text(json.dumps(metadata) + "\n", "utf-8")


def _compute_llm_digest(model: AllmModel) -> str:
    """Identify the LLM by its first token embeddings, which a local copy and either dtype preserve."""
    rows = model.llm.get_input_embeddings().weight[:NUM_DIGEST_ROWS].detach().bfloat16()
    return xxhash.xxh3_64_hexdigest(rows.view(torch.int16).cpu().numpy().tobytes())
