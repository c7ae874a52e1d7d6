import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support, roc_auc_score

from allm.metrics.detection import VERIFIERS, SortedTrials, compute_cllr, compute_eer, impute_missing_scores

VERIFIER = VERIFIERS["asvspoof2019"]


def generate_tied_trials(rng):
    """Return `(scores, is_real)` with few distinct scores, so that ties are frequent."""
    real_scores = rng.integers(1, 9, rng.integers(1, 25)) - 4.0
    fake_scores = rng.integers(0, 7, rng.integers(1, 25)) - 4.0
    scores = np.r_[real_scores, fake_scores]
    return scores, np.arange(len(scores)) < len(real_scores)


def compute_reference_det_curve(scores, is_real):
    """Return `(miss_rate, false_alarm_rate)` for each number of rejected trials. A tie rejects the real trial first."""
    sorted_is_real = [not is_fake for _, is_fake in sorted(zip(scores, ~is_real, strict=True))]
    curve = []
    for num_rejected in range(len(scores) + 1):
        miss_rate = sum(sorted_is_real[:num_rejected]) / sum(is_real)
        false_alarm_rate = sorted_is_real[num_rejected:].count(False) / sum(~is_real)
        curve.append((miss_rate, false_alarm_rate))
    return curve


def test_detection_costs_match_definitions_with_tied_scores():
    rng = np.random.default_rng(0)
    cost_floor = 0.9405 * VERIFIER.miss + 0.095 * VERIFIER.false_alarm
    miss_cost, false_alarm_cost = 0.9405 - cost_floor, 0.5 * VERIFIER.spoof_accepted
    default_cost = min(miss_cost, false_alarm_cost)
    bayes_threshold = -np.log(1.9)
    for _ in range(300):
        scores, is_real = generate_tied_trials(rng)
        real_scores, fake_scores = scores[is_real], scores[~is_real]
        curve = compute_reference_det_curve(scores, is_real)
        min_tandem_cost = min(miss_cost * miss + false_alarm_cost * false_alarm for miss, false_alarm in curve)
        expected = {
            "eer": np.mean(min(curve, key=lambda point: abs(point[0] - point[1]))),
            "min_dcf": min(1.9 * miss + false_alarm for miss, false_alarm in curve),
            "act_dcf": 1.9 * np.mean(real_scores < bayes_threshold) + np.mean(fake_scores >= bayes_threshold),
            "cllr": (np.log2(1 + np.exp(-real_scores)).mean() + np.log2(1 + np.exp(fake_scores)).mean()) / 2,
            "min_tdcf_2021": (cost_floor + min_tandem_cost) / (cost_floor + default_cost),
            "min_tdcf_2019": min_tandem_cost / default_cost,
        }

        metrics = SortedTrials(scores, is_real, is_real, VERIFIER).compute_metrics()

        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-12)
        assert compute_eer(real_scores, fake_scores) == pytest.approx(expected["eer"])
        assert compute_cllr(real_scores, fake_scores) == pytest.approx(expected["cllr"])


def test_classification_metrics_match_scikit_learn():
    rng = np.random.default_rng(1)
    for _ in range(20):
        scores, is_real = generate_tied_trials(rng)
        is_predicted_real = scores >= 0
        precision, recall, f1, _ = precision_recall_fscore_support(
            is_real, is_predicted_real, labels=[True, False], average=None, zero_division=0
        )

        metrics = SortedTrials(scores, is_real, is_predicted_real == is_real).compute_metrics()

        for name, expected in {"precision": precision, "recall": recall, "f1": f1}.items():
            np.testing.assert_allclose([metrics[f"{name}_real"], metrics[f"{name}_fake"]], expected)
        assert metrics["roc_auc"] == pytest.approx(roc_auc_score(is_real, scores))
        assert metrics["accuracy"] == pytest.approx(accuracy_score(is_real, is_predicted_real))
        assert metrics["macro_f1"] == pytest.approx(f1_score(is_real, is_predicted_real, average="macro"))


def test_trial_counts_equal_repeated_trials():
    rng = np.random.default_rng(2)
    for _ in range(300):
        scores, is_real = generate_tied_trials(rng)
        is_correct = (scores >= 0) == is_real
        counts = rng.integers(0, 4, len(scores))
        counts[[0, -1]] += 1  # retain both classes
        trials = SortedTrials(scores, is_real, is_correct, VERIFIER)
        repeated_trials = SortedTrials(*(np.repeat(array, counts) for array in (scores, is_real, is_correct)), VERIFIER)

        assert trials.compute_metrics(counts[trials.order]) == pytest.approx(repeated_trials.compute_metrics())


def test_imputing_missing_scores_never_improves_metrics():
    rng = np.random.default_rng(3)
    for _ in range(100):
        scores, is_real = generate_tied_trials(rng)
        is_correct = (scores >= 0) == is_real
        is_missing = ~is_correct & (np.abs(scores) < np.abs(scores).max())
        imputed_scores = impute_missing_scores(np.where(is_missing, np.nan, scores), is_real)

        original_metrics = SortedTrials(scores, is_real, is_correct).compute_metrics()
        imputed_metrics = SortedTrials(imputed_scores, is_real, is_correct).compute_metrics()

        for name in ("eer", "min_dcf", "act_dcf", "cllr"):
            assert imputed_metrics[name] >= original_metrics[name] - 1e-12


def test_cllr_is_one_for_uninformative_scores():
    assert compute_cllr(np.zeros(3), np.zeros(5)) == pytest.approx(1)


def test_cllr_is_finite_for_extreme_errors():
    assert np.isfinite(compute_cllr(np.array([-1e4]), np.array([1e4])))
