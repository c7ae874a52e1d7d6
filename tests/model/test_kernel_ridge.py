import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from allm.model.kernel_ridge import NUM_FOLDS, WINDOWS_PER_CENTER, KernelRidgeEnsemble

GROUP_SIZES = [4, 8]


def generate_dataset(window_count, seed=0):
    """Return features, labels and folds. Column 0 separates the classes, and group 1 is large and heavy-tailed."""
    features = torch.randn(window_count, 12, generator=torch.Generator().manual_seed(seed))
    is_real = torch.arange(window_count) % 2 == 0
    features[:, 0] += 3 * is_real
    features[:, 4:] = 1000 * features[:, 4:] ** 3
    folds = torch.arange(window_count) // 2 % NUM_FOLDS
    return features, is_real, folds


def fit_ensemble(features, is_real, folds):
    """Return the fitted ensemble and its out-of-fold scores."""
    ensemble = KernelRidgeEnsemble(GROUP_SIZES, num_centers=100)
    ensemble.select_centers(features, is_real.long())
    return ensemble, ensemble.fit(features, is_real, torch.ones(len(features)), folds)


def compute_scores(ensemble, features):
    return ensemble(ensemble.normalize_features(features))


def compute_accuracy(ensemble, features, is_real):
    return ((compute_scores(ensemble, features) > 0) == is_real).float().mean()


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_sklearn_when_every_window_is_a_center(seed):
    features, is_real, folds = generate_dataset(80, seed)
    sample_weight = torch.linspace(0.5, 2, 80)
    ensemble = KernelRidgeEnsemble(GROUP_SIZES, num_centers=80)
    ensemble.select_centers(features, is_real.long())
    ensemble.prototypes = ensemble.normalize_features(features)
    ensemble.weights = torch.zeros(3, 80, NUM_FOLDS)
    out_of_fold_scores = ensemble.fit(features, is_real, sample_weight, folds)

    normalized = ensemble.normalize_features(features).numpy()
    targets = 2.0 * is_real.numpy() - 1
    expected_by_fold = np.zeros((NUM_FOLDS, 80))
    for columns, gamma, ridge in [(slice(4, 12), 2.0, 0.1), (slice(0, 4), 3.0, 0.3), (slice(0, 12), 1.5, 0.3)]:
        for fold in range(NUM_FOLDS):
            is_training = (folds != fold).numpy()
            reference = KernelRidge(alpha=ridge, kernel="rbf", gamma=gamma)
            reference.fit(normalized[is_training, columns], targets[is_training], sample_weight.numpy()[is_training])
            expected_by_fold[fold] += reference.predict(normalized[:, columns]) / 3
    np.testing.assert_allclose(out_of_fold_scores, np.choose(folds.numpy(), expected_by_fold), atol=2e-3)
    np.testing.assert_allclose(compute_scores(ensemble, features), expected_by_fold.mean(axis=0), atol=2e-3)


def test_ensemble_classifies_unseen_windows_and_scores_outliers_near_zero():
    ensemble, _ = fit_ensemble(*generate_dataset(300))
    features, is_real, _ = generate_dataset(200, seed=1)
    assert compute_accuracy(ensemble, features, is_real) > 0.85
    assert compute_scores(ensemble, features + 1e5).abs().max() < 0.01


def test_centers_differ_from_every_training_window():
    features, is_real, folds = generate_dataset(30)
    ensemble, _ = fit_ensemble(features, is_real, folds)
    assert len(ensemble.prototypes) == 30 // WINDOWS_PER_CENTER
    assert torch.cdist(ensemble.prototypes, ensemble.normalize_features(features)).min() > 0.2


def test_fit_returns_finite_scores_for_constant_features():
    _, is_real, folds = generate_dataset(12)
    _, out_of_fold_scores = fit_ensemble(torch.ones(12, 12), is_real, folds)
    assert out_of_fold_scores.isfinite().all()


def test_second_fit_learns_new_data_and_retains_first_fit():
    old_features, is_real, folds = generate_dataset(300)
    ensemble, _ = fit_ensemble(old_features, is_real, folds)
    # A new generator, which only column 1 reveals.
    new_features, _, _ = generate_dataset(300, seed=1)
    new_features[:, 0] = 3
    new_features[:, 1] -= 4 * ~is_real

    initial_accuracy = compute_accuracy(ensemble, new_features, is_real)
    ensemble.fit(new_features, is_real, torch.ones(300), folds)
    assert compute_accuracy(ensemble, new_features, is_real) > max(0.85, initial_accuracy + 0.1)
    assert compute_accuracy(ensemble, old_features, is_real) > 0.8
