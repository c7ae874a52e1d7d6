"""`allm eval --explain`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio, write_labeled_dataset

import allm
from allm.audio import Audio
from allm.chat.session import LLMConversation
from allm.eval.rationale_checks import check_explanation
from allm.explain.explainer import Explainer

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1/audio-llm-rationales"


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    """Limit the replies of the tiny model, which never generates an end token."""
    monkeypatch.setattr("allm.chat.generation.MAX_REPLY_TOKENS", 4)


@pytest.fixture
def explain_runner(run_cli, tmp_path):
    """A function that returns the content of `metrics.json`, the rows of the replies file, and stdout."""

    def run_explain(model_directory, data_path, *flags):
        directory = tmp_path / "output"
        exit_code, stdout, stderr = run_cli(
            "eval",
            model_directory,
            "--data",
            data_path,
            "--explain",
            "--bootstrap=0",
            "--output_dir",
            directory,
            *flags,
        )
        assert exit_code == 0, stderr
        lines = [line for path in directory.glob("*.replies.jsonl") for line in path.read_text().splitlines()]
        return json.loads((directory / "metrics.json").read_text()), list(map(json.loads, lines)), stdout

    return run_explain


def write_conversations(directory, labels, answer="A dog barks."):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is it?"},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "Which one?"},
        {"role": "assistant", "content": "A small one."},
    ]
    rows = []
    for index, label in enumerate(labels):
        write_audio(directory / f"{index}.wav", synthesize_speech(1, index, label == "fake"))
        rows.append({"path": f"{index}.wav", "messages": messages} | ({"label": label} if label else {}))
    path = directory / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_format1_model_has_rationale_checks_and_no_replies(explain_runner, tmp_path):
    data_directory = write_labeled_dataset(tmp_path / "data", 1, 1)
    write_audio(data_directory / "real/silent.wav", 0 * synthesize_speech())
    metrics, replies, _ = explain_runner(FORMAT1_DIRECTORY, data_directory)
    checks = metrics["results"][0]["explanations"]
    assert checks["values_match"]["share"] == checks["agrees"]["share"] == 1
    assert checks["agrees"]["of"] == 2
    assert checks["by_llm"]["of"] == checks["beats_random"]["of"] == 3
    assert metrics["conversations"] == replies == []


def test_untrained_adapter_fails_questions_and_findings_are_computed_once(
    explain_runner, chat_model_directory, tmp_path, monkeypatch
):
    calls = []
    compute_findings = Explainer.compute_findings
    monkeypatch.setattr(Explainer, "compute_findings", lambda *args: calls.append(args) or compute_findings(*args))
    metrics, replies, _ = explain_runner(chat_model_directory, write_labeled_dataset(tmp_path / "data", 1, 1))
    assert len(calls) == 2
    assert len(replies) == 10
    assert metrics["conversations"][0]["correct"] == {"passed": 0, "of": 8, "share": 0}
    checks = metrics["results"][0]["explanations"]
    assert checks["agrees"]["share"] == checks["values_match"]["share"] == 1
    assert checks["by_llm"]["share"] == 0


def test_accuracy_is_reported_by_task_with_follow_ups_apart(
    explain_runner, chat_model_directory, tmp_path, monkeypatch
):
    def generate_wrong_follow_ups(conversation, question, draft):
        return "It is 123 Hz." if conversation.turns else draft

    monkeypatch.setattr(LLMConversation, "generate_raw_reply", generate_wrong_follow_ups)
    monkeypatch.setattr("allm.eval.held_out_questions.MAX_QUESTIONS_PER_CLIP", 100)
    metrics, replies, stdout = explain_runner(chat_model_directory, write_labeled_dataset(tmp_path / "data", 1, 1))

    (entry,) = metrics["conversations"]
    assert entry["correct"] == entry["replies_verified"] == {"passed": 150, "of": 200, "share": 0.75}
    assert [rate["share"] for rate in entry["tasks"].values()] == [1] * 8
    assert [rate["share"] for rate in entry["follow_up_tasks"].values()] == [0] * 8
    assert entry["rationales_verified"]["share"] == 1
    assert len({reply["expected"] for reply in replies if reply.get("task") == "channel"}) == 4
    assert "75.0% (150 of 200)" in stdout.replace("75.00", "75.0")


@pytest.mark.parametrize("labels", [("real", "fake", None), (None, None)])
def test_messages_are_scored_with_and_without_labels(
    explain_runner, chat_model_directory, tmp_path, monkeypatch, labels
):
    monkeypatch.setattr("allm.eval.clip_explanation.generate_with_draft", lambda *args, draft: "a dog barks")
    metrics, _, _ = explain_runner(chat_model_directory, write_conversations(tmp_path, labels), "--conditions=gain")
    (entry,) = metrics["conversations"]
    assert entry["exact_match"] == {"passed": len(labels), "of": 2 * len(labels), "share": 0.5}
    assert entry["token_f1"] == pytest.approx((1 + 1 / 3) / 2)
    assert [result["clips"] for result in metrics["results"]] == ([2, 2] if any(labels) else [])

    metrics, _, _ = explain_runner(chat_model_directory, write_conversations(tmp_path, labels, answer="A cat."))
    assert metrics["conversations"][0]["exact_match"]["passed"] == 0


def test_model_without_labels_has_only_replies(explain_runner, run_cli, training_flags_factory, tmp_path):
    manifest = write_conversations(tmp_path, (None, None))
    model_directory = tmp_path / "model"
    flags = training_flags_factory(model_directory, data=manifest, grounding="none", artefacts=False, max_steps=1)
    assert run_cli("train", *flags)[0] == 0
    (tmp_path / "1.wav").write_text("not audio")

    metrics, replies, stdout = explain_runner(model_directory, manifest)
    assert metrics["results"] == []
    assert [reply["reply"] is None for reply in replies] == [False, False, True, True]
    assert "no reply for 2 turns" in stdout

    _, _, stderr = run_cli("eval", model_directory, "--data", manifest, "--output_dir", tmp_path / "other")
    assert "Pass --explain" in stderr


@pytest.mark.parametrize("is_format1", [True, False])
def test_checks_detect_wrong_value_verdict_and_missing_citation(chat_model_directory, is_format1):
    detector = allm.load(FORMAT1_DIRECTORY if is_format1 else chat_model_directory)
    audio = Audio.of((synthesize_speech(1, 900, fake=True), SAMPLING_RATE))
    result = detector.detect(audio, explain=True)

    def check_modified_explanation(**changes):
        return check_explanation(detector.build_explainer(), audio, result, result.details | changes, 0)

    checks = check_modified_explanation()
    assert checks["agrees"]
    assert checks["moved"]["cited"] > 0
    cited_keys = {item["feature"] for item in result.evidence}
    if not is_format1:
        cited_keys = {
            item["group"]
            for item in result.attributions
            if re.search(f"reason is {item['description']}", result.rationale)
        }
    assert set(checks["cited"]) == cited_keys

    first_citation, *other_citations = result.evidence
    wrong_citation = first_citation | {"value": first_citation["value"] * 1.01}
    checks = check_modified_explanation(evidence=[wrong_citation, *other_citations])
    assert checks["values_match"] == [False] + [True] * len(other_citations)

    tag = f"<answer>{result.verdict}</answer>"
    assert not check_modified_explanation(rationale=f"This is not {result.verdict}. {tag}")["agrees"]
    assert not any(check_modified_explanation(rationale=tag)["values_match"])
    assert check_modified_explanation(rationale=tag, evidence=[])["moved"] is None


def test_rationale_of_stereo_call_is_checked_on_its_decisive_channel(explain_runner, chat_model_directory, tmp_path):
    first_voice, second_voice = synthesize_speech(1, 1), synthesize_speech(1, 2, fake=True)
    silence = np.zeros_like(first_voice)
    path = tmp_path / "data/fake/call.wav"
    write_audio(path, np.stack([np.concatenate([first_voice, silence]), np.concatenate([silence, second_voice])]))
    assert len(Audio.of(path).split_streams()) == 2
    metrics, _, _ = explain_runner(chat_model_directory, tmp_path / "data")
    assert metrics["results"][0]["explanations"]["values_match"]["share"] == 1
