"""Linear layers for bfloat16 inference on CPU, with the weight converted once to oneDNN's memory layout.

torch otherwise converts the weight in every call, which takes a third of the time for one clip and a tenth for a batch.
"""

import torch
from torch import Tensor, nn

EXPECTED_TOKEN_COUNT = 512  # the input size for which oneDNN optimizes the layout


class PrepackedLinear(nn.Module):
    """An inference-only linear layer. It has no gradients, and cannot be saved or moved to another device."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), EXPECTED_TOKEN_COUNT)
        self.bias = linear.bias

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Apply the layer in bfloat16."""
        return torch.ops.mkldnn._linear_pointwise(
            hidden_states.bfloat16(), self.packed_weight, self.bias, "none", [], ""
        )


def prepack_linear_layers(module: nn.Module) -> None:
    """Replace each bfloat16 CPU `nn.Linear` in `module` with a `PrepackedLinear`, if oneDNN supports bfloat16."""
    # Only the names are collected, so that each original weight is freed as soon as its layer is replaced.
    names = [name for name, layer in module.named_modules() if _is_prepackable(layer)]
    for name in names:
        module.set_submodule(name, PrepackedLinear(module.get_submodule(name)))  # type: ignore[arg-type]


def _is_prepackable(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Linear)
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.bfloat16
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
