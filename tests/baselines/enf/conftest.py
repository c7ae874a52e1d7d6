import numpy as np
import pytest

from allm.cli import main


@pytest.fixture(scope="session")
def hum_factory():
    """A function that returns hum in white noise, and its true frequency per sample.

    It is independent of the detector's own simulation.
    """

    def synthesize_hum(
        seconds, nominal_hz=50, seed=0, sampling_rate=1000, noise_std=0.01, amplitudes=(0.001, 0.008, 0.002, 0.005)
    ):
        rng = np.random.default_rng(seed)
        time_seconds = np.arange(round(seconds * sampling_rate)) / sampling_rate
        drifts_hz = [0.012 * np.sin(2 * np.pi * (time_seconds / period + rng.random())) for period in (67, 151, 290)]
        frequency_hz = nominal_hz + sum(drifts_hz)
        phase = 2 * np.pi * np.cumsum(frequency_hz) / sampling_rate
        hum = sum(
            amplitude * np.cos(order * phase + rng.uniform(0, 6)) for order, amplitude in enumerate(amplitudes, 1)
        )
        noise = noise_std * (sampling_rate / 1000) ** 0.5 * rng.standard_normal(len(time_seconds))
        return (hum + noise).astype(np.float32), frequency_hz

    return synthesize_hum


@pytest.fixture(scope="session")
def enf_model_directory(tmp_path_factory):
    """A model trained briefly on a small simulated corpus."""
    directory = tmp_path_factory.mktemp("enf") / "model"
    flags = ["--clips", "3200", "--num_train_epochs", "3", "--per_device_train_batch_size", "32"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("allm.baselines.enf.datasets.SIMULATED_CORPUS", {"train": (50, 15), "validation": (30, 20)})
        main(["train", "--detector", "enf", "--output_dir", str(directory), *flags])
    return directory
