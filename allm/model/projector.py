"""The projection of encoder features and artefact features to audio tokens."""

import torch
from torch import Tensor, nn

from allm.model.configuration import AllmConfig
from allm.model.kernel_ridge import KernelRidgeEnsemble

# The norms of the linear layer's inputs. The primary input is the kernel ridge score, if there is one. The features are
# then secondary: at the primary norm, the LLM would memorize the training set.
PRIMARY_INPUT_NORM = 16.0
SECONDARY_INPUT_NORM = 0.5


def build_kernel_ridge_inputs(encoder_features: list[Tensor], artefacts: Tensor | None) -> Tensor:
    """Concatenate each clip's artefact features with the time average of its encoder features.

    Args:
        encoder_features: One tensor of shape (num_tokens, feature_dim) per clip.
        artefacts: Shape (num_clips, num_artefacts), or None.
    """
    mean_features = torch.stack([features.mean(dim=0) for features in encoder_features])
    return mean_features if artefacts is None else torch.cat([artefacts, mean_features], dim=1)


class Projector(nn.Module):
    """A float32 linear layer over the encoder features, the artefact features and their kernel ridge score."""

    # The names of these buffers, and `likeness` for the kernel ridge ensemble, are keys of the saved state dict.
    centre: Tensor  # (feature_dim,) mean of the encoder features
    gain: Tensor  # (feature_dim,) scale of the encoder features

    def __init__(self, config: AllmConfig, encoder_hidden_size: int, llm_hidden_size: int) -> None:
        super().__init__()
        feature_dim = encoder_hidden_size if config.frames_per_token == 1 else 2 * encoder_hidden_size
        self.register_buffer("centre", torch.zeros(feature_dim, dtype=torch.float32))
        self.register_buffer("gain", torch.ones(feature_dim, dtype=torch.float32))
        self.dropout = nn.Dropout(config.feature_dropout)

        input_dim = feature_dim + sum(config.artefact_widths)
        self.likeness: KernelRidgeEnsemble | None = None
        if config.prototypes:
            self.likeness = KernelRidgeEnsemble([*config.artefact_widths, feature_dim], config.prototypes)
            input_dim += 1
        self.linear = nn.Linear(input_dim, llm_hidden_size) if config.projected else nn.Identity()
        if self.likeness and isinstance(self.linear, nn.Linear):
            # With a small bias, the LLM's layer normalization would preserve only the sign of the kernel ridge score.
            self.linear.bias.data *= 2 * PRIMARY_INPUT_NORM

    def fit_normalization(self, encoder_features: Tensor) -> None:
        """Fit the mean and scale that give (num_tokens, feature_dim) features a norm independent of `feature_dim`."""
        self.centre.copy_(encoder_features.mean(dim=0))
        std = encoder_features.std(dim=0, correction=0)
        min_std = 0.1 * std.median() + 1e-6
        target_norm = SECONDARY_INPUT_NORM if self.likeness else PRIMARY_INPUT_NORM
        self.gain.copy_(target_norm / len(std) ** 0.5 / std.clamp(min=min_std))

    def forward(
        self, encoder_features: list[Tensor], artefacts: Tensor | None, folds: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Project a batch of clips.

        Args:
            encoder_features: One tensor of shape (num_tokens, feature_dim) per clip.
            artefacts: Shape (num_clips, num_artefacts), or None.
            folds: For training clips, the kernel ridge fold of each.

        Returns:
            The audio tokens of each clip, of shape (num_tokens, llm_hidden_size), and the kernel ridge scores, of
            shape (num_clips,), or None if the model has no kernel ridge regression.
        """
        token_counts = [len(features) for features in encoder_features]
        inputs = self.dropout((torch.cat(encoder_features) - self.centre) * self.gain)
        kernel_ridge_scores = None
        if self.likeness:
            normalized = self.likeness.normalize_features(build_kernel_ridge_inputs(encoder_features, artefacts))
            artefact_inputs = self.dropout(SECONDARY_INPUT_NORM * normalized[:, : -len(self.centre)])
            kernel_ridge_scores = self.likeness(normalized, folds)
            clip_inputs = torch.cat([artefact_inputs, PRIMARY_INPUT_NORM * kernel_ridge_scores[:, None]], dim=1)
            repeats = torch.tensor(token_counts, device=inputs.device)
            inputs = torch.cat([inputs, clip_inputs.repeat_interleave(repeats, dim=0)], dim=1)
        return list(self.linear(inputs).split(token_counts)), kernel_ridge_scores
