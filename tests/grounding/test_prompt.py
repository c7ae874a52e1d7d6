import numpy as np
import pytest

from allm import AllmError
from allm.grounding.artefacts import FEATURES
from allm.grounding.prompt import Prompt

REFERENCE_PERCENTILES = {
    set_name: np.repeat([[-1.0], [0.0], [2.0]], num_features, axis=1).tolist()
    for set_name, num_features in (("egemaps", 88), ("artefacts", len(FEATURES)))
}


def render_grounding(grounding, feature_values, max_features):
    prompt = Prompt.load("default", requires_grounding=True)
    return prompt.render_grounding(grounding, feature_values, REFERENCE_PERCENTILES, max_features)


def test_full_grounding_lists_all_88_values():
    values = np.arange(88) - 0.25
    text = Prompt.load("paper", requires_grounding=True).render_grounding("full", {"egemaps": values}, {}, 0)
    assert "mean pitch in semitones: -0.250, " in text
    assert all(f": {value:.3f}" in text for value in values)


def test_compact_grounding_lists_outliers_by_deviation():
    values = np.zeros(88)
    feature_values = {"egemaps": values}
    assert render_grounding("compact", feature_values, 2) == "Unusual: nothing\n"
    values[[0, 1, 3, 10]] = 3.0, 1.9, 2.1, -2.0
    assert render_grounding("compact", feature_values, 2) == "Unusual: low loudness, high pitch\n"
    assert render_grounding("compact", feature_values, 9) == "Unusual: low loudness, high pitch, high median pitch\n"


def test_grounding_includes_only_artefacts_with_short_name():
    artefact_values = np.array([0.0 if feature.short_name else 50.0 for feature in FEATURES])
    comb_index = [feature.key for feature in FEATURES].index("comb")
    artefact_values[comb_index] = 9
    feature_values = {"egemaps": np.r_[3.0, np.zeros(87)], "artefacts": artefact_values}
    assert render_grounding("compact", feature_values, 9) == "Unusual: high tone comb, high pitch\n"
    full_text = render_grounding("full", feature_values, 9)
    assert "evenly spaced steady tones: 9.000" in full_text
    assert "50.000" not in full_text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user: Real?", "{audio} exactly once"),
        ("user: 'Real? {audio}'", "{grounding} exactly once"),
        ("usr: Real?", "unknown keys usr"),
        ("system: a\nsystem: b", "sets system twice"),
        ("names: {pitch: [a, b]}", "openSMILE name"),
        ("names: {loudness_sma3_amean: [a, null]}", "openSMILE name"),
        ("system: 'Hear {audio}'", "only in user"),
        ("- a list", "name: value"),
    ],
)
def test_load_rejects_invalid_prompt_file(tmp_path, content, message):
    path = tmp_path / "prompt.yaml"
    path.write_text(content)
    with pytest.raises(AllmError, match=message):
        Prompt.load(str(path), requires_grounding=True)
