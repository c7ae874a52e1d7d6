"""Features of vocoder and codec artefacts, to which speech encoders are insensitive. They do not require openSMILE."""

import numpy as np

from allm.audio.hum_removal import remove_hum
from allm.grounding import texture, tones
from allm.grounding.stft import StftAnalysis

FEATURES = [*tones.FEATURES, *texture.FEATURES]
FEATURE_GROUP_SIZES = (len(tones.FEATURES), len(texture.FEATURES))
NUM_FEATURES = len(FEATURES)
# The source of the modules that define these is part of the feature cache key.
CODE_DEPENDENCIES = (remove_hum, StftAnalysis, tones.extract_features, texture.extract_features)


def measure(waveform: np.ndarray) -> np.ndarray:
    """Extract the artefact features of one window. They do not depend on its level.

    Args:
        waveform: Mono samples at 16 kHz.

    Returns:
        A float32 array of shape (NUM_FEATURES,), in the order of `FEATURES`.
    """
    analysis = StftAnalysis(waveform)
    return np.r_[tones.extract_features(analysis), texture.extract_features(analysis)].astype(np.float32)
