import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.grounding import artefacts
from allm.grounding.feature_sets import FEATURE_SETS


@pytest.mark.parametrize(("set_name", "num_features"), [("egemaps", 88), ("artefacts", artefacts.NUM_FEATURES)])
def test_extract_features_returns_finite_values_for_scorable_waveforms(set_name, num_features):
    square_wave = np.sign(np.sin(np.arange(SAMPLING_RATE) / 9)).astype(np.float32)
    mostly_silent = np.r_[np.zeros(SAMPLING_RATE, np.float32), synthesize_speech(0.3)]
    waveforms = [synthesize_speech(0.5), synthesize_speech(0.5)[:7500], square_wave, mostly_silent]
    waveforms += [synthesize_speech(seconds, 1) for seconds in np.random.default_rng(0).uniform(0.5, 5, 4)]
    for waveform in waveforms:
        values = FEATURE_SETS[set_name].extract_features(waveform)
        assert values.shape == (num_features,)
        assert np.isfinite(values).all()
