import io
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.tiny_models import SAMPLING_RATE, synthesize_speech, train_classifier

import allm
from allm.baselines.classifier import build_fake_class_mask
from allm.data.options import DataOptions
from allm.errors import AllmError


@torch.no_grad()
def compute_reference_logits(model_directory, waveform):
    feature_extractor = transformers.AutoFeatureExtractor.from_pretrained(model_directory)
    model = transformers.AutoModelForAudioClassification.from_pretrained(model_directory)
    inputs = feature_extractor(waveform, sampling_rate=SAMPLING_RATE, return_tensors="pt")
    return model(**inputs).logits[0].tolist()


@pytest.mark.parametrize(("class_names", "sign"), [(("Bona-fide", "Spoof"), 1), (("AIVoice", "HumanVoice"), -1)])
def test_score_matches_reference_log_odds_in_mixed_length_batch(class_names, sign, classifier_factory):
    model_directory = classifier_factory(*class_names)
    waveforms = [synthesize_speech(1, 1), synthesize_speech(0.7, 2), synthesize_speech(1, 3, fake=True)]
    results = allm.load(model_directory).detect([(waveform, SAMPLING_RATE) for waveform in waveforms])
    for waveform, result in zip(waveforms, results, strict=True):
        logits = compute_reference_logits(model_directory, waveform)
        assert result.score == pytest.approx(sign * (logits[0] - logits[1]), abs=1e-4)
        (warning,) = result.warnings
        assert "allm calibrate" in warning
    bfloat16_result = allm.load(model_directory, dtype="bfloat16").detect((waveforms[0], SAMPLING_RATE))
    assert bfloat16_result.score == pytest.approx(results[0].score, abs=0.2)


def test_score_negates_single_fake_logit(classifier_factory):
    model_directory = classifier_factory("fake")
    waveform = synthesize_speech()
    (fake_logit,) = compute_reference_logits(model_directory, waveform)
    assert allm.load(model_directory).detect((waveform, SAMPLING_RATE)).score == pytest.approx(-fake_logit, abs=1e-4)


def test_score_matches_reference_for_spectrogram_model(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ASTConfig(**sizes, max_length=100, id2label={0: "fake", 1: "real"})
    transformers.ASTForAudioClassification(config).save_pretrained(tmp_path)
    transformers.ASTFeatureExtractor(max_length=100).save_pretrained(tmp_path)
    waveform = synthesize_speech()
    fake_logit, real_logit = compute_reference_logits(tmp_path, waveform)
    result = allm.load(tmp_path).detect((waveform, SAMPLING_RATE))
    assert result.score == pytest.approx(real_logit - fake_logit, abs=1e-4)


@pytest.mark.parametrize(
    ("class_names", "fake_label", "expected_mask"),
    [
        (["fake", "not fake"], None, [True, False]),
        (["REAL_AUDIO", "AI-generated", "cloned"], None, [False, True, True]),
        (["LABEL_0", "LABEL_1"], "label_0", [True, False]),
        (["LABEL_0", "LABEL_1"], "1", [False, True]),
        (["1", "0"], "1", [True, False]),
        (["real", "tts", "vc"], "tts, vc", [False, True, True]),
        (["real", "fake"], "real", [True, False]),
    ],
)
def test_build_fake_class_mask_resolves_names_and_indices(class_names, fake_label, expected_mask):
    assert build_fake_class_mask(class_names, fake_label) == expected_mask


@pytest.mark.parametrize(
    ("class_names", "fake_label", "expected_message"),
    [
        (["LABEL_0", "LABEL_1"], None, "do not identify the fake class"),
        (["human", "dog"], None, "do not identify the fake class"),
        (["fake", "spoof"], None, "one class must be real"),
        (["real", "fake"], "2", "not among"),
    ],
)
def test_build_fake_class_mask_rejects_invalid_labels(class_names, fake_label, expected_message):
    with pytest.raises(AllmError, match=expected_message):
        build_fake_class_mask(class_names, fake_label)


def test_save_writes_self_contained_model_with_fake_label(run_cli, corpus_directory, tmp_path):
    source_directory = train_classifier(tmp_path / "source", ("LABEL_0", "LABEL_1"))
    audio_path = corpus_directory / "test/real/000.flac"
    (source_directory / "training_args.bin").write_bytes(b"a pickle")
    exit_code, _, stderr = run_cli("detect", source_directory, audio_path)
    assert exit_code == 2
    assert "--fake_label" in stderr

    # The scores correlate positively with the labels under only one of the two class assignments, and
    # only that one can be calibrated.
    detectors = [allm.load(source_directory, fake_label=fake_label) for fake_label in ("0", "1")]
    rows = detectors[0].load_dataset(DataOptions([str(corpus_directory)]))["train"]
    for detector in detectors:
        detector.calibrate(rows)
    (calibrated_detector,) = [detector for detector in detectors if detector.config.calibration.fitted]
    calibrated_detector.save(tmp_path / "saved")
    shutil.rmtree(source_directory)

    _, stdout, _ = run_cli("detect", tmp_path / "saved", audio_path, "--json")
    result = json.loads(stdout)
    assert result["score"] == pytest.approx(calibrated_detector.detect(audio_path).score)
    assert result["warnings"] == []
    assert {path.suffix for path in (tmp_path / "saved").iterdir()} == {".json", ".safetensors"}


def test_load_rejects_model_without_classification_head(base_model_factory):
    with pytest.raises(AllmError, match="transformers audio classifier"):
        allm.load(base_model_factory("wav2vec2"))


def test_load_rejects_missing_weights(classifier_factory, base_model_factory):
    model_directory = classifier_factory("real", "fake")
    shutil.copy(f"{base_model_factory('wav2vec2')}/model.safetensors", model_directory)
    with pytest.raises(AllmError, match=r"lacks the weights classifier\.bias"):
        allm.load(model_directory)


@pytest.mark.parametrize("weights_name", ["model.safetensors", "pytorch_model.bin"])
def test_load_from_hub_downloads_only_model_files(weights_name, classifier_factory, fake_hub):
    model_directory = classifier_factory("real", "fake")
    pickled_weights = io.BytesIO()
    torch.save(load_file(model_directory / "model.safetensors"), pickled_weights)
    files = {path.name: path.read_bytes() for path in model_directory.iterdir()}
    files["pytorch_model.bin"] = pickled_weights.getvalue()
    files |= {"training_args.bin": b"a", "checkpoint-9/model.safetensors": b"b"}
    if weights_name == "pytorch_model.bin":
        del files["model.safetensors"]
    repo_id = f"someone/{weights_name}"
    fake_hub.repos[repo_id] = {"private": False, "files": files}

    detector = allm.load(repo_id)
    clip = (synthesize_speech(), SAMPLING_RATE)
    assert detector.detect(clip) == allm.load(model_directory).detect(clip)
    downloaded_names = {path.name for path in detector.folder.iterdir()}
    assert downloaded_names == {"config.json", "preprocessor_config.json", weights_name}


def test_eval_and_calibrate_commands_apply_fake_label(run_cli, corpus_directory, tmp_path):
    model_directory = train_classifier(tmp_path / "source", ("LABEL_0", "LABEL_1"))
    roc_aucs = []
    calibrate_exit_codes = []
    for fake_label in ("0", "1"):
        flags = ("--fake_label", fake_label, "--data", corpus_directory, "--split", "train")
        exit_code, _, _ = run_cli("eval", model_directory, *flags, "--output_dir", tmp_path / fake_label)
        assert exit_code == 0
        metrics = json.loads((tmp_path / fake_label / "metrics.json").read_text())
        roc_aucs.append(metrics["results"][0]["roc_auc"])
        exit_code, _, _ = run_cli(
            "calibrate", model_directory, *flags, "--output_dir", tmp_path / f"fitted-{fake_label}"
        )
        calibrate_exit_codes.append(exit_code)
    assert sum(roc_aucs) == pytest.approx(1)
    assert sorted(calibrate_exit_codes) == [0, 2]  # calibration rejects the class assignment with inverted scores
    calibrated_detector = allm.load(tmp_path / f"fitted-{calibrate_exit_codes.index(0)}")
    assert calibrated_detector.detect(corpus_directory / "test/real/000.flac").warnings == []
