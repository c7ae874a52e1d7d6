import numpy as np
import opensmile
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm import AllmError
from allm.grounding import egemaps
from allm.grounding.prompt import Prompt


def test_load_extractor_reports_non_ascii_install_path(monkeypatch, tmp_path):
    config_directory = tmp_path / "José"
    config_directory.symlink_to(egemaps.load_extractor().default_config_root)
    monkeypatch.setattr(opensmile.Smile, "default_config_root", str(config_directory))
    with pytest.raises(AllmError, match="only ASCII characters"):
        egemaps.load_extractor.__wrapped__()


def test_feature_names_and_values_match_opensmile():
    waveform = synthesize_speech()
    smile = opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02, opensmile.FeatureLevel.Functionals)
    expected = smile.process_signal(waveform, SAMPLING_RATE).iloc[0]
    prompt = Prompt.load("default", requires_grounding=True)
    assert [opensmile_name for opensmile_name, _, _ in prompt.names] == list(expected.index)
    np.testing.assert_array_equal(egemaps.extract_features(waveform), expected.to_numpy())


def test_extract_features_avoids_int16_overflow_at_full_scale():
    clipped = np.clip(8 * synthesize_speech(), -1, 1)
    expected = egemaps.extract_features(np.minimum(clipped, 32767 / 32768))
    np.testing.assert_array_equal(egemaps.extract_features(clipped), expected)
