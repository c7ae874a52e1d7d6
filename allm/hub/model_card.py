"""Rendering of the model card."""

import json
from pathlib import Path

import jinja2
from huggingface_hub import ModelCardData

from allm.options import REDACTED_PATH
from allm.scoring.postprocessing import DEMO_WARNING, UNCALIBRATED_WARNING
from allm.storage.config import DETECTOR_CONFIG_NAME, DetectorConfig
from allm.storage.metadata import ModelMetadata

TEMPLATE_PATH = Path(__file__).with_name("model_card.md.jinja")


def render_model_card(repo_id: str, config: DetectorConfig, metadata: ModelMetadata, model_directory: Path) -> str:
    """Render the `README.md` of the model in `model_directory`."""
    has_detector = _has_detector(config, model_directory)
    card_data = ModelCardData(
        library_name="allm",
        tags=["audio", "deepfake-detection" if has_detector else "audio-text-to-text", config.detector_type],
        base_model=list(metadata.base_models) or None,
        datasets=[name for name in metadata.data if name != REDACTED_PATH] or None,
    )
    warnings = []
    if config.demo:
        warnings.append(DEMO_WARNING)
    if has_detector and not config.calibration.fitted:
        warnings.append(UNCALIBRATED_WARNING)
    member_directories = _list_member_directories(metadata, model_directory)
    configs = [config, *map(DetectorConfig.load, member_directories)]
    shortcuts = list(metadata.shortcuts)
    for member_directory in member_directories:
        member_shortcuts = ModelMetadata.load(member_directory).shortcuts
        shortcuts += [f"Member {member_directory.name}: {shortcut}" for shortcut in member_shortcuts]
    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), trim_blocks=True)
    return template.render(
        front_matter=card_data.to_yaml(),
        repo_id=repo_id,
        config=config,
        metadata=metadata,
        redacted_path=REDACTED_PATH,
        has_detector=has_detector,
        warnings=warnings,
        shortcuts=shortcuts,
        requires_opensmile=any(map(_is_grounded, configs)),
    )


def _has_detector(config: DetectorConfig, model_directory: Path) -> bool:
    """Return False for an audio LLM that was trained on conversations without real and fake labels."""
    if config.detector_type != "allm":
        return True
    return json.loads((model_directory / "config.json").read_bytes()).get("has_detector", True)


def _list_member_directories(metadata: ModelMetadata, model_directory: Path) -> list[Path]:
    """List the directory of each member of an ensemble."""
    return [(model_directory / name).parent for name in metadata.files if name.endswith(f"/{DETECTOR_CONFIG_NAME}")]


def _is_grounded(config: DetectorConfig) -> bool:
    return config.options.get("grounding", "none") != "none"
