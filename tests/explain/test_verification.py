import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support.findings import FEATURE_VALUES, FEATURES, GROUPS, JITTER, build_findings

from allm.chat.synthetic import sample_findings
from allm.explain.statements import state_rationale, state_value
from allm.explain.verification import Verifier, split_sentences
from allm.scoring.postprocessing import UNCALIBRATED_WARNING

FINDINGS = build_findings()
RATIONALE = " ".join(state_rationale(FINDINGS))


def test_rationale_opens_without_figures_other_than_probability():
    assert state_rationale(FINDINGS)[:2] == [
        "The model judges this voice to be fake, with a probability of 98%.",
        "The main reason is the pattern of faint background tones, which points to a computer-made voice.",
    ]


def test_true_statements_pass_and_any_changed_number_fails():
    rng = np.random.default_rng(0)
    for _ in range(60):
        findings = sample_findings(FEATURE_VALUES, FEATURES, GROUPS, "", rng)
        verifier = Verifier(findings)
        for statement in [*verifier.statements, state_value(findings, JITTER)]:
            assert verifier.is_verified(statement), statement
            for match in re.finditer(r"\d", statement):
                changed = statement[: match.start()] + str((int(match[0]) + 1) % 10) + statement[match.end() :]
                assert not verifier.is_verified(changed), changed


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("to be fake", "to be real"),
        ("to be fake", "not to be fake"),
        ("computer-made", "human"),
        ("above", "below"),
        ("above", "not above"),
        ("2.50 towards fake", "2.50 towards real"),
        ("2.50", "twice"),
        ("7.25 dB", "7.25 Hz"),
        ("the pattern of faint background tones", "the clarity of the voice"),
        ("the pattern of faint background tones", "the breathing"),
        ("strength of tones at 1 to 2 kHz", "wobble in pitch"),
        ("<answer>fake", "<answer>real"),
    ],
)
def test_false_claim_fails(original, replacement):
    assert original in RATIONALE
    sentences = split_sentences([RATIONALE.replace(original, replacement)])
    assert not all(map(Verifier(FINDINGS).is_verified, sentences))


@pytest.mark.parametrize(
    ("question", "sentence", "expected"),
    [
        ("Is it real?", "Yes.", False),
        ("Is there music?", "Yes.", True),
        ("Is it real?", "This voice is synthetic.", True),
        ("Is it real?", "It is a genuine recording.", False),
        ("Is it real?", "It isn't fake.", False),
        ("Why?", "The jitter caused it.", False),
        ("Who is it?", "I cannot know that.", True),
        ("Which tool?", "Among the generators in the training data, it sounds most like xtts.", False),
    ],
)
def test_free_text_is_verified_against_verdict(question, sentence, expected):
    assert Verifier(FINDINGS).is_verified(sentence, question) == expected


def test_uncalibrated_verdict_has_no_probability():
    findings = replace(FINDINGS, result=replace(FINDINGS.result, warnings=[UNCALIBRATED_WARNING]))
    assert "%" not in " ".join(state_rationale(findings))
    assert not Verifier(findings).is_verified(state_rationale(FINDINGS)[0])


def test_replacement_is_closest_true_statement():
    verifier = Verifier(FINDINGS)
    wrong_value = "The wobble in pitch is 0.9, above the range of real speech (0.010 to 0.030)."
    assert verifier.find_replacement(wrong_value) == state_value(FINDINGS, JITTER)
    assert verifier.find_replacement("Real!") == state_rationale(FINDINGS)[0]


def test_split_sentences_does_not_depend_on_chunk_boundaries():
    rng = np.random.default_rng(0)
    for _ in range(50):
        cuts = [0, *sorted(rng.integers(len(RATIONALE), size=30)), None]
        chunks = [RATIONALE[start:end] for start, end in pairwise(cuts)]
        assert list(split_sentences(chunks)) == state_rationale(FINDINGS)
