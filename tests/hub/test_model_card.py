import json

from huggingface_hub import ModelCard

from allm.hub.model_card import render_model_card
from allm.scoring.postprocessing import UNCALIBRATED_WARNING
from allm.storage.config import DetectorConfig
from allm.storage.metadata import ModelMetadata


def test_card_lists_shortcuts_of_model_and_members(tmp_path):
    member_directory = tmp_path / "members/2"
    member_directory.mkdir(parents=True)
    DetectorConfig("probe", {}).save(member_directory)
    ModelMetadata([], shortcuts=["Duration predicts the label."]).save(member_directory)
    metadata = ModelMetadata(["members/2/detector.json"], shortcuts=["Sample rate predicts the label."])
    card = render_model_card("lab/model", DetectorConfig("ensemble", {}), metadata, tmp_path)
    assert "\n\n- Sample rate predicts the label.\n- Member 2: Duration predicts the label.\n\n## Limits" in card


def test_card_of_detector_without_validation_metrics(tmp_path):
    card = render_model_card("lab/model", DetectorConfig("probe", {}), ModelMetadata([]), tmp_path)
    assert "No metrics are recorded" in card
    assert UNCALIBRATED_WARNING in card
    assert "shortcuts" not in card


def test_card_of_model_without_detector_makes_no_detection_claims(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"has_detector": False}))
    metadata = ModelMetadata([], row_counts={"train": {}, "validation": {}, "conversations": {"null": 7}})
    card = ModelCard(render_model_card("lab/chat", DetectorConfig("allm", {}), metadata, tmp_path))
    assert "allm ask lab/chat" in card.text
    assert "- conversations: 7 recordings" in card.text
    assert "deepfake-detection" not in card.data.tags
    for claim in (UNCALIBRATED_WARNING, "p_fake", "Validation", "allm calibrate", "0 real"):
        assert claim not in card.text
