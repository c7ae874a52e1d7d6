from pathlib import Path

import evaluate
import pytest

import allm.eval
from allm.metrics.detection import compute_eer

SCORES = [2.0, 0.5, -1.0, 0.7, -2.0, -3.0]
LABELS = ["real", "bonafide", "real", "spoof", "fake", "fake"]


def load_metric(module_name):
    return evaluate.load(str(Path(allm.eval.__file__).parent / "modules" / module_name))


@pytest.mark.parametrize(
    ("module_name", "metric_name", "expected"),
    [
        ("eer", "eer", 1 / 3),
        ("min_dcf", "min_dcf", 1 / 3),
        ("act_dcf", "act_dcf", 2.9 / 3),
        ("cllr", "cllr", 0.7683),
        ("min_tdcf", "min_tdcf_2019", 1 / 3),
    ],
)
def test_evaluate_module_computes_metric(module_name, metric_name, expected):
    metrics = load_metric(module_name).compute(predictions=SCORES, references=LABELS)
    assert metrics[metric_name] == pytest.approx(expected, abs=1e-3)


def test_integer_references_require_label_map():
    references = [0, 0, 0, 1, 1, 1]
    with pytest.raises(ValueError, match="label_map"):
        load_metric("eer").compute(predictions=SCORES, references=references)
    metrics = load_metric("eer").compute(predictions=SCORES, references=references, label_map="0=fake,1=real")
    assert metrics["eer"] == compute_eer(SCORES[3:], SCORES[:3])
