"""LoRA through peft, applied in place so that the module keeps its class. Inference does not import peft."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
lazy from peft import LoraConfig, inject_adapter_in_model

from allm.nn.weight_sharing import copy_with_replacements

DEFAULT_ADAPTER = "default"
PEFT_CONFIG_NAME = "adapter_config.json"
PEFT_WEIGHTS_NAME = "adapter_model.safetensors"
PEFT_KEY_PREFIX = "base_model.model."
BASE_WEIGHT_SUFFIX = "base_layer.weight"
ADAPTER_KEY_PATTERN = re.compile(r"\.lora_[AB]\.\w+\.weight$")

DITHER_PERIOD = 1 << 16  # the number of values of the 16 bits that float32 has in addition to bfloat16
DITHER_STEP = 40_503  # DITHER_PERIOD / golden ratio: its multiples take each of those values once, evenly spread


def add_lora(module: nn.Module, lora_config: dict[str, Any], adapter: str = DEFAULT_ADAPTER) -> None:
    """Add a float32 adapter, by default to every linear layer. `lora_config` holds `peft.LoraConfig` arguments."""
    peft_config = LoraConfig(**{"target_modules": "all-linear", **lora_config})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        inject_adapter_in_model(peft_config, module, adapter)
    for parameter in get_adapter_parameters(module, adapter).values():
        parameter.data = parameter.data.float()  # bfloat16 would round small updates to zero


@torch.no_grad()
def find_called_linear_layers(module: nn.Module, *inputs: Any) -> list[str]:
    """Return the names of the linear layers that `module(*inputs)` calls.

    An adapter has no effect on a layer whose weight is read directly, as in WavLM's attention.
    """
    called_names: dict[str, None] = {}
    hooks = [
        layer.register_forward_hook(lambda *_, name=name: called_names.setdefault(name))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    module(*inputs)
    for hook in hooks:
        hook.remove()
    return list(called_names)


def get_adapter_parameters(module: nn.Module, adapter: str) -> dict[str, nn.Parameter]:
    """Return the parameters of `adapter` under the keys of peft's file format."""
    suffixes = (f".lora_A.{adapter}.weight", f".lora_B.{adapter}.weight")
    return {
        PEFT_KEY_PREFIX + name.removesuffix(f"{adapter}.weight") + "weight": parameter
        for name, parameter in module.named_parameters()
        if name.endswith(suffixes)
    }


def activate_adapter(module: nn.Module, adapter: str) -> None:
    """Make `adapter` the only active one. Unlike peft's `set_adapter`, keep `requires_grad` unchanged."""
    for layer in _find_lora_layers(module).values():
        layer._active_adapter = [adapter]


def save_peft_adapter(
    module: nn.Module, adapter: str, lora_config: dict[str, Any], directory: Path, dtype: torch.dtype = torch.float32
) -> None:
    """Write `adapter` in the format that `peft.PeftModel.from_pretrained` loads onto the base model."""
    tensors = {key: parameter.detach().to(dtype) for key, parameter in get_adapter_parameters(module, adapter).items()}
    target_modules = sorted({name.rpartition(".")[2] for name in _find_lora_layers(module)})
    peft_config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": target_modules, **lora_config}
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / PEFT_WEIGHTS_NAME, {"format": "pt"})
    (directory / PEFT_CONFIG_NAME).write_text(json.dumps(peft_config, indent=2) + "\n", "utf-8")


@torch.no_grad()
def load_peft_adapter(module: nn.Module, adapter: str, directory: Path) -> None:
    """Copy the weights of the peft adapter in `directory` into `adapter`."""
    tensors = load_file(directory / PEFT_WEIGHTS_NAME)
    for key, parameter in get_adapter_parameters(module, adapter).items():
        parameter.copy_(tensors[key])


def merge_lora_weight(weight: Tensor, lora_b: Tensor, lora_a: Tensor, scaling: float, dtype: torch.dtype) -> Tensor:
    """Return `weight + scaling * lora_b @ lora_a` in `dtype`.

    Much of the update is smaller than half a bfloat16 step, so rounding to nearest would discard it and shift every
    score. A fixed dither preserves the update on average, and leaves a weight with a zero update unchanged.
    """
    merged_weight = torch.addmm(weight.float(), lora_b.float(), lora_a.float(), alpha=scaling).contiguous()
    if dtype == torch.bfloat16:
        dither = (torch.arange(DITHER_PERIOD, device=merged_weight.device) * DITHER_STEP % DITHER_PERIOD).int()
        for bits in merged_weight.view(torch.int32).view(-1).split(DITHER_PERIOD):
            bits.add_(dither[: len(bits)])
            bits.bitwise_and_(-DITHER_PERIOD)
    return merged_weight.to(dtype)


def merge_lora(module: nn.Module, adapter: str = DEFAULT_ADAPTER) -> None:
    """Merge `adapter` into the base layers in place, and discard all other adapters."""
    for name in list(_find_lora_layers(module)):  # one layer at a time, so that each old weight is freed
        module.set_submodule(name, _merge_layer(module.get_submodule(name), adapter))
    vars(module).pop("peft_config", None)


def copy_with_merged_lora[ModuleT: nn.Module](module: ModuleT, adapter: str) -> ModuleT:
    """Return a copy of `module` with `adapter` merged. It shares every other weight, and `module` is unchanged."""

    def get_replacement(name: str, layer: nn.Module) -> nn.Module | None:
        return _merge_layer(layer, adapter) if hasattr(layer, "lora_A") else None

    return cast(ModuleT, copy_with_replacements(module, get_replacement))


def merge_lora_state_dict(
    state_dict: dict[str, Tensor], prefix: str, adapter: str, lora_config: dict[str, Any] | None, dtype: torch.dtype
) -> set[str]:
    """Do `merge_lora` on the keys under `prefix` in place, which is a second faster than building the adapters.

    Args:
        state_dict: The weights of a model whose layers peft has wrapped.
        prefix: The name of the adapted submodule, with its trailing dot.
        adapter: The name of the adapter to merge.
        lora_config: Its `peft.LoraConfig` arguments, or None if the model does not have this adapter.
        dtype: The dtype of the merged weights.

    Returns:
        The adapter keys that `state_dict` lacks.
    """
    missing_keys: set[str] = set()
    for key in [key for key in state_dict if key.startswith(prefix) and ".base_layer." in key]:
        tensor = state_dict.pop(key)
        if lora_config and key.endswith(BASE_WEIGHT_SUFFIX):
            adapter_keys = [
                key.replace(BASE_WEIGHT_SUFFIX, f"{name}.{adapter}.weight") for name in ("lora_B", "lora_A")
            ]
            missing_keys |= {adapter_key for adapter_key in adapter_keys if adapter_key not in state_dict}
            if not missing_keys:
                lora_b, lora_a = (state_dict[adapter_key] for adapter_key in adapter_keys)
                tensor = merge_lora_weight(tensor, lora_b, lora_a, lora_config["lora_alpha"] / lora_config["r"], dtype)
        state_dict[key.replace(".base_layer.", ".")] = tensor
    for key in [key for key in state_dict if key.startswith(prefix) and ADAPTER_KEY_PATTERN.search(key)]:
        del state_dict[key]
    return missing_keys


def _find_lora_layers(module: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")}


@torch.no_grad()
def _merge_layer(layer: Any, adapter: str) -> nn.Module:
    """Return a linear layer that equals the peft `layer` with `adapter` active."""
    base_layer = layer.get_base_layer()
    if adapter not in layer.lora_A:
        return base_layer
    weight = base_layer.weight
    lora_b, lora_a = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
    merged_layer = nn.Linear(base_layer.in_features, base_layer.out_features, bias=False, device="meta")
    merged_weight = merge_lora_weight(weight, lora_b, lora_a, layer.scaling[adapter], weight.dtype)
    merged_layer.weight = nn.Parameter(merged_weight, requires_grad=False)
    merged_layer.bias = base_layer.bias
    return merged_layer
