"""Saving a copy of a model in which only the chat adapter differs."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from allm.audio_llm.detector import AudioLLMDetector
from allm.model.modeling import CHAT_ADAPTER, AllmModel
from allm.nn.lora import save_peft_adapter
from allm.storage.staging import stage_model_directory


def save_with_chat_adapter(
    detector: AudioLLMDetector, model: AllmModel, output_directory: Path, report: dict[str, Any]
) -> None:
    """Copy the directory of `detector`, with the chat adapter of `model`, and add `report` to `training.json`.

    All other weights are copied from the stored files. Saving `model` would round them to the dtype that it was loaded
    with, which would change the scores.
    """
    assert model.config.chat_lora is not None
    adapter_weights = {
        name: parameter.detach().cpu() for name, parameter in model.named_parameters() if f".{CHAT_ADAPTER}." in name
    }
    with stage_model_directory(output_directory, detector.config) as directory:
        detector.save(directory)
        for path in directory.glob("model*.safetensors"):
            weights = load_file(path, backend="pread")
            save_file({name: adapter_weights.get(name, weights[name]) for name in weights}, path, {"format": "pt"})
        save_peft_adapter(model.llm, CHAT_ADAPTER, model.config.chat_lora, directory / "adapters/chat")
        report_path = directory / "training.json"
        previous_report = json.loads(report_path.read_bytes()) if report_path.exists() else {}
        report_path.write_text(json.dumps(previous_report | report, indent=2) + "\n", "utf-8")
