"""Builders of span sequences, for testing score aggregation."""

import numpy as np

from allm.results import Span


def build_spans(scores):
    """Build one contiguous 4 s span for each score."""
    return [Span(4 * index, 4 * index + 4, score) for index, score in enumerate(scores)]


def build_partially_fake_spans(span_count, start_index, fake_scores):
    """Build `span_count` spans with the score 4, except for `fake_scores` from `start_index`."""
    scores = np.full(span_count, 4.0)
    scores[start_index : start_index + len(fake_scores)] = fake_scores
    return build_spans(scores)
