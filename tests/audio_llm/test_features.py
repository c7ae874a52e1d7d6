import numpy as np
import pytest
import torch

from allm.audio.windowing import Windowing
from allm.audio_llm.building import build_model
from allm.audio_llm.features import AudioCollator, CachedFeatureExtractor
from allm.audio_llm.options import AudioLLMOptions
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.options import WindowOptions
from allm.training.datasets import AugmentedWindowDataset, WindowDataset


@pytest.fixture
def augmented_dataset(corpus_directory):
    rows = load_dataset(DataOptions([str(corpus_directory)]))["train"]
    windows = WindowDataset(rows, Windowing(1), "train")
    return AugmentedWindowDataset(windows, WindowOptions(augment=["noise,g711"], augment_share=0.5), seed=3)


def test_augmentation_is_deterministic_per_epoch_and_independent_of_label(augmented_dataset):
    augmented_flags = {True: [], False: []}  # by label
    for epoch in range(8):
        augmented_dataset.set_epoch(epoch)
        for index, window_index in enumerate(augmented_dataset.window_indices):
            waveform, is_real = augmented_dataset[index]
            repeated_waveform, _ = augmented_dataset[index]
            original_waveform, _ = augmented_dataset.windows[window_index]
            np.testing.assert_array_equal(waveform, repeated_waveform)
            augmented_flags[is_real].append(not np.array_equal(waveform, original_waveform))
    assert [np.mean(flags) for flags in augmented_flags.values()] == pytest.approx([0.5, 0.5], abs=0.12)
    assert augmented_flags[True][:12] != augmented_flags[True][12:24]


def test_collator_grounds_prompt_in_augmented_waveform(augmented_dataset, base_model_factory, tmp_path):
    options = AudioLLMOptions(encoder=base_model_factory("whisper"), llm=base_model_factory("qwen2"), grounding="full")
    _, processor = build_model(options, torch.float32)
    extractor = CachedFeatureExtractor(processor, str(tmp_path))
    for index in range(len(augmented_dataset)):
        original_waveform, _ = augmented_dataset.windows[index]
        extractor.extract_features(original_waveform, write_cache=True)

    batch = AudioCollator(extractor)([augmented_dataset[index] for index in range(6)])
    for token_ids, mask, waveform in zip(batch["input_ids"], batch["attention_mask"], batch["audio"], strict=True):
        expected_prompt = processor.build_prompt(processor.extract_features(waveform.numpy()))
        assert processor.decode(token_ids[mask.bool()]) == expected_prompt
