"""The 88 eGeMAPSv02 functionals. Only this module imports openSMILE, whose license forbids commercial use."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from allm.audio.constants import SAMPLING_RATE
from allm.utils.error_handling import wrap_errors

if TYPE_CHECKING:
    from opensmile import Smile

_ALTERNATIVE_HINT = "or train a model with --grounding none."


@cache
def load_extractor() -> Smile:
    """Return the openSMILE extractor. Threads can share it: each call releases the GIL and has its own state.

    Raises:
        AllmError: If openSMILE is not installed or cannot start.
    """
    install_hint = f"Run `pip install opensmile`, {_ALTERNATIVE_HINT}"
    # The import raises RuntimeError on a platform for which the wheel has no compiled library.
    with wrap_errors("Grounding needs openSMILE", install_hint, ImportError, OSError, RuntimeError):
        import opensmile
    path_hint = f"Install it under a path with only ASCII characters, {_ALTERNATIVE_HINT}"
    # openSMILE encodes the paths of its config files as ASCII.
    with wrap_errors("openSMILE cannot start", path_hint, UnicodeError):
        return opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02, opensmile.FeatureLevel.Functionals)


def extract_features(waveform: np.ndarray) -> np.ndarray:
    """Return 88 finite float32 values, in the order of `prompts/features.yaml`."""
    # openSMILE casts to int16 without clipping, which would wrap +1.0 to -32768.
    clipped = np.clip(waveform, -1.0, 32767 / 32768)
    values = load_extractor()(clipped, SAMPLING_RATE)
    return np.nan_to_num(values.reshape(-1), nan=0.0, posinf=0.0, neginf=0.0).astype(np.float32)
