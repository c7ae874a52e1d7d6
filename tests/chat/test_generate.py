"""The model must behave like transformers' own audio LLMs."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from support.tiny_models import SAMPLING_RATE, synthesize_speech
from transformers import AutoModel, AutoProcessor, TextIteratorStreamer, Trainer, TrainingArguments

import allm.hf
from allm.chat import generation
from allm.errors import AllmError

WAVEFORMS = [synthesize_speech(1, 1003, fake=True), synthesize_speech(2.4, 3)]
CHAT_KWARGS = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
REPLY_LENGTH = 8


@pytest.fixture
def model(chat_model_directory):
    return AutoModel.from_pretrained(chat_model_directory)


@pytest.fixture(scope="module")
def processor(chat_model_directory):
    return AutoProcessor.from_pretrained(chat_model_directory)


def build_messages(waveform, question, answer=None):
    messages = [{"role": "user", "content": [{"type": "audio", "audio": waveform}, {"type": "text", "text": question}]}]
    return [*messages, {"role": "assistant", "content": answer}] if answer else messages


def generate_reply_ids(model, inputs, **kwargs):
    return model.generate(**inputs, max_new_tokens=REPLY_LENGTH, **kwargs)[:, inputs.input_ids.shape[1] :]


@torch.no_grad()
def test_batched_generate_matches_loop_without_cache(model, processor):
    chats = [build_messages(WAVEFORMS[0], "Why?"), build_messages(WAVEFORMS[1], "Where is it fake, if anywhere?")]
    batch_ids = generate_reply_ids(model, processor.apply_chat_template(chats, **CHAT_KWARGS), add_findings=False)
    for chat, reply_ids in zip(chats, batch_ids, strict=True):
        inputs = processor.apply_chat_template(chat, **CHAT_KWARGS)
        input_ids = inputs.pop("input_ids")
        del inputs["attention_mask"]
        for _ in range(REPLY_LENGTH):
            next_id = model(input_ids=input_ids, **inputs).logits[:, -1:].argmax(dim=-1)
            input_ids = torch.cat([input_ids, next_id], dim=1)
        assert reply_ids.tolist() == input_ids[0, -REPLY_LENGTH:].tolist()


@torch.no_grad()
def test_logits_depend_on_audio_and_question(model, processor):
    def compute_logits(waveform, question):
        return model(**processor.apply_chat_template(build_messages(waveform, question), **CHAT_KWARGS)).logits[
            0, -1, :-1
        ]

    logits = compute_logits(WAVEFORMS[0], "Why?")
    assert not torch.allclose(logits, compute_logits(WAVEFORMS[1][:SAMPLING_RATE], "Why?"), atol=1e-5)
    assert not torch.allclose(logits, compute_logits(WAVEFORMS[0], "Who?"), atol=1e-5)


def test_generate_with_findings_matches_raw_conversation(model, processor, chat_model_directory, monkeypatch):
    monkeypatch.setattr(generation, "MAX_REPLY_TOKENS", REPLY_LENGTH)
    detector = allm.load(chat_model_directory)
    question = "How is the jitter?"
    waveforms = [*WAVEFORMS, np.zeros(SAMPLING_RATE, np.float32)]
    inputs = processor.apply_chat_template(
        [build_messages(waveform, question) for waveform in waveforms], **CHAT_KWARGS
    )
    *replies, silence_reply = processor.batch_decode(generate_reply_ids(model, inputs), skip_special_tokens=True)
    for waveform, reply in zip(WAVEFORMS, replies, strict=True):
        assert reply == detector.conversation((waveform, SAMPLING_RATE)).generate_raw_reply(question, "")
    assert silence_reply.startswith("I cannot")
    assert not model.merged_adapter


def test_generate_supports_sampling_beams_processors_and_streamer(model, processor):
    inputs = processor(audio=WAVEFORMS[0], text="Why?")
    torch.manual_seed(0)
    samples = generate_reply_ids(model, inputs, do_sample=True, num_return_sequences=3, repetition_penalty=1.2)
    assert len(samples.unique(dim=0)) == 3
    assert len(generate_reply_ids(model, inputs, num_beams=2)) == 1

    streamer = TextIteratorStreamer(processor.tokenizer, skip_prompt=True)
    greedy_ids = generate_reply_ids(model, inputs, streamer=streamer)[0]
    assert "".join(streamer) == processor.tokenizer.decode(greedy_ids)
    assert generate_reply_ids(model, inputs, suppress_tokens=greedy_ids[:1].tolist())[0, 0] != greedy_ids[0]


def test_labels_cover_assistant_turns_and_fast_loss_matches(model, processor):
    follow_up = [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Quite."}]
    rows = [
        {"messages": [*build_messages(WAVEFORMS[0], "What is it?", "A vowel."), *follow_up]},
        {"messages": build_messages(WAVEFORMS[1], "What?", "Noise.")},
    ]
    inputs = processor.collate_conversations(rows)
    labeled_texts = [processor.tokenizer.decode(labels[labels != -100]) for labels in inputs.labels]
    assert labeled_texts == ["A vowel.<|im_end|>Quite.<|im_end|>", "Noise.<|im_end|>"]
    output = model(**inputs)
    assert output.logits.shape[:2] == inputs.input_ids.shape
    assert model(**inputs, skip_logits=True).loss.item() == pytest.approx(output.loss.item(), abs=1e-4)


def test_stock_trainer_reduces_loss_and_keeps_scores(model, processor, tmp_path):
    rows = [{"messages": build_messages(waveform, "What is it?", "A vowel.")} for waveform in WAVEFORMS]
    scoring_inputs = processor(WAVEFORMS[0])
    initial_scores = model(**scoring_inputs).scores
    initial_loss = model(**processor.collate_conversations(rows)).loss.item()

    model.freeze_parameters("chat")
    args = TrainingArguments(tmp_path, max_steps=10, learning_rate=0.01, remove_unused_columns=False, use_cpu=True)
    Trainer(model, args, data_collator=processor.collate_conversations, train_dataset=rows).train()
    model.save_pretrained(tmp_path / "saved")

    saved_model = AutoModel.from_pretrained(tmp_path / "saved")
    assert saved_model(**processor.collate_conversations(rows)).loss.item() < 0.9 * initial_loss
    assert torch.equal(saved_model(**scoring_inputs).scores, initial_scores)


@torch.no_grad()
def test_peft_opens_saved_adapter(model, chat_model_directory):
    input_ids = torch.tensor([[5, 6, 7]])
    expected_logits = model(input_ids=input_ids).logits[..., : model.llm.config.vocab_size]
    model.remove_adapters()
    peft_model = PeftModel.from_pretrained(model.llm, chat_model_directory / "adapters/chat")
    torch.testing.assert_close(peft_model(input_ids=input_ids).logits, expected_logits)


def test_model_merged_for_scoring_rejects_conversation(chat_model_directory):
    with pytest.raises(AllmError, match="merged for inference"):
        allm.load(chat_model_directory).model(input_ids=torch.tensor([[5]]))
