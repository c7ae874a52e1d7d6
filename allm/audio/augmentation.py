"""Random augmentation of training audio. It has no access to labels, so both classes are augmented identically."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.random import Generator

from allm.audio import effects
from allm.audio.waveform import limit_peak
lazy from allm.audio.rawboost import apply_rawboost


def _add_random_hum(waveform: np.ndarray, rng: Generator) -> np.ndarray:
    frequency_hz = rng.choice([50, 60]) + rng.normal(0, 0.02)
    snr_db = rng.uniform(12, 26)
    num_harmonics = int(rng.integers(8, 40))
    return effects.add_hum(waveform, frequency_hz, snr_db, num_harmonics, rng)


def _apply_random_speed(waveform: np.ndarray, rng: Generator) -> np.ndarray:
    direction = rng.choice([-1, 1])
    return effects.change_speed(waveform, 1 + direction * rng.uniform(0.005, 0.06))


_RANDOM_TRANSFORMS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "mp3": lambda waveform, rng: effects.apply_codec(waveform, "mp3", int(rng.choice([24, 32, 48, 64, 96]))),
    "opus": lambda waveform, rng: effects.apply_codec(waveform, "opus", int(rng.choice([12, 16, 24, 32]))),
    "aac": lambda waveform, rng: effects.apply_codec(waveform, "aac", int(rng.choice([24, 32, 48, 64]))),
    "g711": lambda waveform, rng: effects.apply_codec(waveform, "g711"),
    "g722": lambda waveform, rng: effects.apply_codec(waveform, "g722"),
    "telephone": lambda waveform, rng: effects.apply_telephone_channel(waveform),
    "noise": lambda waveform, rng: effects.add_noise(waveform, rng.uniform(14, 26), rng),
    "reverb": lambda waveform, rng: effects.add_reverb(waveform, rng.uniform(0.1, 0.6), rng),
    "hum": _add_random_hum,
    "gate": lambda waveform, rng: effects.apply_noise_gate(waveform, rng.uniform(0.05, 0.3)),
    "8bit": lambda waveform, rng: effects.quantize_samples(waveform, 8, rng if rng.random() < 0.5 else None),
    "speed": _apply_random_speed,
    "gain": lambda waveform, rng: effects.change_gain(waveform, rng.uniform(-18, 12)),
}
AUGMENTATION_NAMES = ("rawboost", *_RANDOM_TRANSFORMS)


@dataclass(frozen=True)
class Augmentation:
    """A policy that applies at most one randomly chosen augmentation to a waveform.

    Attributes:
        names: The enabled augmentations, from `AUGMENTATION_NAMES`.
        probability: The probability that a waveform is augmented.
        rawboost_mode: The `mode` of `apply_rawboost`.
        online: If true, sample new parameters on each call. If false, return only the waveform's deterministic views,
            whose features can be cached.
        num_views: The maximum number of deterministic views per waveform.
    """

    names: tuple[str, ...]
    probability: float
    rawboost_mode: int
    online: bool = True
    num_views: int = len(AUGMENTATION_NAMES)

    def __call__(self, waveform: np.ndarray, rng: Generator) -> np.ndarray:
        """Return an augmented `waveform` with `probability`, and otherwise `waveform` itself."""
        if not self.names or rng.random() >= self.probability:
            return waveform
        candidates = self.names if self.online else self.select_view_augmentations(waveform)
        name = candidates[rng.integers(len(candidates))]
        if self.online:
            return self._apply_transform(name, waveform, rng)
        return self.create_view(waveform, name)

    def select_view_augmentations(self, waveform: np.ndarray) -> tuple[str, ...]:
        """Return the augmentation of each view: `names[0]`, then others sampled with a seed derived from `waveform`."""
        shuffled_names = _create_waveform_rng(waveform, salt="").permutation(self.names[1:]).tolist()
        return (*self.names[:1], *shuffled_names)[: self.num_views]

    def create_view(self, waveform: np.ndarray, name: str) -> np.ndarray:
        """Apply the augmentation `name` with a seed derived from `waveform`, so that the result is reproducible."""
        return self._apply_transform(name, waveform, _create_waveform_rng(waveform, salt=name))

    def _apply_transform(self, name: str, waveform: np.ndarray, rng: Generator) -> np.ndarray:
        if name == "rawboost":
            return limit_peak(apply_rawboost(waveform, self.rawboost_mode, rng))
        return limit_peak(_RANDOM_TRANSFORMS[name](waveform, rng))


def _create_waveform_rng(waveform: np.ndarray, salt: str) -> Generator:
    return np.random.default_rng(xxhash.xxh3_64_intdigest(salt.encode() + waveform.tobytes()))
