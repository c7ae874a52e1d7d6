import shutil
from dataclasses import replace

import allm
from allm.app.model_identity import assign_model_names, compute_model_digest
from allm.scoring.calibration import Calibration


def test_model_digest_depends_on_weights_and_calibration_but_not_path(toy_model_factory, tmp_path):
    detector = allm.load(toy_model_factory())
    expected_digest = compute_model_digest(detector)

    copy_directory = shutil.copytree(detector.folder, tmp_path / "copies" / "toy")
    (copy_directory / "training.yaml").write_text("output_dir: private")
    assert compute_model_digest(allm.load(copy_directory)) == expected_digest

    assert compute_model_digest(allm.load(toy_model_factory("other", bias=1))) != expected_digest

    replace(detector.config, calibration=Calibration(threshold=1.0)).save(copy_directory)
    assert compute_model_digest(allm.load(copy_directory)) != expected_digest


def test_assign_model_names_numbers_duplicates(tmp_path):
    for parent_name in ("first", "second"):
        (tmp_path / parent_name / "toy").mkdir(parents=True)
    models = [f"{tmp_path}/first/toy", f"{tmp_path}/second/toy/", "owner/toy"]
    assert assign_model_names(models) == ["toy", "toy-2", "owner/toy"]
