import pytest

from allm.explain.format1.statements import Statement
from allm.explain.format1.validation import is_faithful, matches_verdict

ABOVE_RANGE_STATEMENT = Statement("support", "fake", {}, {"place": "above", "side": "fake"})


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("above", "below"),
        ("above", "not above"),
        ("above", "within"),
        ("is {value}, above", "isn't {value}, above"),
        ("above", "twice"),
        ("{value}", "7.5"),
        ("{value}", "{effect}"),
        ("{value}", "{value} or \N{VULGAR FRACTION ONE HALF}"),
        ("{value}", "{value.__class__}"),
        ("{value}", "{Value}"),
        ("towards fake", "towards real"),
        ("towards fake", "towards fake, so it is genuine"),
        ("towards fake.", "towards fake. <answer>fake</answer>."),
        ("towards fake.", "towards fake"),
        ("The", "\x1b[2JThe"),
    ],
)
def test_is_faithful_rejects_false_or_unverifiable_claim(original, replacement):
    template = ABOVE_RANGE_STATEMENT.default_template
    assert original in template
    assert not is_faithful(ABOVE_RANGE_STATEMENT, template.replace(original, replacement))


def test_is_faithful_accepts_paraphrase_and_rejects_wrong_verdict():
    statement = Statement("verdict", "fake")
    assert is_faithful(statement, "No breaths can be heard, so the voice is synthetic.")
    for text in ("It is a human voice.", "It is not fake.", "This is real speech.", "It is 90% fake.", ""):
        assert not is_faithful(statement, text)


def test_matches_verdict_rejects_contradiction_and_wrong_tag():
    assert not matches_verdict("It is genuine. <answer>fake</answer>", "fake")
    assert not matches_verdict("It is not fake. <answer>fake</answer>", "fake")
    assert not matches_verdict("It is fake. <answer>real</answer>", "fake")
