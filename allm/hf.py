"""Importing this module registers the audio LLM with transformers' `AutoModel`, `AutoProcessor` and `pipeline`.

>>> import allm.hf, transformers
>>> transformers.pipeline("audio-deepfake-detection", "user/model")("call.mp3")["verdict"]
'fake'
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoProcessor, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from allm.audio import AudioLike
from allm.audio_llm.detector import AudioLLMDetector
from allm.errors import AllmError
from allm.model import processing
from allm.model.configuration import AllmConfig
from allm.model.modeling import AllmModel, remove_padding
from allm.results import Result
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.storage.integrity import verify_model_files
from allm.storage.resolve import MODEL_HINT
from allm.utils.devices import resolve_device
from allm.utils.hub import wrap_hub_errors
lazy from allm.audio_llm.generation import generate_verdicts, generate_with_findings

TASK = "audio-deepfake-detection"
DOWNLOAD_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


class AllmProcessor(processing.AllmProcessor):
    """The class that `AutoProcessor` loads. transformers finds it by its name, which must equal its base class's."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        """Load the processor as transformers does, and verify the checksums of all files but the weights.

        Raises:
            AllmError: If the model cannot be downloaded, or a file is missing or damaged.
        """
        directory, kwargs = _resolve_snapshot(pretrained_model_name_or_path, kwargs, skip_weights=True)
        with _verify_snapshot(directory, skip_weights=True):
            return super().from_pretrained(directory, **kwargs)


class AllmForDetection(AllmModel):
    """The class that `AutoModel` loads: `AllmModel`, whose `generate` also receives the detector's findings.

    Attributes:
        model_directory: The local directory, or the snapshot of the Hub commit, that the weights were loaded from.
        detector_config: Its `detector.json` at that time. None for the output of `save_pretrained`, which has none.
    """

    model_directory: Path | None = None
    detector_config: DetectorConfig | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load the model as transformers does, verify its checksums, and load the calibration of the same commit.

        Raises:
            AllmError: If the model cannot be downloaded, or a file is missing or damaged.
        """
        if pretrained_model_name_or_path is None:  # the weights are in the argument `state_dict`
            return super().from_pretrained(None, *args, **kwargs)
        directory, kwargs = _resolve_snapshot(pretrained_model_name_or_path, kwargs)
        with _verify_snapshot(directory) as detector_config:
            output = super().from_pretrained(directory, *args, **kwargs)
        model = output[0] if kwargs.get("output_loading_info") else output
        model.model_directory = directory
        model.detector_config = detector_config
        return output

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_values: Tensor | None = None,
        input_values_mask: Tensor | None = None,
        audio: Tensor | None = None,
        audio_lengths: Tensor | None = None,
        artefacts: Tensor | None = None,
        add_findings: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Return `input_ids` followed by the reply, given the output of `AllmProcessor`.

        For a conversation, the detector scores the recording, its findings and decisive window replace the audio in
        the prompt, and transformers' `generate` produces the reply, which is not verified. For scoring inputs, the
        reply is the calibrated verdict.

        Args:
            input_ids: The prompts.
            attention_mask: The padding mask of `input_ids`.
            input_values: The recordings of conversations, of any length.
            input_values_mask: Their padding mask.
            audio: The clips of scoring inputs.
            audio_lengths: Their lengths.
            artefacts: Their artefact features.
            add_findings: If false, generate from the inputs as they are.
            **kwargs: Arguments of transformers' `generate`.

        Raises:
            AllmError: If the model has no LLM, or was not loaded from a finished training run.
        """
        if input_ids is None:
            raise AllmError(processing.NO_LLM_MESSAGE)
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        if audio is not None and audio_lengths is not None:
            return generate_verdicts(_build_detector(self), remove_padding(audio, audio_lengths), input_ids, **kwargs)
        if add_findings and input_values is not None and input_values_mask is not None:
            waveforms = remove_padding(input_values, input_values_mask.sum(dim=1))
            return generate_with_findings(_build_detector(self), waveforms, input_ids, attention_mask, **kwargs)
        if input_values is not None:
            kwargs |= {"input_values": input_values, "input_values_mask": input_values_mask}
        return super().generate(input_ids=input_ids, attention_mask=attention_mask, **kwargs)


class DetectionPipeline(Pipeline):
    """Accepts the inputs of `Detector.detect` or `datasets` audio dicts, and returns rows of `allm detect --json`."""

    processor: AllmProcessor
    _load_processor = False  # it comes from the model's snapshot, since `AutoProcessor` retries an unreachable Hub
    _load_tokenizer = False
    _load_feature_extractor = False
    _load_image_processor = False

    def __init__(self, model: AllmModel, *args: Any, device: Any = None, **kwargs: Any) -> None:
        if device is None and not getattr(model, "hf_device_map", None):
            device = "auto"  # transformers would select MPS on a Mac, which has no float64
        if isinstance(device, str | torch.device):
            device = resolve_device(str(device))
        super().__init__(model, *args, device=device, **kwargs)
        if isinstance(self.processor, str):
            self.processor = AllmProcessor.from_pretrained(self.processor)
        self.detector = _build_detector(self.model, self.processor)
        self.processor = self.detector.processor
        self.model.optimize_for_inference()

    def __call__(self, inputs: Any, batch_size: int | None = None, **kwargs: Any) -> Any:
        """Score one input or a list. `batch_size` is ignored, because the detector batches windows across files."""
        if not isinstance(inputs, list):
            return super().__call__(inputs, **kwargs)
        recordings = [self.preprocess(audio) for audio in inputs]
        return [result.to_dict() for result in self.detector.detect(recordings, **kwargs)]

    def _sanitize_parameters(self, explain: bool = False) -> tuple[dict, dict, dict]:
        return {}, {"explain": explain}, {}

    def preprocess(self, audio: AudioLike | dict[str, Any]) -> AudioLike:
        """Convert a `datasets` audio dict to an input of `Detector.detect`."""
        if not isinstance(audio, dict):
            return audio
        samples = audio.get("array", audio.get("raw"))
        if samples is None:
            return audio.get("bytes") or audio["path"]
        return samples, audio["sampling_rate"]

    def forward(self, audio: AudioLike, **kwargs: Any) -> Result:
        """Score one recording. The detector handles device placement and gradient modes itself."""
        return self._forward(audio, **kwargs)

    def _forward(self, audio: AudioLike, explain: bool) -> Result:
        return self.detector.detect(audio, explain)

    def postprocess(self, result: Result) -> dict[str, Any]:
        """Convert the result to a row of `allm detect --json`."""
        return result.to_dict()


def _resolve_snapshot(
    name: str | os.PathLike[str], kwargs: dict[str, Any], skip_weights: bool = False
) -> tuple[Path, dict[str, Any]]:
    """Return the local directory that `from_pretrained(name, **kwargs)` means, and the `kwargs` that remain."""
    download_kwargs = {key: value for key, value in kwargs.items() if key in DOWNLOAD_ARGUMENTS}
    remaining_kwargs = {key: value for key, value in kwargs.items() if key not in DOWNLOAD_ARGUMENTS}
    subfolder = remaining_kwargs.pop("subfolder", None) or ""
    if Path(name).is_dir():
        return Path(name, subfolder).absolute(), remaining_kwargs
    with wrap_hub_errors(f"Cannot load the model {name}", MODEL_HINT, str(name)):
        snapshot_directory = snapshot_download(
            str(name),
            allow_patterns=PurePosixPath(subfolder, "*").as_posix(),
            ignore_patterns="*.safetensors" if skip_weights else None,
            **download_kwargs,
        )
    return Path(snapshot_directory, subfolder), remaining_kwargs


@contextmanager
def _verify_snapshot(directory: Path, skip_weights: bool = False) -> Iterator[DetectorConfig | None]:
    """Yield the config of `directory` if it has one, and verify the model's files while the block runs."""
    config = DetectorConfig.load(directory)
    with verify_model_files(directory, config, skip_weights):
        yield config if (directory / DETECTOR_CONFIG_NAME).exists() else None


def _build_detector(model: AllmModel, processor: processing.AllmProcessor | None = None) -> AudioLLMDetector:
    """Wrap a model that transformers loaded in a detector, without modifying the model."""
    if not isinstance(model, AllmForDetection) or not model.model_directory or not model.detector_config:
        raise AllmError(
            f"{model.name_or_path or 'This model'} has no calibration, because it has no {DETECTOR_CONFIG_NAME}, which "
            "`save_pretrained` does not write. Load the output directory of a finished training run."
        )
    if processor is None:
        with verify_model_files(model.model_directory, model.detector_config, skip_weights=True):
            processor = processing.AllmProcessor.from_pretrained(model.model_directory, trust_remote_code=False)
    return AudioLLMDetector(model.model_directory, model.detector_config, components=(model, processor))


AutoConfig.register(AllmConfig.model_type, AllmConfig)
AutoModel.register(AllmConfig, AllmForDetection)
AutoProcessor.register(AllmConfig, AllmProcessor)
PIPELINE_REGISTRY.register_pipeline(TASK, DetectionPipeline, pt_model=AutoModel, type="audio")
