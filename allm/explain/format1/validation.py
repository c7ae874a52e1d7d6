"""Validation that a generated sentence makes the claims of its statement, and no other claim that could be false.

A sentence is reduced to a sequence of claims: slots, numbers, comparisons, synonyms of real and fake, and negations of
any of these. All other words are unconstrained.
"""

import re
from itertools import pairwise

from allm.explain.format1.statements import Statement
from allm.explain.lexicon import CLAIMS_BY_WORD
from allm.explain.statements import OPPOSITE_VERDICTS, format_answer_tag

CLAUSE_BOUNDARY_PATTERN = re.compile(r"[.;:!?](?:\s|$)|, (?:so|and|but)\b|\bbecause\b")
# "real speech" as the population of a reference range. In any other position, it is a verdict.
REFERENCE_POPULATION_PATTERN = re.compile(r"(?<!is )(?<!like )real speech(?=[^.;]{0,20}(\{range\}|\d))")
TERM_PATTERN = re.compile(r"\{\w+\}|towards? (?:real|fake)\b|\w+n['\u2019]t\b|[^\W\d]+|\d")


def extract_claims(text: str) -> list[str]:
    """Return the claims of `text` in order. A clause whose only claims are negations contributes none."""
    text = REFERENCE_POPULATION_PATTERN.sub("", text.lower())
    claims = []
    for clause in CLAUSE_BOUNDARY_PATTERN.split(text):
        term_claims = [_classify_term(term) for term in TERM_PATTERN.findall(clause)]
        clause_claims = [claim for claim in term_claims if claim]
        if set(clause_claims) != {"not"}:
            claims += clause_claims
    return claims


def is_faithful(statement: Statement, template: str) -> bool:
    """Check that `template`, a sentence with `{slot}` placeholders, makes exactly the claims of `statement`.

    The verdict and the true comparison may occur anywhere. All other claims must be in the default template's order.
    """
    text_without_slots = re.sub(r"\{[a-z]+\}", "", template)
    if not template.isprintable() or not template.endswith((".", "!")) or re.search(r"[<>{}=]", text_without_slots):
        return False
    optional_claims = (statement.verdict, statement.comparisons.get("place"))
    actual_claims = [claim for claim in extract_claims(template) if claim not in optional_claims]
    expected_claims = [claim for claim in extract_claims(statement.default_template) if claim not in optional_claims]
    return actual_claims == expected_claims


def is_token_allowed(statement: Statement, prefix: str, token_text: str) -> bool:
    """Check, for constrained decoding, that a token states no wrong comparison or direction.

    Args:
        statement: The statement that is being generated.
        prefix: The text generated so far.
        token_text: The candidate token, including its leading space.
    """
    if token_text in (" above", " below", " within"):
        return token_text[1:] == statement.comparisons.get("place")
    if token_text in (" real", " fake") and prefix.endswith(" towards"):
        expected_directions = re.findall(r" towards( \w+)", statement.default_template)
        index = prefix.count(" towards") - 1
        return index < len(expected_directions) and token_text == expected_directions[index]
    if token_text == " real" and "range" in statement.slots:  # as in "the range of real speech"
        return True
    return token_text != f" {OPPOSITE_VERDICTS[statement.verdict]}"


def matches_verdict(rationale: str, verdict: str) -> bool:
    """Check that a complete rationale ends with the answer tag of `verdict`, and does not contradict it."""
    text = rationale.removesuffix(format_answer_tag(verdict))
    if text == rationale or "<answer>" in text:
        return False
    claims = extract_claims(text)
    is_negated = ("not", verdict) in pairwise(claims)
    return OPPOSITE_VERDICTS[verdict] not in claims and not is_negated


def _classify_term(term: str) -> str | None:
    """Return the claim that a match of `TERM_PATTERN` makes, if any."""
    if term.startswith("{"):
        return term
    if " " in term:
        return f"towards {term.split()[-1]}"
    if any(character.isnumeric() for character in term):
        return "number"
    is_negative_contraction = not term.isalpha() and "_" not in term
    return "not" if is_negative_contraction else CLAIMS_BY_WORD.get(term)
