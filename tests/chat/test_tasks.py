import numpy as np
import pytest
from support.findings import JITTER, build_findings

from allm.chat.questions import load_wordings
from allm.chat.synthetic import build_conversation
from allm.chat.tasks import TASKS
from allm.chat.tasks.base import GroundTruth
from allm.explain.verification import Verifier, split_sentences

TRUTH = GroundTruth(build_findings(), "noisy", JITTER)
ALSO_ANSWERED_BY_RATIONALE = ("verdict", "objection")


@pytest.mark.parametrize("task_name", TASKS)
def test_grader_accepts_only_answer_of_its_task(task_name):
    accepted = {name for name, task in TASKS.items() if TASKS[task_name].grade_reply(task.build_answer(TRUTH), TRUTH)}
    assert accepted == ({task_name, "reasons"} if task_name in ALSO_ANSWERED_BY_RATIONALE else {task_name})


def test_channel_grader_rejects_other_channel():
    assert not TASKS["channel"].grade_reply(TASKS["channel"].build_answer(TRUTH._replace(channel="echo")), TRUTH)


def test_training_answers_pass_verification():
    rng, verifier = np.random.default_rng(0), Verifier(TRUTH.findings)
    for _ in range(20):
        for message in build_conversation(TRUTH.findings, "clean", rng)[1::2]:
            assert all(map(verifier.is_verified, split_sentences([message["content"]]))), message


def test_lookup_appends_values_of_named_features():
    assert (
        TRUTH.findings.render_lookup("Is the JITTER odd?")
        == "\nMeasured: wobble in pitch is 0.0200, within (0.0100 to 0.0300)"
    )
    assert TRUTH.findings.render_lookup("Is it fake?") == ""


def test_held_out_questions_are_not_training_wordings():
    training_wordings = [wording for name in TASKS for wording in load_wordings(name)["questions"]]
    training_wordings += [wording for rule in load_wordings("follow_up")["rules"] for wording in rule["questions"]]
    held_out = load_wordings("held_out")
    questions = [question for questions in held_out["questions"].values() for question in questions]
    questions += [follow_up["question"] for follow_up in held_out["follow_ups"]]
    assert len(questions) == 200

    def normalize_text(text):
        return text.lower().rstrip("?.!")

    assert set(map(normalize_text, questions)) & set(map(normalize_text, training_wordings)) == set()
