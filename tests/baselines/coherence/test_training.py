import numpy as np
import pytest

from allm.baselines.coherence.options import CoherenceOptions
from allm.baselines.coherence.training import select_features


@pytest.mark.parametrize("selection", ["forward", "rfe"])
def test_select_features_returns_informative_columns(selection):
    features = np.random.default_rng(0).standard_normal((120, 5)) * [1, 1, 0, 1, 1]
    is_real = features[:, 1] + features[:, 4] > 0
    options = CoherenceOptions(selection=selection, selected_features=2)
    assert set(select_features(features, is_real, options, seed=0)[:2]) == {1, 4}


def test_train_reports_minimum_duration_for_short_clips(run_cli, base_model_factory, corpus_directory, tmp_path):
    flags = ("--encoder", base_model_factory("whisper"), "--data", corpus_directory, "--output_dir", tmp_path)
    exit_code, _, stderr = run_cli("train", "--detector", "coherence", *flags)
    assert exit_code == 2
    assert "have 4 s of active audio" in stderr
