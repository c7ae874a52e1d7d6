from collections import Counter

import pytest

from allm.eval.held_out_questions import MAX_QUESTIONS_PER_CLIP, assign_questions
from allm.eval.reply_metrics import compare_answers


@pytest.mark.parametrize(
    ("reply", "expected_reply", "is_exact_match", "token_f1"),
    [
        ("  A Dog barks!", "a dog barks.", True, 1),
        ("a dog", "a cat sleeps", False, 0.4),
        ("yes yes", "yes", False, 2 / 3),
        ("A", "B", False, 0),
        ("-3.5 dB", "3.5dB", False, 0.5),
        ("1.5", "15", False, 0),
        ("是男声。", "是女声", False, 2 / 3),
        ("", "?", False, 0),
        ("", "yes", False, 0),
    ],
)
def test_compare_answers(reply, expected_reply, is_exact_match, token_f1):
    expected = {"exact_match": is_exact_match, "token_f1": pytest.approx(token_f1)}
    assert compare_answers(reply, expected_reply) == expected


@pytest.mark.parametrize(("clip_count", "question_count"), [(1, 4), (10, 40), (60, 200), (1000, 200)])
def test_each_question_is_assigned_once_and_evenly(clip_count, question_count):
    questions_by_clip = assign_questions([str(index) for index in range(clip_count)], seed=0)
    questions = [question for clip_questions in questions_by_clip.values() for question in clip_questions]
    assert len(questions) == len(set(questions)) == question_count
    assert len(questions_by_clip) == min(clip_count, question_count)
    assert max(map(len, questions_by_clip.values())) <= MAX_QUESTIONS_PER_CLIP
    assert sum(bool(question.previous_task) for question in questions) == pytest.approx(question_count / 4, abs=3)
    task_counts = Counter(question.task for question in questions).values()
    assert max(task_counts) - min(task_counts) <= 4
