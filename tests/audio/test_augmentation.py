import numpy as np
import pytest
from support.tiny_models import synthesize_speech

from allm.audio.augmentation import AUGMENTATION_NAMES, Augmentation


def collect_distinct_outputs(augmentation, waveform):
    return {augmentation(waveform, np.random.default_rng(seed)).tobytes() for seed in range(30)}


@pytest.mark.parametrize("name", AUGMENTATION_NAMES)
def test_augmentation_is_deterministic_and_preserves_length_and_range(name):
    augmentation = Augmentation((name,), probability=1.0, rawboost_mode=5)
    min_length_ratio = 0.94 if name == "speed" else 1
    for seed, seconds in enumerate(np.random.default_rng(0).uniform(0.5, 2, 4)):
        waveform = 2 * synthesize_speech(seconds, seed)
        augmented = augmentation(waveform, np.random.default_rng(seed))
        np.testing.assert_array_equal(augmented, augmentation(waveform, np.random.default_rng(seed)))
        assert augmented.dtype == np.float32
        assert min_length_ratio * len(waveform) <= len(augmented) <= len(waveform)
        assert np.abs(augmented).max() <= 1
        assert not np.array_equal(augmented, waveform)


def test_offline_augmentation_returns_original_or_one_view_per_name():
    augmentation = Augmentation(("noise", "hum"), probability=0.5, rawboost_mode=5, online=False)
    assert len(collect_distinct_outputs(augmentation, synthesize_speech())) == 3


def test_online_augmentation_samples_new_parameters():
    augmentation = Augmentation(("noise", "hum"), probability=0.5, rawboost_mode=5, online=True)
    assert len(collect_distinct_outputs(augmentation, synthesize_speech())) > 8


def test_views_include_first_augmentation_and_sample_others_uniformly():
    names = ("noise", "hum", "gain", "gate", "8bit")
    augmentation = Augmentation(names, probability=1.0, rawboost_mode=5, online=False, num_views=3)
    selections = [augmentation.select_view_augmentations(synthesize_speech(0.5, seed)) for seed in range(100)]
    for selection in selections:
        assert selection[0] == "noise"
        assert len(set(selection)) == 3
    for name in names[1:]:
        assert 35 < sum(name in selection for selection in selections) < 65

    waveform = synthesize_speech(0.5, 0)
    expected_views = {augmentation.create_view(waveform, name).tobytes() for name in selections[0]}
    assert collect_distinct_outputs(augmentation, waveform) == expected_views
