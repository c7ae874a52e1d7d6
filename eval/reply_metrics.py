"""Metrics of an audio LLM's replies: accuracy on the built-in tasks, and similarity to a dataset's own answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

# A number keeps its sign and decimals. Chinese and Japanese have no spaces, so each of their characters is a token.
ATOMIC_TOKEN_PATTERN = re.compile(r"((?:(?<!\w)-)?\d+(?:[.,:]\d+)*|[\u3041-\u30fa\u3400-\u9fff])")


def tokenize_answer(text: str) -> list[str]:
    """Split `text` into case-folded words and numbers, without punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    tokens = []
    for index, part in enumerate(ATOMIC_TOKEN_PATTERN.split(text)):
        if index % 2:
            tokens.append(part)
        else:
            tokens += "".join(" " if unicodedata.category(char).startswith("P") else char for char in part).split()
    return tokens


def compare_answers(reply: str, expected_reply: str) -> dict[str, Any]:
    """Return the `exact_match` of the two texts' tokens, and their `token_f1` as in SQuAD."""
    tokens, expected_tokens = tokenize_answer(reply), tokenize_answer(expected_reply)
    if not expected_tokens:  # the answer is only punctuation
        tokens, expected_tokens = [reply.strip()], [expected_reply.strip()]
    common_count = (Counter(tokens) & Counter(expected_tokens)).total()
    return {
        "exact_match": tokens == expected_tokens,
        "token_f1": 2 * common_count / (len(tokens) + len(expected_tokens)),
    }


def summarize_outcomes(outcomes: Sequence[bool]) -> dict[str, Any]:
    """Return the count of `passed` outcomes, their total `of`, and the `share` that passed, which may be None."""
    return {"passed": sum(outcomes), "of": len(outcomes), "share": fmean(outcomes) if outcomes else None}


def summarize_replies(replies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Compute the metrics of the rows of a replies file. `docs/evaluation.md` describes the keys."""

    def select_replies(*reply_types: str) -> list[dict[str, Any]]:
        return [reply for reply in replies if reply["type"] in reply_types]

    def summarize_key(key: str, *reply_types: str) -> dict[str, Any]:
        return summarize_outcomes([reply[key] for reply in select_replies(*reply_types)])

    def summarize_by_task(reply_type: str) -> dict[str, Any]:
        outcomes_by_task: dict[str, list[bool]] = {}
        for reply in select_replies(reply_type):
            outcomes_by_task.setdefault(reply["task"], []).append(reply["correct"])
        return {task: summarize_outcomes(outcomes) for task, outcomes in sorted(outcomes_by_task.items())}

    token_f1_scores = [reply["token_f1"] for reply in select_replies("messages")]
    return {
        "correct": summarize_key("correct", "question", "follow_up"),
        "questions_correct": summarize_key("correct", "question"),
        "follow_ups_correct": summarize_key("correct", "follow_up"),
        "tasks": summarize_by_task("question"),
        "follow_up_tasks": summarize_by_task("follow_up"),
        "replies_verified": summarize_key("verified", "question", "follow_up"),
        "rationales_verified": summarize_key("verified", "rationale"),
        "exact_match": summarize_key("exact_match", "messages"),
        "token_f1": fmean(token_f1_scores) if token_f1_scores else None,
    }
