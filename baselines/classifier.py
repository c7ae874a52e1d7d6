"""A detector that wraps any pretrained transformers audio-classification model."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor, nn
from transformers import AutoFeatureExtractor, AutoModelForAudioClassification
lazy from datasets import DatasetDict
lazy from transformers import TrainingArguments

from allm.audio import Audio
from allm.audio.constants import SAMPLING_RATE
from allm.audio.windowing import Windowing
from allm.data.parsing import LABEL_ALIASES, normalize_key
from allm.detector import WindowDetector
from allm.errors import AllmError
from allm.results import Reading, Result
from allm.scoring.postprocessing import UNCALIBRATED_WARNING
from allm.storage.config import DETECTOR_CONFIG_NAME
from allm.storage.staging import stage_model_directory
from allm.utils.devices import autocast, resolve_device, resolve_inference_dtype
from allm.utils.error_handling import wrap_errors
from allm.utils.formatting import format_truncated_list
from allm.utils.pretrained import load_pretrained_strict, suppress_transformers_logging

THIRD_PARTY_WARNING = (
    "This model is not calibrated: its probabilities are the publisher's raw outputs, which are often overconfident. "
    "Calibrate them on labelled audio with `allm calibrate`."
)
CLASS_NAME_ALIASES = {
    **LABEL_ALIASES,
    **dict.fromkeys(["human", "authentic", "natural", "original"], "real"),
    **dict.fromkeys(["ai", "aigenerated", "generated", "synthetic", "synthesized", "cloned", "artificial"], "fake"),
}
CLASS_NAME_PATTERN = re.compile(r"(?P<negation>not|non)?(?P<stem>.*?)(?:voice|audio|speech)?")
OPPOSITE_LABELS = {"real": "fake", "fake": "real"}


def parse_class_name(class_name: str) -> str | None:
    """Map a model's class name to `real` or `fake`, or return None if it is not recognized.

    The entire name must match, so `not fake` is `real`.
    """
    match = CLASS_NAME_PATTERN.fullmatch(normalize_key(class_name))
    if match is None or match["stem"] not in CLASS_NAME_ALIASES:
        return None
    label = CLASS_NAME_ALIASES[match["stem"]]
    return OPPOSITE_LABELS[label] if match["negation"] else label


def build_fake_class_mask(class_names: list[str], fake_label: str | None) -> list[bool]:
    """Determine which of a model's classes are fake.

    Args:
        class_names: The model's `id2label` values, in class order.
        fake_label: Comma-separated names or indices of the fake classes. If None, every class name must be one that
            `parse_class_name` recognizes.

    Raises:
        AllmError: If a name is not recognized, or if a model with several classes has no real or no fake class.
    """
    class_list = format_truncated_list([f"{index} ({name})" for index, name in enumerate(class_names)], 10)
    if fake_label is None:
        labels = [parse_class_name(name) for name in class_names]
        if None in labels:
            raise AllmError(
                f"This model's labels do not identify the fake class: {class_list}. "
                "Look it up in the model card, and pass it with --fake_label."
            )
        fake_mask = [label == "fake" for label in labels]
    else:
        # A class name takes precedence over an index with the same spelling.
        class_indices = {str(index): index for index in range(len(class_names))}
        class_indices |= {name.strip().casefold(): index for index, name in enumerate(class_names)}
        requested_names = {name.strip().casefold() for name in str(fake_label).split(",")}
        if not requested_names <= class_indices.keys():
            raise AllmError(f"--fake_label {fake_label} is not among this model's classes: {class_list}.")
        fake_indices = {class_indices[name] for name in requested_names}
        fake_mask = [index in fake_indices for index in range(len(class_names))]
    if len(class_names) > 1 and len(set(fake_mask)) == 1:
        raise AllmError(
            f"At least one class must be real and one fake among {class_list}. Pass the fake classes with --fake_label."
        )
    return fake_mask


@dataclass
class ClassifierOptions:
    """Options of `ClassifierDetector`. `build_fake_class_mask` describes `fake_label`."""

    fake_label: str | None = None


class ClassifierDetector(WindowDetector):
    """Scores each window with the log odds of an `AutoModelForAudioClassification` model."""

    Options = ClassifierOptions
    windowing = Windowing(4.0)

    @classmethod
    def fit(cls, data: DatasetDict, options: Any, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Raise `AllmError`: this detector is inference-only."""
        raise AllmError(
            "allm does not train transformers classifiers. Pass one as MODEL to `allm detect`, `eval` or `calibrate`."
        )

    def restore(self, device: str, dtype: str) -> None:
        """Load the model and its feature extractor, without running remote code."""
        self.device = resolve_device(device)
        # A third-party model has not been validated in bfloat16, so `auto` means float32.
        self.dtype = resolve_inference_dtype(dtype, "float32", self.device)
        self.batch_size = 4 if self.device.type == "cpu" else 32
        hint = "It requires its weights and preprocessor_config.json, and must not depend on custom code."
        with (
            wrap_errors(f"Cannot load the classifier in {self.folder}", hint, Exception),
            suppress_transformers_logging(),
        ):
            self.feature_extractor = AutoFeatureExtractor.from_pretrained(self.folder, trust_remote_code=False)
            model = load_pretrained_strict(
                AutoModelForAudioClassification, self.folder, dtype=torch.float32, weights_only=True
            )
        class_names = [str(model.config.id2label[index]) for index in range(model.config.num_labels)]
        self.fake_mask = torch.tensor(build_fake_class_mask(class_names, self.options.fake_label))
        self.model = model.to(self.device).eval()
        _disable_head_autocast(model.classifier, self.device)

    def score_windows(self, waveforms: list[np.ndarray]) -> list[float]:
        """Score windows in batches of equal length, because padding changes the output of many of these models."""
        lengths = np.array([len(waveform) for waveform in waveforms])
        scores = np.empty(len(waveforms))
        for length in set(lengths):
            batch_indices = np.flatnonzero(lengths == length)
            scores[batch_indices] = self._compute_log_odds([waveforms[index] for index in batch_indices])
        return scores.tolist()

    @torch.inference_mode()
    def _compute_log_odds(self, waveforms: list[np.ndarray]) -> np.ndarray:
        """Return log(p_real / p_fake) for each of `waveforms`, which have equal lengths."""
        sampling_rate = self.feature_extractor.sampling_rate
        if sampling_rate != SAMPLING_RATE:
            waveforms = [soxr.resample(waveform, SAMPLING_RATE, sampling_rate) for waveform in waveforms]
        inputs = self.feature_extractor(waveforms, sampling_rate=sampling_rate, return_tensors="pt").to(self.device)
        with autocast(self.device, self.dtype):
            logits = self.model(**inputs).logits.cpu()
        if len(self.fake_mask) == 1:  # a single logit is the log odds of its own class
            log_odds = -logits[:, 0] if self.fake_mask[0] else logits[:, 0]
        else:
            log_odds = logits[:, ~self.fake_mask].logsumexp(1) - logits[:, self.fake_mask].logsumexp(1)
        return log_odds.numpy()

    def build_result(self, audio: Audio, reading: Reading) -> Result:
        """Build the result, with `THIRD_PARTY_WARNING` instead of the generic calibration warning."""
        result = super().build_result(audio, reading)
        warnings = [THIRD_PARTY_WARNING if warning == UNCALIBRATED_WARNING else warning for warning in result.warnings]
        return replace(result, warnings=warnings)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its current calibration to the directory `folder`.

        A publisher's directory may contain pickles, checkpoints and logs, so it is serialized again and not copied.
        """
        if (self.folder / DETECTOR_CONFIG_NAME).exists():
            super().save(folder)
            return
        with stage_model_directory(Path(folder), self.config) as staging_directory, suppress_transformers_logging():
            self.model.save_pretrained(staging_directory)
            self.feature_extractor.save_pretrained(staging_directory)


def _disable_head_autocast(head: nn.Module, device: torch.device) -> None:
    """Make `head` run in float32, because bfloat16 logits produce tied scores."""
    original_forward = head.forward

    @torch.autocast(device.type, enabled=False)
    def forward(hidden_states: Tensor) -> Tensor:
        return original_forward(hidden_states.float())

    head.forward = forward
