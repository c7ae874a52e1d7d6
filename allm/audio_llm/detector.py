"""The audio LLM as a `Detector`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from datasets import Dataset, DatasetDict
lazy from transformers import TrainingArguments

from allm.audio import Audio, AudioLike
from allm.audio.windowing import read_first_window, truncate_audio
from allm.audio_llm.features import CachedFeatureExtractor
from allm.audio_llm.options import ARCHITECTURE_OPTIONS, INHERITED_OPTIONS, LORA_OPTIONS, AudioLLMOptions
from allm.detector import WindowDetector
from allm.errors import AllmError, AudioError
from allm.grounding import egemaps
from allm.model.loading import load_model_and_processor
from allm.model.modeling import ADD_CHAT_HINT, CHAT_ADAPTER, AllmModel
from allm.model.processing import AllmProcessor
from allm.results import Reading, Result
from allm.storage.config import DetectorConfig
from allm.storage.resolve import resolve_model_directory
from allm.utils.devices import resolve_device, resolve_inference_dtype
from allm.utils.distributed import thread_map
lazy from allm.audio_llm.training import train_audio_llm
lazy from allm.chat.session import Conversation, LLMConversation
lazy from allm.explain.ablation import AblationScorer
lazy from allm.explain.explainer import Explainer
lazy from allm.explain.format1.rationale import build_format1_explanation
lazy from allm.explain.statements import state_rationale

CPU_BATCH_SIZE = 16
GPU_BATCH_SIZE = 64
NO_DETECTOR_REASON = "this model was trained without real and fake labels; use allm ask"


class AudioLLMDetector(WindowDetector):
    """Detects synthetic speech with an audio LLM.

    Args:
        folder: The model directory.
        config: The contents of its `detector.json`.
        device: A torch device name, or `auto`.
        dtype: `float32`, `bfloat16` or `auto`.
        components: A model and a processor that were already loaded from `folder`. They are used unchanged, so
            `device` and `dtype` are ignored.

    Attributes:
        model: The transformers model. Unless it was passed in `components`, it is optimized for inference.
        processor: The transformers processor.
    """

    Options = AudioLLMOptions
    supports_conversations = True
    options: AudioLLMOptions
    model: AllmModel
    processor: AllmProcessor

    def __init__(
        self,
        folder: Path,
        config: DetectorConfig,
        device: str = "auto",
        dtype: str = "auto",
        *,
        components: tuple[AllmModel, AllmProcessor] | None = None,
    ) -> None:
        self._components = components
        self._calibration_extractor: CachedFeatureExtractor | None = None
        super().__init__(folder, config, device, dtype)

    @classmethod
    def get_inherited_options(cls, model: str) -> dict[str, Any]:
        """Return the options that `--init_from model` takes from the saved model."""
        config = DetectorConfig.load(resolve_model_directory(model))
        if config.detector_type != "allm":
            raise AllmError(f"--init_from {model} is a {config.detector_type} detector, not an audio LLM.")
        names = [*ARCHITECTURE_OPTIONS, *INHERITED_OPTIONS]
        if config.options["llm_mode"] == "lora":
            names += LORA_OPTIONS
        return {name: config.options[name] for name in names}

    @classmethod
    def get_default_config(cls, use_cpu: bool) -> tuple[str, str]:
        """Return the name of the training config that suits this machine, and the reason."""
        if torch.cuda.is_available() and not use_cpu:
            return "gpu", "a CUDA device was found"
        return "cpu", "there is no CUDA device to use"

    @classmethod
    def fit(cls, data: DatasetDict, options: AudioLLMOptions, args: TrainingArguments, folder: Path) -> dict[str, Any]:
        """Train the model and its chat adapter, save them to `folder`, and return a report."""
        return train_audio_llm(data, options, args, folder)

    def restore(self, device: str, dtype: str) -> None:
        """Load the model and the processor from `self.folder`."""
        self.model, self.processor = self._components or self._load_components(device, dtype)
        if self.processor.grounding != "none":
            egemaps.load_extractor()  # without openSMILE, a server fails at start-up instead of at each request
        self.windowing = self.options.windowing
        device_type = self.model.device.type
        requested_size = CPU_BATCH_SIZE if device_type == "cpu" else GPU_BATCH_SIZE
        self.batch_size = self.options.get_max_batch_size(device_type, requested_size)

    @torch.inference_mode()
    def score_windows(self, waveforms: list[np.ndarray]) -> list[float]:
        """Return the uncalibrated score of each 16 kHz window. Higher means real."""
        if self._calibration_extractor:
            inputs = self._calibration_extractor.build_inputs(waveforms)
        else:
            feature_values = list(thread_map(self.processor.extract_features, waveforms))
            inputs = self.processor.collate_batch(waveforms, feature_values)
        return self.model(**inputs.to(self.model.device)).scores.tolist()

    def read(
        self, audios: Iterable[Audio], transform: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Iterator[Reading]:
        """Score recordings as `WindowDetector.read` does. A model that was trained without labels scores nothing."""
        if self.model.config.has_detector:
            return super().read(audios, transform)
        return (Reading(reason=NO_DETECTOR_REASON) for _ in audios)

    @cached_property
    def chat_model(self) -> AllmModel:
        """The model that generates replies. It is a second copy of the LLM, with the chat adapter merged."""
        if not self.model.merged_adapter:
            return self.model
        chat_model, _ = load_model_and_processor(self.folder, self.model.compute_dtype, adapter=CHAT_ADAPTER)
        chat_model.encoder = self.model.encoder
        return chat_model.to(self.model.device).optimize_for_inference(CHAT_ADAPTER)

    def build_explainer(self) -> Explainer:
        """Return an `Explainer` for the current calibration."""
        return Explainer(
            AblationScorer(self.model, self.processor, self.config.calibration, self.batch_size), self.windowing
        )

    def explain(self, audio: Audio, result: Result, plots: Path | None) -> dict[str, Any]:
        """Return `rationale`, `rationale_source`, `evidence` and `attributions` for a scored result."""
        explainer = self.build_explainer()
        window = explainer.encode_decisive_window(audio, result)
        if self.model.config.rationale_version == 1:
            return build_format1_explanation(explainer.scorer, self.folder, window, result)
        findings = explainer.compute_findings(window, result)
        rationale, source = " ".join(state_rationale(findings)), "template"
        if self.model.chat_projector:
            conversation = LLMConversation(self.chat_model, self.processor, result, window.encoder_features, findings)
            turn = conversation.generate_rationale()
            rationale, source = turn.reply, turn.source
        return {"rationale": rationale, "rationale_source": source, **explainer.serialize_evidence(window, findings)}

    def conversation(self, audio: AudioLike, result: Result | None = None) -> Conversation:
        """Return a `Conversation` whose `ask` method answers questions about one recording.

        Args:
            audio: The recording.
            result: The output of `detect` for `audio`. By default the recording is scored first.

        Raises:
            AudioError: If the recording cannot be decoded.
        """
        recording = Audio.of(audio)
        result = result or self.detect(recording)
        if result.error:
            raise AudioError(result.error)
        recording = result.select_stream(recording)
        if not self.model.config.has_detector:
            return self._start_conversation_without_findings(recording, result)
        if result.score is None:
            return Conversation(result, f"I cannot assess this recording ({result.reason}).")
        if not self.model.chat_projector:
            warning = (
                f"This model has no chat adapter, so it answers every question with its rationale. {ADD_CHAT_HINT}"
            )
            rationale = self.explain(recording, result, None)["rationale"]
            return Conversation(replace(result, warnings=[*result.warnings, warning]), rationale)
        explainer = self.build_explainer()
        window = explainer.encode_decisive_window(recording, result)
        findings = explainer.compute_findings(window, result)
        return LLMConversation(self.chat_model, self.processor, result, window.encoder_features, findings)

    @torch.no_grad()
    def _start_conversation_without_findings(self, recording: Audio, result: Result) -> Conversation:
        waveform = read_first_window(recording, self.windowing)
        if waveform is None:
            return Conversation(result, "I cannot assess this recording (it is silent or too short).")
        (features,) = self.model.encode_audio([torch.from_numpy(waveform).to(self.model.device)])
        return LLMConversation(self.chat_model, self.processor, result, features.cpu().numpy(), None)

    def calibrate(self, rows: Dataset, seed: int = 0) -> dict[str, float]:
        """Calibrate as `Detector.calibrate` does, reading the feature cache that training has filled.

        Ordinary scoring does not use the cache, so that it creates no files.
        """
        extractor = CachedFeatureExtractor(self.processor, self.options.cache_dir)
        extractor.enable_encoder_cache(self.model)
        self._calibration_extractor = extractor
        try:
            return super().calibrate(rows, seed)
        finally:
            self._calibration_extractor = None

    def augment_calibration_readings(self, readings: Sequence[Reading], rows: Dataset, seed: int) -> Sequence[Reading]:
        """Add the score of one augmented view per window: a calibration on clean audio alone is overconfident."""
        if not self.options.augment:
            return readings
        augmentation = replace(self.options.augmentation, probability=1.0)
        transform = partial(augmentation, rng=np.random.default_rng(seed))
        audios = (truncate_audio(trial.audio, self.max_seconds) for trial in self.iter_trials(rows, seed))
        augmented_readings = self.read(audios, transform)
        return [
            replace(reading, spans=reading.spans + augmented_reading.spans)
            for reading, augmented_reading in zip(readings, augmented_readings, strict=True)
        ]

    def _load_components(self, device_name: str, dtype_name: str) -> tuple[AllmModel, AllmProcessor]:
        device = resolve_device(device_name)
        dtype = resolve_inference_dtype(dtype_name, self.options.dtype, device)
        model, processor = load_model_and_processor(self.folder, dtype)
        model.to(device).optimize_for_inference()
        model.name_or_path = str(self.folder)
        return model, processor
