"""Findings with fixed values, for tests that need no model."""

import numpy as np

from allm.explain.features import AcousticFeature
from allm.explain.findings import Findings
from allm.explain.groups import group_features
from allm.results import Result, Segment
from allm.scoring.postprocessing import replace_segments

COMB = AcousticFeature(
    "artefacts",
    0,
    "comb",
    "strength of tones at 1 to 2 kHz",
    "dB",
    ("comb", "strength of tones at 1 to 2 kHz"),
    3.0,
    4.0,
    5.0,
)
JITTER = AcousticFeature(
    "artefacts", 1, "jitterLocal", "wobble in pitch", "", ("jitterLocal", "wobble in pitch", "jitter"), 0.01, 0.02, 0.03
)
FEATURES = [COMB, JITTER]
GROUPS = group_features(FEATURES)  # vocoder tones, voice quality and the embedding
FEATURE_VALUES = {"artefacts": np.array([7.25, 0.02])}


def build_findings():
    """Return a 98% fake verdict, with two reasons and one objection."""
    result = replace_segments(Result(None, "fake", -3.9, 0.98), [Segment(0, 4, 0.2), Segment(4, 8, 0.99)])
    group_effects = dict(zip(GROUPS, (-2.5, 0.4, -0.8), strict=True))
    return Findings(result, FEATURES, FEATURE_VALUES, group_effects, generator="piper")
