"""Sampling of questions from the wordings in `prompts/tasks`, including follow-ups that depend on the previous turn."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from allm.explain.features import AcousticFeature
from allm.prompts import PROMPTS_DIRECTORY
from allm.utils.yaml_config import load_yaml

FEATURE_PLACEHOLDER = "{feature}"
VARIATION_PROBABILITY = 0.2  # of each change to a training wording
COMMON_FEATURE_PROBABILITY = 0.7


class Question(NamedTuple):
    """A question's text, the task that answers it, and the feature that it is about, if any."""

    text: str
    task: str
    feature: AcousticFeature | None = None


@cache
def load_wordings(name: str) -> Any:
    """Load `prompts/tasks/NAME.yaml`."""
    return load_yaml(PROMPTS_DIRECTORY / "tasks" / f"{name}.yaml")


def fill_question(
    wording: str,
    task: str,
    features: Sequence[AcousticFeature],
    rng: np.random.Generator,
    previous: Question | None = None,
) -> Question:
    """Put the name of a random feature into `wording`. A follow-up without a placeholder keeps the previous feature."""
    if FEATURE_PLACEHOLDER not in wording:
        return Question(wording, task, previous.feature if previous and task == "feature_value" else None)
    # A feature with several aliases has a short everyday name, such as `jitter`, and is asked about more often.
    common_features = [feature for feature in features if len(feature.aliases) > 2]
    candidates = common_features if common_features and rng.random() < COMMON_FEATURE_PROBABILITY else features
    feature = candidates[int(rng.integers(len(candidates)))]
    return Question(wording.replace(FEATURE_PLACEHOLDER, feature.aliases[-1]), task, feature)


def sample_question(
    task: str, features: Sequence[AcousticFeature], rng: np.random.Generator, previous: Question | None = None
) -> Question:
    """Sample a training question for `task`. With `previous`, sample a follow-up to it instead, if one exists."""
    wordings = load_wordings(task)["questions"]
    if previous:
        rules = [rule for rule in load_wordings("follow_up")["rules"] if previous.task in rule["after"]]
        rules = [rule for rule in rules if features or rule["task"] != "feature_value"]
        rule = rules[rng.integers(len(rules))]
        task, wordings = rule["task"], rule["questions"]
    question = fill_question(wordings[rng.integers(len(wordings))], task, features, rng, previous)
    return question._replace(text=_vary_wording(question.text, rng))


def _vary_wording(text: str, rng: np.random.Generator) -> str:
    """Add the variation of typed text: an opening, a closing, lowercase and missing punctuation."""
    variations = load_wordings("variations")
    if rng.random() < VARIATION_PROBABILITY:
        text = f"{rng.choice(variations['openings'])} {text}"
    if rng.random() < VARIATION_PROBABILITY / 2:
        text = f"{text} {rng.choice(variations['closings'])}"
    if rng.random() < VARIATION_PROBABILITY:
        text = text.lower()
    if rng.random() < VARIATION_PROBABILITY:
        text = text.rstrip("?.!")
    return text
