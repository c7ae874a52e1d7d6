import json
from pathlib import Path

import pytest
import torch
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio
from transformers import AutoModel

import allm.hf
from allm.audio_llm import chat_training, starting_adapter
from allm.nn.lora import get_adapter_parameters

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1/audio-llm-rationales"
CLIPS = [(synthesize_speech(1, 900, is_fake), SAMPLING_RATE) for is_fake in (False, True)]
QUESTION = "Is there a whistle?"
ANSWERS = {False: "quiet", True: "tone"}


def write_manifest(directory, row_count, **extra_fields):
    """Write rows without labels, whose answer says whether the clip contains tones."""
    rows = []
    for index in range(row_count):
        has_tones = bool(index % 2)
        write_audio(directory / f"{index}.wav", synthesize_speech(1, index, has_tones))
        rows.append({"path": f"{index}.wav", "question": QUESTION, "answer": ANSWERS[has_tones], **extra_fields})
    path = directory / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_chat_only_training_keeps_scores_of_format1_model(chat_model_directory):
    original_results = allm.load(FORMAT1_DIRECTORY).detect(CLIPS)
    results = allm.load(chat_model_directory).detect(CLIPS)
    assert [result.score for result in results] == [result.score for result in original_results]


def test_model_learns_task_from_audio_without_labels(training_flags_factory, run_cli, tmp_path):
    settings = {"grounding": "none", "artefacts": False, "chat_epochs": 40, "writer_learning_rate": 0.02}
    flags = training_flags_factory(tmp_path / "model", data=write_manifest(tmp_path, 32), **settings)
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0, stderr

    detector = allm.load(tmp_path / "model")
    assert detector.detect(CLIPS[0]).verdict == "undetermined"
    for seed in range(900, 906):
        has_tones = bool(seed % 2)
        conversation = detector.conversation((synthesize_speech(1, seed, has_tones), SAMPLING_RATE))
        assert list(conversation.ask(QUESTION)) == [ANSWERS[has_tones]]


def test_encoder_lora_trains_on_conversations_without_labels(training_flags_factory, run_cli, tmp_path):
    flags = training_flags_factory(
        tmp_path / "model", "wav2vec2", data=write_manifest(tmp_path, 4), encoder_mode="lora"
    )
    exit_code, _, stderr = run_cli("train", *flags)
    assert exit_code == 0, stderr
    model = AutoModel.from_pretrained(tmp_path / "model")
    assert all(parameter.any() for parameter in get_adapter_parameters(model.encoder, "default").values())

    detector = allm.load(tmp_path / "model")
    inputs = detector.processor(audio=CLIPS[0], text=QUESTION)
    reply_ids = model.generate(**inputs, max_new_tokens=3)[0, inputs.input_ids.shape[1] :]
    conversation = detector.conversation(CLIPS[0])
    assert (
        reply_ids.tolist()
        == conversation.model.generate(**conversation.build_inputs(QUESTION), max_new_tokens=3)[
            0, -len(reply_ids) :
        ].tolist()
    )


def test_conversation_longer_than_context_names_row_and_turn(training_flags_factory, run_cli, tmp_path):
    manifest = write_manifest(tmp_path, 2, answer="word " * 3000)
    exit_code, _, stderr = run_cli("train", *training_flags_factory(tmp_path / "model", llm="llama", data=manifest))
    assert exit_code == 2
    assert "Row 0.wav, turn 2" in stderr


@pytest.mark.parametrize("use_rationales", [False, True])
def test_rationale_column_is_used_only_on_request(
    use_rationales, training_flags_factory, corpus_directory, run_cli, tmp_path, monkeypatch
):
    rows = [
        {"path": str(path), "split": path.parts[-3], "label": path.parts[-2], "rationale": "Case of the tin can."}
        for path in sorted(corpus_directory.glob("*/*/00[0-3].flac"))
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    training_texts = []
    original_iter_batches = chat_training._iter_batches

    def record_batches(*arguments):
        for examples in original_iter_batches(*arguments):
            training_texts.extend(str(example.messages) for example in examples)
            yield examples

    monkeypatch.setattr(chat_training, "_iter_batches", record_batches)
    settings = {"use_rationales": use_rationales, "writer_steps": 1, "chat_epochs": 1, "grounding": "none"}
    exit_code, _, stderr = run_cli(
        "train", *training_flags_factory(tmp_path / "model", data=tmp_path / "rows.jsonl", **settings)
    )
    assert exit_code == 0, stderr
    assert training_texts
    assert any("tin can. <answer>" in text for text in training_texts) == use_rationales


def test_starting_adapter_loads_only_onto_its_llm(chat_model_directory, tmp_path, monkeypatch):
    model = AutoModel.from_pretrained(chat_model_directory)
    assert not starting_adapter.load_starting_adapter(model)

    expected = {key: value.detach().half().float() for key, value in get_adapter_parameters(model.llm, "chat").items()}
    starting_adapter.save_starting_adapter(model, "tiny", tmp_path / "tiny")
    monkeypatch.setattr(starting_adapter, "ADAPTERS_DIRECTORY", tmp_path)
    model.remove_adapters()
    model.add_chat_adapter(starting_adapter.CHAT_LORA_CONFIG)
    assert starting_adapter.load_starting_adapter(model)
    assert all(torch.equal(value, expected[key]) for key, value in get_adapter_parameters(model.llm, "chat").items())
