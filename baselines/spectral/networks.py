"""The CNN-LSTM and MFAAN architectures. Submodule attribute names are keys in the saved weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from allm.baselines.spectral.options import CnnLstmOptions, MfaanOptions
from allm.utils.devices import autocast

WEIGHTS_FILE_NAME = "model.safetensors"
# Neither paper specifies these sizes.
CNN_LSTM_CHANNELS = (16, 32, 32)
CNN_LSTM_DENSE_SIZES = (64,)
MFAAN_CHANNELS = (64, 64, 64)
MFAAN_DENSE_SIZES = (128, 64)


class CnnLstmBranch(nn.Module):
    """Three 3 x 3 convolutions with 2 x 2 max pooling, an LSTM over time, and temporal mean pooling."""

    def __init__(self, input_size: int, options: CnnLstmOptions) -> None:
        super().__init__()
        self.input_size = input_size
        self.convolutions = nn.Sequential()
        in_channels = 1
        num_bins = input_size
        if options.architecture != "lstm":
            for out_channels in CNN_LSTM_CHANNELS:
                # Pooling before batch normalization and ReLU reduces their cost by a factor of 4.
                convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
                self.convolutions.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU()])
                in_channels = out_channels
                num_bins //= 2
        self.output_size = in_channels * num_bins
        self.dropout = nn.Dropout(options.dropout)
        self.lstm = None
        if options.architecture != "cnn":
            self.lstm = nn.LSTM(self.output_size, options.lstm_units, batch_first=True)
            self.output_size = options.lstm_units

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, input_size, frames) to (batch, output_size)."""
        # (batch, 1, frames, input_size), in the channels-last memory format, which is faster.
        image = features.mT.contiguous()[..., None].permute(0, 3, 1, 2)
        hidden_states = self.convolutions(image).permute(0, 2, 3, 1).flatten(2)  # (batch, time, bins * channels)
        if self.lstm is not None:
            hidden_states, _ = self.lstm(self.dropout(hidden_states))
        return hidden_states.float().mean(1)


class MfaanBranch(nn.Sequential):
    """1-D convolution blocks and temporal mean pooling."""

    def __init__(self, input_size: int, channel_counts: Sequence[int]) -> None:
        super().__init__()
        self.input_size = input_size
        self.output_size = channel_counts[-1]
        in_channels = input_size
        for out_channels in channel_counts:
            convolution = nn.Conv1d(in_channels, out_channels, 3, padding=1, bias=False)
            self.extend([convolution, nn.BatchNorm1d(out_channels), nn.ReLU(), nn.MaxPool1d(2)])
            in_channels = out_channels

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, input_size, frames) to (batch, output_size)."""
        return super().forward(features).float().mean(2)


class SpectralNetwork(nn.Module):
    """Standardizes the features, encodes them with parallel branches, and classifies the concatenated outputs.

    Args:
        branches: Each takes the next `input_size` rows of the feature matrix.
        dense_sizes: The sizes of the classification head's hidden layers.
        dropout: The dropout probability in the head.
    """

    autocast_dtype = torch.float32  # applies to the branches only

    def __init__(
        self, branches: Sequence[CnnLstmBranch | MfaanBranch], dense_sizes: Sequence[int], dropout: float
    ) -> None:
        super().__init__()
        self.input_sizes = [branch.input_size for branch in branches]
        self.paths = nn.ModuleList(branches)
        self.standardise = nn.BatchNorm1d(sum(self.input_sizes), affine=False, momentum=None)
        self.head = nn.Sequential(nn.Dropout(dropout))
        in_features = sum(branch.output_size for branch in branches)
        for out_features in dense_sizes:
            self.head.extend([nn.Linear(in_features, out_features), nn.ReLU(), nn.Dropout(dropout)])
            in_features = out_features
        self.head.append(nn.Linear(in_features, 1))

    def forward(self, features: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        """Return `scores`, the log odds of real, and also `loss` if `labels` (1 for real) is given."""
        branch_inputs = self.standardise(features).split(self.input_sizes, 1)
        with autocast(features.device, self.autocast_dtype):
            embeddings = [branch(inputs).float() for branch, inputs in zip(self.paths, branch_inputs, strict=True)]
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 would produce tied scores
            scores = self.head(torch.cat(embeddings, 1))[:, 0]
        if labels is None:
            return {"scores": scores}
        return {"loss": nn.functional.binary_cross_entropy_with_logits(scores, labels.float()), "scores": scores}


def build_cnn_lstm(options: CnnLstmOptions) -> SpectralNetwork:
    """Build the CNN-LSTM of Asuai et al. (2025), with random weights."""
    input_sizes = options.feature_sizes if options.fusion == "late" else [sum(options.feature_sizes)]
    branches = [CnnLstmBranch(input_size, options) for input_size in input_sizes]
    return SpectralNetwork(branches, CNN_LSTM_DENSE_SIZES, options.dropout)


def build_mfaan(options: MfaanOptions) -> SpectralNetwork:
    """Build the Multi-Feature Audio Authenticity Network or its paper's CNN baseline, with random weights."""
    is_baseline = options.architecture == "cnn"
    channel_counts = MFAAN_CHANNELS[:2] if is_baseline else MFAAN_CHANNELS
    dense_sizes = () if is_baseline else MFAAN_DENSE_SIZES
    branches = [MfaanBranch(input_size, channel_counts) for input_size in options.feature_sizes]
    return SpectralNetwork(branches, dense_sizes, options.dropout)
