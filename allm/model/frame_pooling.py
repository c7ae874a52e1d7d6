"""Statistics pooling of encoder frames. The source of this module is part of the encoder cache key."""

import torch
from torch import Tensor


def pool_frames(frames: Tensor, frames_per_token: float) -> Tensor:
    """Pool (num_frames, hidden_size) encoder frames into float32 token features.

    Returns:
        The frames themselves if `frames_per_token` is 1. Otherwise the mean and standard deviation of equally long
        chunks, of shape (num_tokens, 2 * hidden_size).
    """
    frames = frames.float()
    if frames_per_token == 1:
        return frames
    num_tokens = max(1, round(len(frames) / frames_per_token))
    tokens = []
    for chunk in frames.tensor_split(num_tokens):
        variance, mean = torch.var_mean(chunk, dim=0, correction=0)
        tokens.append(torch.cat([mean, (variance + 1e-6).sqrt()]))
    return torch.stack(tokens)
