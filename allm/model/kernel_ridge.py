"""An ensemble of kernel ridge regressions that scores a window as real (+1) or fake (-1), solved in closed form.

On unseen generators it has a lower error rate than a neural network trained on the same features, because its output
decays to 0 far from the training data, where a network extrapolates. One regression uses all features, and one uses
each feature group alone. Their mean has a lower error rate than any of them, since each must find independent evidence.

Each regression is cross-fitted: it is solved once per fold of the training data, with that fold held out. The LLM
therefore trains on scores that are as noisy as those it receives at inference.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

NUM_FOLDS = 4
WINDOWS_PER_CENTER = 3
GAMMA = 3.0
RIDGE = 0.3
ENCODER_GAMMA = 2.0  # for the regression on the encoder features alone
ENCODER_RIDGE = 0.1
LOG_ODDS_SCALE = 6.5  # the approximate log odds of a score of 1 on held-out sources
JITTER = 1e-4  # keeps the linear system positive definite if kernel centers coincide
BATCH_SIZE = 2048


class RegressionSpec(NamedTuple):
    """The hyperparameters of one regression.

    Attributes:
        gammas: For each feature group, the RBF coefficient of its mean squared distance. 0 excludes the group.
        ridge: The regularization strength.
    """

    gammas: list[float]
    ridge: float


class KernelRidgeEnsemble(nn.Module):
    """Scores feature vectors that are the concatenation of several feature groups. The last group is the encoder's.

    Args:
        group_sizes: The number of features in each group.
        num_centers: The maximum number of kernel centers.
    """

    # The buffer names are keys of the saved state dict.
    centre: Tensor  # (num_features,) median
    spread: Tensor  # (num_features,) robust standard deviation
    gain: Tensor  # (num_features,) scale after the asinh transform
    prototypes: Tensor  # (num_centers, num_features) normalized kernel centers
    weights: Tensor  # (num_regressions, num_centers, NUM_FOLDS) dual coefficients

    def __init__(self, group_sizes: list[int], num_centers: int) -> None:
        super().__init__()
        self.group_sizes = group_sizes
        self.regression_specs = _build_regression_specs(len(group_sizes))
        num_features = sum(group_sizes)
        num_regressions = len(self.regression_specs)
        for name in ("centre", "spread", "gain"):
            self.register_buffer(name, torch.ones(num_features, dtype=torch.float32))
        self.register_buffer("prototypes", torch.zeros(num_centers, num_features, dtype=torch.float32))
        self.register_buffer("weights", torch.zeros(num_regressions, num_centers, NUM_FOLDS, dtype=torch.float32))

    def forward(self, normalized_features: Tensor, folds: Tensor | None = None) -> Tensor:
        """Score windows.

        Args:
            normalized_features: The output of `normalize_features`, of shape (num_windows, num_features).
            folds: For training windows, the fold of each. A window is then scored by the coefficients that held out
                its fold, instead of by the mean over all folds.

        Returns:
            Scores of shape (num_windows,): about 1 for real and -1 for fake.
        """
        distances = self._compute_group_distances(normalized_features)
        predictions = [
            _compute_rbf_kernel(distances, spec.gammas) @ coefficients
            for spec, coefficients in zip(self.regression_specs, self.weights, strict=True)
        ]
        scores_by_fold = torch.stack(predictions).mean(dim=0)
        if folds is None:
            return scores_by_fold.mean(dim=1)
        return scores_by_fold.gather(1, folds[:, None])[:, 0]

    def normalize_features(self, features: Tensor) -> Tensor:
        """Standardize the features, compress their heavy tails with asinh, and scale each row to a norm of about 1."""
        return self._compress_features(features) * self.gain

    @torch.no_grad()
    def select_centers(self, features: Tensor, strata: Tensor) -> None:
        """Fit the normalization and select the kernel centers.

        Each center is the mean of `WINDOWS_PER_CENTER` windows of one stratum. This gives a lower error rate than
        single windows do, and a shared model contains the features of no individual window.

        Args:
            features: Training windows in random order, of shape (num_windows, num_features).
            strata: An integer for each window that identifies its class and augmentation.
        """
        self._fit_normalization(features[: 2 * BATCH_SIZE])
        windows_per_center = min(WINDOWS_PER_CENTER, len(features))
        num_centers = min(len(self.prototypes), len(features) // windows_per_center)
        indices = strata[: num_centers * windows_per_center].argsort(stable=True)
        normalized_features = self.normalize_features(features[indices])
        self.prototypes = normalized_features.unflatten(0, (num_centers, windows_per_center)).mean(dim=1)
        self.weights = self.weights[:, :num_centers].clone()

    @torch.no_grad()
    def fit(self, features: Tensor, is_real: Tensor, sample_weight: Tensor, folds: Tensor) -> Tensor:
        """Fit the residual of the current coefficients, so that training on new data retains the earlier fit.

        Args:
            features: Unnormalized features of shape (num_windows, num_features).
            is_real: The label of each window.
            sample_weight: The weight of each window.
            folds: The fold of each window, from 0 to `NUM_FOLDS - 1`.

        Returns:
            The out-of-fold score of each window.
        """
        targets = 2.0 * is_real - 1
        for spec, coefficients in zip(self.regression_specs, self.weights, strict=True):
            coefficients += self._solve_residual(spec, coefficients, features, targets, sample_weight, folds)
        batches = zip(features.split(BATCH_SIZE), folds.split(BATCH_SIZE), strict=True)
        return torch.cat([self(self.normalize_features(batch), batch_folds) for batch, batch_folds in batches])

    def _compress_features(self, features: Tensor) -> Tensor:
        return ((features - self.centre) / self.spread).asinh()

    def _fit_normalization(self, features: Tensor) -> None:
        quantile_levels = torch.tensor([0.16, 0.5, 0.84]).to(features)  # the median, and one sigma to each side
        lower, median, upper = features.quantile(quantile_levels, dim=0)
        self.centre = median
        self.spread = ((upper - lower) / 2).maximum(0.1 * features.std(dim=0)) + 1e-6
        # Every group contributes equally to the squared norm, whatever its size.
        num_groups = len(self.group_sizes)
        inverse_variances = torch.cat([torch.full((size,), size * num_groups) for size in self.group_sizes])
        compressed_std = self._compress_features(features).std(dim=0).clamp(min=0.1)
        self.gain = inverse_variances.to(features).rsqrt() / compressed_std

    def _compute_group_distances(
        self, normalized_features: Tensor, gammas: list[float] | None = None
    ) -> dict[int, Tensor]:
        """Return (num_windows, num_centers) mean squared distances by group index, omitting groups whose gamma is 0."""
        feature_groups = normalized_features.split(self.group_sizes, 1)
        center_groups = self.prototypes.split(self.group_sizes, 1)
        num_groups = len(self.group_sizes)
        return {
            index: num_groups * _compute_squared_distances(feature_groups[index], center_groups[index])
            for index in range(num_groups)
            if gammas is None or gammas[index]
        }

    def _compute_kernel_matrix(self, normalized_features: Tensor, spec: RegressionSpec) -> Tensor:
        distances = self._compute_group_distances(normalized_features, spec.gammas)
        return _compute_rbf_kernel(distances, spec.gammas)

    def _solve_residual(
        self,
        spec: RegressionSpec,
        coefficients: Tensor,
        features: Tensor,
        targets: Tensor,
        sample_weight: Tensor,
        folds: Tensor,
    ) -> Tensor:
        """Return the (num_centers, NUM_FOLDS) update of `coefficients`. Column `i` is solved without fold `i`."""
        num_centers = len(self.prototypes)
        device = features.device
        fold_grams = torch.zeros(NUM_FOLDS, num_centers, num_centers, dtype=torch.float64, device=device)
        right_hand_sides = torch.zeros(num_centers, NUM_FOLDS, dtype=torch.float64, device=device)
        for fold in range(NUM_FOLDS):
            fold_indices = (folds == fold).nonzero()[:, 0]
            for indices in fold_indices.split(BATCH_SIZE):
                sqrt_weight = sample_weight[indices, None].sqrt()
                kernel = self._compute_kernel_matrix(self.normalize_features(features[indices]), spec) * sqrt_weight
                residuals = targets[indices, None] * sqrt_weight - kernel @ coefficients
                residuals[:, fold] = 0
                kernel = kernel.double()
                fold_grams[fold].addmm_(kernel.T, kernel)
                right_hand_sides.addmm_(kernel.T, residuals.double())

        regularized_gram = fold_grams.sum(dim=0)
        regularized_gram.add_(self._compute_kernel_matrix(self.prototypes, spec), alpha=spec.ridge)
        regularized_gram.diagonal().add_(spec.ridge * JITTER)
        updates = []
        for fold, fold_gram in enumerate(fold_grams):
            cholesky_factor = torch.linalg.cholesky(regularized_gram - fold_gram)
            updates.append(torch.cholesky_solve(right_hand_sides[:, [fold]], cholesky_factor))
        return torch.cat(updates, dim=1).float()


def _build_regression_specs(num_groups: int) -> list[RegressionSpec]:
    """Return the regressions on the encoder group, on each artefact group, and on all groups, in that order."""
    num_artefact_groups = num_groups - 1
    specs = [RegressionSpec([0.0] * num_artefact_groups + [ENCODER_GAMMA], ENCODER_RIDGE)]
    for index in range(num_artefact_groups):
        gammas = [0.0] * num_groups
        gammas[index] = GAMMA
        specs.append(RegressionSpec(gammas, RIDGE))
    if num_artefact_groups:  # the encoder group has the same weight as all artefact groups together
        artefact_gammas = [GAMMA / 2 / num_artefact_groups] * num_artefact_groups
        specs.append(RegressionSpec([*artefact_gammas, GAMMA / 2], RIDGE))
    return specs


def _compute_squared_distances(rows: Tensor, centers: Tensor) -> Tensor:
    """Return pairwise squared Euclidean distances. Unlike `torch.cdist`, this is differentiable at distance 0."""
    squared_norms = rows.square().sum(dim=1, keepdim=True) + torch.linalg.vector_norm(centers, dim=1) ** 2
    return torch.addmm(squared_norms, rows, centers.T, alpha=-2)


def _compute_rbf_kernel(group_distances: dict[int, Tensor], gammas: list[float]) -> Tensor:
    exponents = [-gammas[index] / 2 * distances for index, distances in group_distances.items() if gammas[index]]
    return torch.stack(exponents).sum(dim=0).exp()
