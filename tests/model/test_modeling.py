"""The packed forward pass against a reference: one clip at a time, with eager attention and the full head."""

import copy

import pytest
import torch
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm import AllmError
from allm.audio_llm.building import build_model, configure_lora
from allm.audio_llm.options import AudioLLMOptions
from allm.eval.bench.precision import compute_reference_score_and_loss
from allm.grounding.feature_sets import compute_reference_percentiles
from allm.utils.devices import resolve_dtype

CLIPS = [
    (synthesize_speech(seconds, seed, fake=seed % 2), SAMPLING_RATE)
    for seed, seconds in enumerate((1.0, 2.2, 0.6, 1.4))
]
LABELS = torch.tensor([1, 0, 1, 0])
HAS_BFLOAT16 = resolve_dtype("auto", torch.device("cpu")) == torch.bfloat16


@pytest.fixture
def model_factory(base_model_factory):
    """A function that returns an untrained model with a nonzero LoRA update, and its processor."""

    def build_untrained_model(llm="qwen2", encoder="whisper", dtype=torch.float32, **overrides):
        torch.manual_seed(0)
        settings = {"audio_tokens_per_second": 3, "feature_dropout": 0, "auxiliary_weight": 0, **overrides}
        options = AudioLLMOptions(encoder=base_model_factory(encoder), llm=base_model_factory(llm), **settings)
        model, processor = build_model(options, dtype)
        configure_lora(model, options.lora_config)
        feature_values = [processor.extract_features(waveform) for waveform, _ in CLIPS[:3]]
        processor.usual = compute_reference_percentiles(feature_values)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        return model.eval(), processor

    return build_untrained_model


def copy_with_eager_attention(model):
    reference_model = copy.deepcopy(model)
    reference_model.llm.set_attn_implementation("eager")
    return reference_model


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"llm": "qwen3", "encoder": "xls-r", "encoder_mode": "weighted", "grounding": "none"},
        {"llm": "llama", "encoder": "wav2vec2", "prompt": "paper", "audio_tokens_per_second": 50},
        {"llm": "sliding", "llm_mode": "frozen"},
        {"grounding": "full", "artefacts": False},
    ],
    ids=str,
)
@torch.no_grad()
def test_scores_match_reference_in_any_batch(model_factory, overrides):
    model, processor = model_factory(**overrides)
    reference_model = copy_with_eager_attention(model)
    expected = torch.stack(
        [compute_reference_score_and_loss(reference_model, processor, clip, True)[0] for clip in CLIPS]
    )
    assert expected.std() > 0.01

    optimized_model, _ = model_factory(**overrides)
    optimized_model.optimize_for_inference()
    for tested_model in (model, optimized_model):
        for indices in ([0], [2], [0, 1, 2, 3], [3, 1], [2, 2, 0]):
            scores = tested_model(**processor([CLIPS[index] for index in indices])).scores
            torch.testing.assert_close(scores, expected[indices], atol=1e-3, rtol=0)


@pytest.mark.parametrize("use_checkpointing", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        {"llm_mode": "lora"},
        {"llm_mode": "frozen"},
        {"llm_mode": "frozen", "llm": "sliding", "encoder_mode": "weighted"},
        {"llm_mode": "frozen", "prompt": "paper"},
    ],
    ids=str,
)
def test_gradients_match_reference(model_factory, overrides, use_checkpointing):
    model, processor = model_factory(**{"encoder_mode": "finetune", **overrides})
    reference_model = copy_with_eager_attention(model)
    clip_losses = [
        compute_reference_score_and_loss(reference_model, processor, clip, label)[1]
        for clip, label in zip(CLIPS, LABELS, strict=True)
    ]
    expected_loss = sum(clip_losses) / len(CLIPS)
    expected_loss.backward()

    if use_checkpointing:
        model.activation_checkpointing_enable()
    loss = model.train()(**processor(CLIPS), labels=LABELS).loss
    loss.backward()

    torch.testing.assert_close(loss, expected_loss, atol=1e-3, rtol=0)
    for (name, parameter), reference in zip(model.named_parameters(), reference_model.parameters(), strict=True):
        if parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, reference.grad, atol=1e-3, rtol=1e-3, msg=name)


@torch.no_grad()
def test_bfloat16_model_returns_float32_scores_close_to_float32_model(model_factory):
    model, processor = model_factory(dtype=torch.bfloat16)
    scores = model.optimize_for_inference()(**processor(CLIPS)).scores
    float32_model, _ = model_factory()
    torch.testing.assert_close(scores, float32_model(**processor(CLIPS)).scores, atol=0.15, rtol=0)
    assert scores.dtype == torch.float32
    assert (scores != scores.bfloat16().float()).all()


@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs bfloat16 instructions")
@torch.no_grad()
def test_bfloat16_scores_are_batch_invariant(model_factory):
    model, processor = model_factory(encoder="wav2vec2", dtype=torch.bfloat16)
    batch_scores = model.optimize_for_inference()(**processor(CLIPS)).scores
    single_scores = torch.cat([model(**processor(clip)).scores for clip in CLIPS])
    torch.testing.assert_close(single_scores, batch_scores, atol=1e-4, rtol=0)


def test_build_model_rejects_llm_without_packing_support(model_factory):
    with pytest.raises(AllmError, match="not supported"):
        model_factory(llm="hybrid")
