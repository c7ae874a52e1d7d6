"""The projection of encoder features to the audio tokens of a conversation."""

import torch
from torch import Tensor, nn

RIDGE = 0.3  # for inputs of unit norm


def solve_ridge(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a ridge regression from (count, input_dim) to (count, output_dim)."""
    input_mean, target_mean = inputs.mean(dim=0), targets.mean(dim=0)
    centered_inputs = (inputs - input_mean).double()
    gram = centered_inputs @ centered_inputs.T
    gram.diagonal().add_(RIDGE)
    weight = (torch.linalg.solve(gram, (targets - target_mean).double()).T @ centered_inputs).float()
    return weight, target_mean - weight @ input_mean


class ChatProjector(nn.Module):
    """A float32 linear layer over standardized encoder features, and a linear classifier of the generator.

    It is separate from the scoring projector, so that training on conversations cannot change a score.

    Args:
        feature_dim: The size of an encoder feature vector.
        llm_hidden_size: The size of a token embedding, or None if the features already are token embeddings.
        num_generators: The number of generators that the classifier distinguishes. It may be 0.
    """

    mean: Tensor  # (feature_dim,)
    scale: Tensor  # (feature_dim,) gives the standardized features a norm of about 1
    generator_weight: Tensor  # (num_generators, feature_dim)
    generator_bias: Tensor  # (num_generators,)

    def __init__(self, feature_dim: int, llm_hidden_size: int | None, num_generators: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(feature_dim, dtype=torch.float32))
        self.register_buffer("generator_weight", torch.zeros(num_generators, feature_dim, dtype=torch.float32))
        self.register_buffer("generator_bias", torch.zeros(num_generators, dtype=torch.float32))
        self.linear = nn.Linear(feature_dim, llm_hidden_size, dtype=torch.float32) if llm_hidden_size else None

    def forward(self, features: Tensor) -> Tensor:
        """Project (num_tokens, feature_dim) features to (num_tokens, llm_hidden_size)."""
        return self.linear(self.normalize_features(features)) if self.linear else features

    def normalize_features(self, features: Tensor) -> Tensor:
        """Standardize encoder features."""
        return (features - self.mean) * self.scale

    def classify_generator(self, features: Tensor) -> Tensor:
        """Return a score for each generator, near 1 for a match and 0 otherwise, given one window's features."""
        return self.generator_weight @ self.normalize_features(features.mean(dim=0)) + self.generator_bias

    @torch.no_grad()
    def reset_parameters(self, features: Tensor) -> None:
        """Fit the standardization to (num_tokens, feature_dim) features, and set the linear layer to zero."""
        std = features.std(dim=0, correction=0)
        self.mean.copy_(features.mean(dim=0))
        self.scale.copy_(len(std) ** -0.5 / std.clamp(min=0.1 * std.median() + 1e-6))
        for parameter in self.parameters():
            parameter.zero_()

    @torch.no_grad()
    def add_regression(self, features: Tensor, target_embeddings: Tensor) -> None:
        """Add the ridge regression from `features` to `target_embeddings` to the linear layer.

        An audio token then starts near the embedding of a word that describes it. The LLM only has to learn to attend
        to it, which takes far fewer steps than learning the projection by gradient descent.
        """
        if self.linear:
            weight, bias = solve_ridge(self.normalize_features(features), target_embeddings)
            self.linear.weight.add_(weight)
            self.linear.bias.add_(bias)

    @torch.no_grad()
    def fit_generator_classifier(self, mean_features: Tensor, one_hot_targets: Tensor) -> None:
        """Fit `classify_generator` to (num_windows, feature_dim) features and (num_windows, num_generators) targets."""
        self.generator_weight, self.generator_bias = solve_ridge(
            self.normalize_features(mean_features), one_hot_targets
        )
