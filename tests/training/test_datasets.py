import numpy as np
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio, write_labeled_dataset

from allm.audio.windowing import Windowing
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.training.datasets import WindowDataset


def test_window_dataset_covers_entire_recording_except_silence(tmp_path):
    waveform = np.concatenate([synthesize_speech(5), np.zeros(SAMPLING_RATE), synthesize_speech(3.5, 1)])
    write_labeled_dataset(tmp_path, 1, 0)
    write_audio(tmp_path / "fake/long.wav", waveform)
    rows = load_dataset(DataOptions([str(tmp_path)]))["all"]
    windows = WindowDataset(rows, Windowing(1), "train")
    assert windows.time_ranges[~windows.is_real, 0].tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 8.5]
    last_waveform, _ = windows[8]
    np.testing.assert_allclose(last_waveform, waveform[-SAMPLING_RATE:], atol=1e-4)
