"""Audio LLMs that classify speech as real or fake.

>>> allm.load("runs/cpu").detect("call.mp3").verdict
'fake'
"""

from os import PathLike
from pkgutil import extend_path

from allm.errors import AllmError
lazy from allm.detector import Detector
lazy from allm.registry import load_detector

# Lets a checkout find the sibling directories that are installed as allm.eval, allm.prompts and so on.
__path__ = extend_path(__path__, __name__)
__all__ = ["AllmError", "load"]


def load(
    model: str | PathLike[str], *, device: str = "auto", dtype: str = "auto", fake_label: str | None = None
) -> Detector:
    """Load a detector from disk or from the Hugging Face Hub.

    Args:
        model: The output directory of a training run, the directory of a transformers audio classifier, or the Hub id
            of either. `ID@revision` selects a branch, tag or commit.
        device: A torch device name. `auto` selects CUDA if it is available.
        dtype: `float32` or `bfloat16`. `auto` selects the faster one on `device`.
        fake_label: The name of the fake class of a transformers classifier whose labels do not identify it.

    Raises:
        AllmError: If the model is missing, incomplete or damaged, or `device` or `dtype` is invalid.
    """
    return load_detector(model, device, dtype, fake_label)
