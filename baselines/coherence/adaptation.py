"""Unsupervised domain adaptation: affine transforms that align source features with a target distribution."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MMD_MAX_ROWS = 1000
MMD_STEPS = 100
MMD_LEARNING_RATE = 0.01
MMD_WEIGHT_DECAY = 1e-4
EPSILON = 1e-6


class AffineTransform(NamedTuple):
    """The map `features @ matrix + shift`."""

    matrix: np.ndarray
    shift: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.matrix + self.shift


def fit_coral_transform(source: np.ndarray, target: np.ndarray) -> AffineTransform:
    """Fit the CORAL transform, which gives `source` the mean and covariance of `target`. Both are (rows, features).

    Covariances are computed in units of the source's standard deviations, because the features' scales span ten
    orders of magnitude and no single ridge term suits them all.
    """
    scale = _compute_feature_scale(source)
    whitening = _compute_covariance_power(source / scale, -0.5)
    coloring = _compute_covariance_power(target / scale, 0.5)
    matrix = (whitening @ coloring) * scale / scale[:, None]
    return AffineTransform(matrix, target.mean(0) - source.mean(0) @ matrix)


def fit_mmd_transform(source: np.ndarray, target: np.ndarray, seed: int) -> AffineTransform:
    """Standardize `source` and `target`, then minimize their maximum mean discrepancy by gradient descent.

    The kernel is an RBF whose bandwidth is the median pairwise distance. `seed` determines which rows are sampled.
    """
    rng = np.random.default_rng(seed)
    source_sample = _sample_standardized_rows(source, rng)
    target_sample = _sample_standardized_rows(target, rng)
    squared_distances = torch.pdist(torch.cat([source_sample, target_sample])).square()
    gamma = 1 / squared_distances.median().clamp(min=EPSILON)

    def compute_mean_kernel(left: Tensor, right: Tensor) -> Tensor:
        negative_squared_distances = 2 * left @ right.T - left.square().sum(1)[:, None] - right.square().sum(1)
        return (gamma * negative_squared_distances).exp().mean()

    # The last row is the shift. The other rows are the difference between the matrix and the identity.
    num_features = source.shape[1]
    parameters = torch.zeros(num_features + 1, num_features, requires_grad=True)
    optimizer = torch.optim.Adam([parameters], MMD_LEARNING_RATE)
    best_loss = np.inf
    best_parameters = parameters.detach().clone()
    for _ in range(MMD_STEPS):
        transformed = source_sample + source_sample @ parameters[:-1] + parameters[-1]
        source_term = compute_mean_kernel(transformed, transformed)
        cross_term = compute_mean_kernel(transformed, target_sample)
        loss = source_term - 2 * cross_term + MMD_WEIGHT_DECAY * parameters[:-1].square().sum()
        if loss.item() < best_loss:
            best_loss = loss.item()
            best_parameters = parameters.detach().clone()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    standardized_matrix = np.eye(num_features) + best_parameters[:-1].numpy()
    matrix = standardized_matrix * target.std(0) / _compute_feature_scale(source)[:, None]
    shift = target.mean(0) + best_parameters[-1].numpy() * target.std(0) - source.mean(0) @ matrix
    return AffineTransform(matrix, shift)


def _sample_standardized_rows(features: np.ndarray, rng: np.random.Generator) -> Tensor:
    standardized = (features - features.mean(0)) / _compute_feature_scale(features)
    return torch.tensor(rng.permutation(standardized)[:MMD_MAX_ROWS], dtype=torch.float32)


def _compute_feature_scale(features: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or 1 for a constant column."""
    return np.where(np.ptp(features, axis=0) > 0, features.std(0), 1.0)


def _compute_covariance_power(features: np.ndarray, exponent: float) -> np.ndarray:
    """Raise the ridge-regularized covariance matrix of `features` to `exponent`."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(features.T)))
    return (eigenvectors * (eigenvalues.clip(0) + EPSILON) ** exponent) @ eigenvectors.T
