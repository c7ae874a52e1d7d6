"""Robustness conditions: the training augmentations at fixed settings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from allm.audio import Audio, effects
from allm.audio.constants import SAMPLING_RATE
from allm.audio.waveform import limit_peak
from allm.errors import AllmError, AudioError

CLEAN = "clean"


class Condition(NamedTuple):
    """A description for the report, and a function from `(waveform, rng)` to the degraded 16 kHz waveform."""

    description: str
    transform: Callable[[np.ndarray, np.random.Generator], np.ndarray]


CONDITIONS = {
    "mp3": Condition("MP3 at 64 kbit/s", lambda waveform, rng: effects.apply_codec(waveform, "mp3", 64)),
    "opus": Condition("Opus at 16 kbit/s", lambda waveform, rng: effects.apply_codec(waveform, "opus", 16)),
    "aac": Condition("AAC at 32 kbit/s", lambda waveform, rng: effects.apply_codec(waveform, "aac", 32)),
    "g711": Condition("G.711 at 8 kHz", lambda waveform, rng: effects.apply_codec(waveform, "g711")),
    "telephone": Condition(
        "300 to 3,400 Hz band-pass, then G.711", lambda waveform, rng: effects.apply_telephone_channel(waveform)
    ),
    "noise": Condition("white noise at 20 dB SNR", lambda waveform, rng: effects.add_noise(waveform, 20, rng)),
    "reverb": Condition(
        "reverberation with an RT60 of 0.4 s", lambda waveform, rng: effects.add_reverb(waveform, 0.4, rng)
    ),
    "hum50": Condition(
        "50 Hz hum, 20 harmonics, at 20 dB SNR", lambda waveform, rng: effects.add_hum(waveform, 50, 20, 20, rng)
    ),
    "hum60": Condition(
        "60 Hz hum, 20 harmonics, at 20 dB SNR", lambda waveform, rng: effects.add_hum(waveform, 60, 20, 20, rng)
    ),
    "gain": Condition("12 dB attenuation", lambda waveform, rng: effects.change_gain(waveform, -12)),
    "trimmed": Condition("leading and trailing silence removed", lambda waveform, rng: effects.trim_silence(waveform)),
}
CONDITION_ALIASES = {"reverberation": "reverb", "trim": "trimmed", "g.711": "g711"}


def parse_conditions(names: list[str]) -> list[str]:
    """Parse the values of `--conditions` into unique condition names, starting with `CLEAN`.

    Args:
        names: Condition names, aliases or `all`. An element may contain several, separated by commas or spaces.

    Raises:
        AllmError: If a name is unknown.
    """
    tokens = " ".join(names).lower().replace(",", " ").split()
    conditions = [CONDITION_ALIASES.get(token, token) for token in tokens]
    for condition in conditions:
        if condition not in (*CONDITIONS, CLEAN, "all"):
            raise AllmError(f"Unknown condition {condition!r}. --conditions accepts {', '.join(CONDITIONS)}, or all.")
    if "all" in conditions:
        conditions = list(CONDITIONS)
    return list(dict.fromkeys([CLEAN, *conditions]))


def apply_condition(condition: str, audio: Audio, seed: int) -> Audio:
    """Return `audio` degraded by `condition`.

    The random state depends only on `seed` and the samples, so trial order, sharding and resuming do not affect the
    result. If `audio` cannot be decoded, the returned audio raises that `AudioError` when it is read.
    """
    if condition == CLEAN:
        return audio
    try:
        waveform = audio.read(SAMPLING_RATE)
        if not len(waveform):
            return audio
        rng = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(waveform.data)])
        degraded_waveform = limit_peak(CONDITIONS[condition].transform(waveform, rng))
        return Audio((degraded_waveform, SAMPLING_RATE), audio.name)
    except AudioError as error:
        return _UnreadableAudio(audio.source, audio.name, error_message=str(error))


@dataclass(frozen=True, eq=False)
class _UnreadableAudio(Audio):
    """Defers a decoding error to the detector, which reports it in the result of this trial."""

    error_message: str = ""

    def iter_chunks(self, sampling_rate: int) -> Iterator[np.ndarray]:
        raise AudioError(self.error_message)
