"""The recording conditions. The findings omit them, so the LLM must take the answer from the audio tokens."""

import numpy as np

from allm.audio import effects
from allm.audio.waveform import estimate_bandwidth_hz, limit_peak
from allm.chat.tasks.base import GroundTruth

# Each key is also the word whose embedding initializes the audio tokens.
ANSWERS = {
    "clean": "It sounds clean.",
    "narrow": "It sounds narrow, like a telephone call.",
    "noisy": "It sounds noisy.",
    "echo": "It sounds echoey, like a large room.",
}
MAX_TELEPHONE_BANDWIDTH_HZ = 4200


def apply_random_channel(waveform: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, str]:
    """Return `waveform` through a random channel, and the channel's key in `ANSWERS`."""
    channel = str(rng.choice(list(ANSWERS)))
    if channel == "narrow":
        waveform = effects.apply_telephone_channel(waveform)
    elif channel == "noisy":
        waveform = effects.add_noise(waveform, rng.uniform(8, 22), rng)
    elif estimate_bandwidth_hz(waveform) <= MAX_TELEPHONE_BANDWIDTH_HZ:
        channel = "narrow"
    elif channel == "echo":
        waveform = effects.add_reverb(waveform, rng.uniform(0.4, 0.9), rng)
    return limit_peak(waveform), channel


def build_answer(truth: GroundTruth) -> str:
    """Describe the channel."""
    return ANSWERS[truth.channel]


def grade_reply(reply: str, truth: GroundTruth) -> bool:
    """Require the true channel, and no other."""
    return [channel for channel in ANSWERS if channel in reply.lower()] == [truth.channel]
