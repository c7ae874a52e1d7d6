import numpy as np
import soxr
from support.tiny_models import SAMPLING_RATE, write_audio

from allm.audit.features import SHORTCUT_FEATURES, extract_dataset_features
from allm.data.loading import load_dataset
from allm.data.options import DataOptions


def test_extract_dataset_features_measures_each_feature(tmp_path):
    noise = 0.1 * np.random.default_rng(0).standard_normal(SAMPLING_RATE)
    waveform = soxr.resample(np.r_[np.zeros(8000), noise, np.zeros(4800)], SAMPLING_RATE, 8000)
    (tmp_path / "real").mkdir()
    write_audio(tmp_path / "clip.flac", waveform, 8000).rename(tmp_path / "real/wrong-extension.wav")
    rows = load_dataset(DataOptions([str(tmp_path)]))["all"]

    (clip,) = extract_dataset_features(rows, "Analyzing")

    features = dict(zip(SHORTCUT_FEATURES, clip.values, strict=True))
    assert features.pop("sample_rate") == 8000
    assert features.pop("format") == "flac"
    np.testing.assert_allclose(list(features.values()), [1.8, 0.5, 0.3, -25.7, 4000], rtol=0.07)
