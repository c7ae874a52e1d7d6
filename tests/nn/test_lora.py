import pytest
import torch

from allm.model.loading import load_model_and_processor
from allm.nn.lora import merge_lora, merge_lora_weight

BFLOAT16_STEP = 2**-7  # between 1 and 2


def test_state_dict_merge_matches_peft_delta_weight(model_directory):
    merged_model, _ = load_model_and_processor(model_directory, torch.float32)
    adapted_model, _ = load_model_and_processor(model_directory, torch.float32, keep_lora=True)
    adapted_layer = adapted_model.llm.model.layers[0].self_attn.q_proj
    merged_layer = merged_model.llm.model.layers[0].self_attn.q_proj
    delta_weight = adapted_layer.get_delta_weight("default")
    assert delta_weight.abs().max() > 1e-3
    torch.testing.assert_close(merged_layer.weight, adapted_layer.weight + delta_weight)

    merge_lora(adapted_model.llm)
    torch.testing.assert_close(merged_model.llm.state_dict(), adapted_model.llm.state_dict())


@pytest.mark.parametrize("update", [0.0, 1e-4, -1e-4])
@pytest.mark.parametrize("sign", [1, -1])
def test_bfloat16_merge_preserves_mean_of_small_update(update, sign):
    magnitudes = 1 + 0.9 * torch.rand(300, 500, generator=torch.Generator().manual_seed(0))
    weight = sign * magnitudes.bfloat16()
    merged_weight = merge_lora_weight(weight, torch.ones(300, 1), torch.ones(1, 500), update, torch.bfloat16)
    difference = merged_weight.float() - weight.float()
    assert float(difference.mean()) == pytest.approx(update, rel=0.02)
    assert difference.abs().max() <= (BFLOAT16_STEP if update else 0)
