import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.tiny_models import SAMPLING_RATE, synthesize_speech

import allm
from allm.audio_llm.grpo_data import sample_prompt, score_clips
from allm.audio_llm.grpo_trainer import Completion, compute_advantages
from allm.chat.tasks import TASKS
from allm.data.options import DataOptions
from allm.errors import AllmError
from allm.explain.verification import Verifier
from allm.recipes import grpo

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1"
CLIPS = [(synthesize_speech(1, 900, is_fake), SAMPLING_RATE) for is_fake in (False, True)]


def reward_letter_e(completion):
    return completion.text.count("e") / max(1, len(completion.text))


def run_recipe(model_directory, data_directory, output_directory, **settings):
    settings = {"max_clips": 2, "max_new_tokens": 4, "prompts_per_step": 1, "dtype": "float32", **settings}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    grpo.main([str(model_directory), f"--data={data_directory}", f"--output_dir={output_directory}", *flags])


@pytest.fixture(scope="module")
def grpo_model_directory(chat_model_directory, corpus_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grpo") / "model"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(grpo, "REWARD_WEIGHTS", {reward_letter_e: 1.0})
        settings = {"max_steps": 40, "num_generations": 16, "learning_rate": 0.02}
        run_recipe(chat_model_directory, corpus_directory, directory, **settings)
    return directory


@pytest.fixture(scope="module")
def prompts(chat_model_directory, corpus_directory):
    detector = allm.load(chat_model_directory)
    rng = np.random.default_rng(0)
    clips = score_clips(detector, detector.load_dataset(DataOptions([str(corpus_directory)]))["train"], 2, rng)
    return [sample_prompt(clips, rng) for _ in range(80)]


def test_custom_reward_rises_in_training_and_in_saved_model(grpo_model_directory, chat_model_directory):
    history = json.loads((grpo_model_directory / "training.json").read_text())["grpo"]["history"]
    first_reward, *_, last_reward = [entry["reward_letter_e"] for entry in history if "reward_letter_e" in entry]
    assert last_reward > 1.2 * first_reward

    def compute_reward(directory):
        conversation = allm.load(directory).conversation(CLIPS[0])
        inputs = conversation.build_inputs("Why?")
        torch.manual_seed(0)
        sequences = conversation.model.generate(**inputs, max_new_tokens=4, do_sample=True, num_return_sequences=32)
        texts = conversation.processor.tokenizer.batch_decode(sequences[:, -4:], skip_special_tokens=True)
        return np.mean([reward_letter_e(Completion(None, text, True)) for text in texts])

    assert compute_reward(grpo_model_directory) > compute_reward(chat_model_directory) + 0.05


def test_only_chat_adapter_changes(grpo_model_directory, chat_model_directory):
    directories = (chat_model_directory, grpo_model_directory)
    original_weights, weights = (load_file(directory / "model.safetensors") for directory in directories)
    changed_names = {name for name in original_weights if not torch.equal(original_weights[name], weights[name])}
    assert changed_names == {name for name in weights if ".chat." in name}
    peft_weights = load_file(grpo_model_directory / "adapters/chat/adapter_model.safetensors")
    for name in changed_names:
        peft_name = name.replace("llm.", "base_model.model.", 1).replace(".chat.", ".")
        assert torch.equal(peft_weights[peft_name], weights[name])

    original_detector, detector = map(allm.load, directories)
    assert detector.config == original_detector.config
    assert detector.detect(CLIPS) == original_detector.detect(CLIPS)


def test_expected_reply_earns_every_reward(prompts):
    assert {prompt.question.task for prompt in prompts} == TASKS.keys()
    assert {len(prompt.messages) for prompt in prompts} == {1, 3}
    for prompt in prompts:
        for reward_function in grpo.REWARD_WEIGHTS:
            assert reward_function(Completion(prompt, prompt.expected_reply, True)) == 1, prompt.expected_reply


def test_each_reward_penalizes_its_fault(prompts):
    prompt = next(prompt for prompt in prompts if prompt.question.task == "verdict")
    findings, reply = prompt.truth.findings, prompt.expected_reply
    statement, _, tag = reply.rpartition(" ")
    wrong_tag = "<answer>real</answer>" if findings.verdict == "fake" else "<answer>fake</answer>"
    wrong_number_reply = reply.replace(findings.probability_text, "7%")
    faulty_replies = {
        grpo.reward_label: [statement, f"{statement} {wrong_tag}", f"{reply} {wrong_tag}"],
        grpo.reward_format: [
            "",
            f"{tag} {statement}",
            f"{statement} {statement}",
            " ".join(Verifier(findings).statements),
        ],
        grpo.reward_verified: ["", wrong_number_reply],
        grpo.reward_task: [wrong_number_reply, "I cannot know that."],
        grpo.reward_coverage: [tag],
    }
    for reward_function, texts in faulty_replies.items():
        for text in texts:
            assert reward_function(Completion(prompt, text, True)) < 1, (reward_function, text)
    assert not grpo.reward_format(Completion(prompt, reply, is_finished=False))


def test_advantages_are_standardized_and_zero_for_equal_rewards():
    assert compute_advantages(np.array([1.0, 3.0])) == pytest.approx([-1, 1], abs=1e-3)
    assert not compute_advantages(np.full(7, 0.1)).any()


def test_constant_reward_leaves_weights_unchanged(chat_model_directory, corpus_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "REWARD_WEIGHTS", {lambda completion: 1.0: 1.0})
    run_recipe(chat_model_directory, corpus_directory, tmp_path, max_steps=2, dtype="bfloat16")
    original_weights, weights = (load_file(path / "model.safetensors") for path in (chat_model_directory, tmp_path))
    torch.testing.assert_close(weights, original_weights, rtol=0, atol=0)


def test_non_finite_reward_is_rejected(chat_model_directory, corpus_directory, tmp_path, monkeypatch):
    def reward_nan(completion):
        return math.nan

    monkeypatch.setattr(grpo, "REWARD_WEIGHTS", {reward_nan: 1.0})
    with pytest.raises(AllmError, match="reward_nan must return a finite number"):
        run_recipe(chat_model_directory, corpus_directory, tmp_path, max_steps=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "expected_message"), [("audio-llm", "--chat_only"), ("mfaan", "not an audio LLM")])
def test_model_without_chat_adapter_is_rejected(corpus_directory, tmp_path, name, expected_message):
    with pytest.raises(AllmError, match=expected_message):
        run_recipe(FIXTURES_DIRECTORY / name, corpus_directory, tmp_path)
