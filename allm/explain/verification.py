"""Verification of generated sentences against the findings.

A sentence is reduced to its claims, in order: numbers, feature and group names, comparisons, synonyms of real and
fake, and negations of any of these. It passes if these are the claims of a true statement. Other words are not checked.
"""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from allm.explain import statements
from allm.explain.features import find_feature_mentions
from allm.explain.findings import Findings
from allm.explain.groups import GROUP_SPECS
from allm.explain.lexicon import CLAIMS_BY_WORD

# These words make a sentence a claim about the evidence, even if the rest of it is not recognized.
EVIDENCE_WORDS = {"reason", "reasons", "against", "generator", "generators", "suspect", "signs"}
UNIT_WORDS = {"%", "db", "hz", "khz", "ms", "semitones", "deviations"}
EXTRA_CLAIMS_BY_WORD = {"computer-made": "fake", "machine-made": "fake", "robot": "fake", "certain": "number"}
TERM_PATTERN = re.compile(r"-?\d+(?:[.,:]\d+)*%?|\w+-made|\w+n['\u2019]t\b|[^\W\d]+|[<>%]")
SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?])\s+|\s*\n\s*|\s*(?=<answer>)|(?<=</answer>)\s*(?=\S)")
YES_NO_PATTERN = re.compile(
    r"\W*(yes|no|yeah|yep|nope|correct|right|true|false|sure|indeed|it is|it's|it isn't)\b", re.I
)
MIN_REPLACEMENT_SIMILARITY = 0.5


def split_sentences(chunks: Iterable[str]) -> Iterator[str]:
    """Yield each sentence or answer tag of streamed text as soon as it is complete."""
    buffer = ""
    for chunk in chunks:
        *sentences, buffer = SENTENCE_BOUNDARY_PATTERN.split(buffer + chunk)
        yield from (sentence.strip() for sentence in sentences if sentence.strip())
    if buffer.strip():
        yield buffer.strip()


class Verifier:
    """Checks sentences against `findings`."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.statements = [
            *statements.state_rationale(findings),
            statements.state_objection(findings),
            *statements.state_timeline(findings),
            statements.state_generator(findings),
        ]

    def extract_claims(self, sentence: str) -> list[str]:
        """Return the claims of `sentence` in order. Negation alone is not a claim."""
        text = sentence.lower()
        claims_by_offset = {}
        name_spans = [
            (match.span(), feature.key) for match, feature in find_feature_mentions(text, self.findings.features)
        ]
        other_names = [spec["description"] for spec in GROUP_SPECS.values()]
        if self.findings.generator and "generators" in text:
            other_names.append(self.findings.generator.lower())
        for name in other_names:
            name_spans += [(match.span(), name) for match in re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", text)]
        for (start, end), name in name_spans:  # a name may contain numbers and comparisons
            claims_by_offset[start] = f"name:{name}"
            text = text[:start] + " " * (end - start) + text[end:]
        for match in TERM_PATTERN.finditer(text):
            if claim := _classify_term(match[0]):
                claims_by_offset[match.start()] = claim
        claims = [claims_by_offset[offset] for offset in sorted(claims_by_offset)]
        return [] if set(claims) == {"not"} else claims

    def is_verified(self, sentence: str, question: str = "") -> bool:
        """Return whether `sentence`, a part of the reply to `question`, makes no unsupported claim."""
        claims = self.extract_claims(sentence)
        # A bare yes or no states a verdict whose meaning depends on the question.
        if YES_NO_PATTERN.match(sentence) and {"real", "fake"} & set(self.extract_claims(question)):
            return False
        if set(claims) <= {self.findings.verdict}:
            return True
        return any(claims == self.extract_claims(statement) for statement in self._list_true_statements(sentence))

    def is_reply_verified(self, reply: str, question: str = "") -> bool:
        """Return whether `reply` is not empty, and all of its sentences are verified."""
        sentences = list(split_sentences([reply]))
        return bool(sentences) and all(self.is_verified(sentence, question) for sentence in sentences)

    def find_replacement(self, sentence: str) -> str:
        """Return the true statement that is most similar to `sentence`, or else the verdict."""
        matches = get_close_matches(sentence, self._list_true_statements(sentence), 1, MIN_REPLACEMENT_SIMILARITY)
        return matches[0] if matches else statements.state_verdict(self.findings)

    def contains_statement(self, reply: str, statement: str) -> bool:
        """Return whether a sentence of `reply` makes the claims of `statement`."""
        expected_claims = self.extract_claims(statement)
        return any(self.extract_claims(sentence) == expected_claims for sentence in split_sentences([reply]))

    def _list_true_statements(self, sentence: str) -> list[str]:
        mentions = find_feature_mentions(sentence, self.findings.features)
        return self.statements + [statements.state_value(self.findings, feature) for _, feature in mentions]


def _classify_term(term: str) -> str | None:
    if term in EVIDENCE_WORDS | UNIT_WORDS or term in "<>" or any(character.isnumeric() for character in term):
        return term
    if term.endswith(("n't", "n\u2019t")):
        return "not"
    claim = CLAIMS_BY_WORD.get(term) or EXTRA_CLAIMS_BY_WORD.get(term)
    return term if claim in ("number", "compared") else claim
