from types import SimpleNamespace

import pytest
import torch

from allm.nn.attention import compute_attention
from allm.utils.devices import resolve_dtype

HAS_BFLOAT16 = resolve_dtype("auto", torch.device("cpu")) == torch.bfloat16


def build_random_mask(mask_type, num_tokens):
    """Return a mask under which every query attends to the first key, or None if `mask_type` needs no mask."""
    shapes = {"padding": (2, 1, 1, num_tokens), "arbitrary": (2, 1, num_tokens, num_tokens)}
    if mask_type not in shapes:
        return None
    mask = torch.rand(shapes[mask_type]) < 0.7
    mask[..., 0] = True
    return mask


@pytest.mark.parametrize("mask_type", ["causal", "none", "padding", "arbitrary"])
@pytest.mark.parametrize(("num_tokens", "num_key_heads"), [(1, 2), (37, 4), (300, 1)])
def test_bfloat16_attention_matches_float32_with_large_key_bias(mask_type, num_tokens, num_key_heads):
    torch.manual_seed(0)
    query = torch.randn(2, 4, num_tokens, 16)
    key = torch.randn(2, num_key_heads, num_tokens, 16) + 60
    value = torch.randn(2, num_key_heads, num_tokens, 16)
    bfloat16_inputs = [tensor.bfloat16().requires_grad_() for tensor in (query, key, value)]
    float32_inputs = [tensor.detach().float().requires_grad_() for tensor in bfloat16_inputs]
    mask = build_random_mask(mask_type, num_tokens)
    module = SimpleNamespace(is_causal=mask_type == "causal", num_key_value_groups=4 // num_key_heads)

    actual, _ = compute_attention(module, *bfloat16_inputs, mask)
    expected, _ = compute_attention(module, *float32_inputs, mask)
    output_gradient = torch.randn_like(expected)
    (actual * output_gradient).sum().backward()
    (expected * output_gradient).sum().backward()

    torch.testing.assert_close(actual.float(), expected, atol=0.04, rtol=0.02)
    for bfloat16_input, float32_input in zip(bfloat16_inputs, float32_inputs, strict=True):
        torch.testing.assert_close(bfloat16_input.grad.float(), float32_input.grad, atol=0.1, rtol=0.05)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs bfloat16 instructions")
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(("length", "padded_length"), [(57, 66), (147, 200)])
def test_bfloat16_attention_is_bitwise_invariant_to_padding(is_causal, length, padded_length):
    torch.manual_seed(0)
    inputs = torch.randn(3, 8, 12, padded_length, 64).bfloat16()
    mask = None if is_causal else (torch.arange(padded_length) < length).expand(8, 1, 1, -1)
    module = SimpleNamespace(is_causal=is_causal)
    padded_output, _ = compute_attention(module, *inputs, mask)
    unpadded_output, _ = compute_attention(module, *inputs[..., :length, :], None)
    assert torch.equal(padded_output[:, :length], unpadded_output)
