"""The prompts on Qwen's real vocabulary, and Qwen2.5-Omni against its transformers implementation."""

import base64
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from support.tiny_models import CHAT_TEMPLATE, SAMPLING_RATE, synthesize_speech
from transformers.convert_slow_tokenizer import bytes_to_unicode

from allm.audio_llm.building import build_model, configure_lora
from allm.audio_llm.options import AudioLLMOptions
from allm.grounding.feature_sets import compute_reference_percentiles

REAL_ANSWER_IDS = [27, 9217, 29, 7951, 522, 9217, 29, 151645]
FAKE_ANSWER_IDS = [27, 9217, 29, 30570, 522, 9217, 29, 151645]
GENERATION_PROMPT_IDS = [151644, 77091, 198]


def convert_tiktoken_vocabulary(content):
    """Return the vocabulary and the BPE merges of a `.tiktoken` file."""
    byte_characters = bytes_to_unicode()
    vocabulary = {}
    for line in content.splitlines():
        encoded_token, rank = line.split()
        token = "".join(byte_characters[byte] for byte in base64.b64decode(encoded_token))
        vocabulary[token] = int(rank)
    merges = []
    for token in vocabulary:
        for index in range(1, len(token)):
            if token[:index] in vocabulary and token[index:] in vocabulary:
                merges.append((token[:index], token[index:]))
    merges.sort(key=lambda pair: (vocabulary["".join(pair)], vocabulary[pair[0]], vocabulary[pair[1]]))
    return vocabulary, merges


def build_lora_model(**settings):
    options = AudioLLMOptions(**settings)
    model, processor = build_model(options, torch.float32)
    configure_lora(model, options.lora_config)
    return model, processor


@pytest.fixture(scope="module")
def qwen_directory(tmp_path_factory):
    """A tiny Qwen2 with the vocabulary from the Qwen team's qwen-agent wheel, which `make test` downloads."""
    wheel_path = next((Path(__file__).parents[2] / ".venv/share").glob("qwen_agent-*.whl"), None)
    if not wheel_path:
        pytest.skip("the qwen-agent wheel is absent; run make test")
    with zipfile.ZipFile(wheel_path) as wheel:
        vocabulary, merges = convert_tiktoken_vocabulary(wheel.read("qwen_agent/utils/qwen.tiktoken"))
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges, chat_template=CHAT_TEMPLATE)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.eos_token = "<|im_end|>"
    config = transformers.Qwen2Config(
        vocab_size=151_936,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    directory = tmp_path_factory.mktemp("qwen")
    tokenizer.save_pretrained(directory)
    transformers.Qwen2ForCausalLM(config).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("prompt", "grounding", "min_length", "max_length"), [("default", "compact", 35, 65), ("paper", "full", 1300, 1600)]
)
def test_prompt_tokenization_with_qwen_vocabulary(
    base_model_factory, qwen_directory, prompt, grounding, min_length, max_length
):
    model, processor = build_lora_model(
        encoder=base_model_factory("whisper"), llm=qwen_directory, prompt=prompt, grounding=grounding
    )
    processor.usual = compute_reference_percentiles([processor.extract_features(synthesize_speech())])
    assert model.config.answer_ids == {"real": REAL_ANSWER_IDS, "fake": FAKE_ANSWER_IDS}

    inputs = processor((synthesize_speech(2), SAMPLING_RATE))
    token_ids = inputs.input_ids[0].tolist()
    assert token_ids[-3:] == GENERATION_PROMPT_IDS
    assert min_length < len(token_ids) < max_length
    answered_prompt = processor.decode(token_ids) + "<answer>real</answer>"
    assert processor.tokenizer.encode(answered_prompt) == token_ids + REAL_ANSWER_IDS[:-1]
    assert model(**inputs).scores.isfinite().all()


@torch.no_grad()
def test_omni_scores_match_transformers_implementation(base_model_factory):
    omni_directory = base_model_factory("omni")
    model, processor = build_lora_model(llm=omni_directory, grounding="none")
    reference_model = transformers.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(omni_directory)
    feature_extractor = transformers.WhisperFeatureExtractor(128)
    real_ids = model.config.answer_ids["real"]
    fake_ids = model.config.answer_ids["fake"]
    verdict_index = next(index for index, token_id in enumerate(real_ids) if token_id != fake_ids[index])

    waveforms = [synthesize_speech(2.53), synthesize_speech(1, 1)]
    scores = model.eval()(**processor([(waveform, SAMPLING_RATE) for waveform in waveforms])).scores
    for waveform, score in zip(waveforms, scores, strict=True):
        mel = feature_extractor(waveform, sampling_rate=SAMPLING_RATE, return_attention_mask=True, return_tensors="pt")
        frame_count = (int(mel.attention_mask.sum()) - 1) // 2 + 1  # after the strided convolution
        token_count = (frame_count - 2) // 2 + 1  # after average pooling
        text = processor.chat.format(grounding="", audio=f"<|audio_bos|>{'<|AUDIO|>' * token_count}<|audio_eos|>")
        input_ids = torch.tensor([processor.tokenizer.encode(text) + real_ids[:verdict_index]])
        logits = reference_model(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            input_features=mel.input_features,
            feature_attention_mask=mel.attention_mask,
        ).logits[0, -1]
        expected = logits[real_ids[verdict_index]] - logits[fake_ids[verdict_index]]
        torch.testing.assert_close(score, expected, atol=1e-3, rtol=0)
