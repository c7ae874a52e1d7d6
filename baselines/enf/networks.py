"""The networks of both methods. Each extracts features from 10 s windows, scores them, and aggregates a recording.

The names of submodules, parameters and buffers are the keys of `model.safetensors`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.nn import functional

from allm.baselines.enf.baseband import BASEBAND_RATE, ENF_SAMPLING_RATE, demodulate_harmonics
from allm.baselines.enf.denoising import PASSBAND_HZ, denoise_signals
from allm.baselines.enf.edits import CLIP_SAMPLES, EDIT_TYPES, MAX_SPLICE_COUNT, SPLICE_COUNTS
from allm.baselines.enf.options import EnfOptions
from allm.baselines.enf.phase import FEATURE_CHANNEL_COUNT, FRAME_RATE, extract_phase_features
from allm.baselines.enf.tracks import estimate_harmonic_tracks

WEIGHTS_FILE_NAME = "model.safetensors"
FEATURE_BATCH_SIZE = 16
WINDOW_HOP_SAMPLES = 2400  # a whole number of phase frames
MIN_SPLICE_GAP_FRAMES = 3
LOG_ZERO = -1e4  # replaces log(0), to keep gradients finite
HIDDEN_SIZE = 48
TRACK_FRAME_SAMPLES = 49  # at `BASEBAND_RATE`: 1.4 s


class RecordingPrediction(NamedTuple):
    """A network's prediction for a whole recording.

    Attributes:
        logits: One for each of `EDIT_TYPES`.
        splice_seconds: The sorted times of the splice points, assuming that the recording is edited.
    """

    logits: torch.Tensor
    splice_seconds: list[float]


def compute_unedited_llr(logits: torch.Tensor) -> torch.Tensor:
    """Reduce `logits` of shape (..., edit types) to the log likelihood ratio of no edit against an edit of any type."""
    return logits[..., 0] - logits[..., 1:].logsumexp(-1) + np.log(len(EDIT_TYPES) - 1)


def predict_edit_type(logits: torch.Tensor) -> str:
    """Return the most likely edit type other than `none`, given one logit for each of `EDIT_TYPES`."""
    return EDIT_TYPES[1 + int(logits[1:].argmax())]


def compute_window_starts(sample_count: int) -> np.ndarray:
    """Return the first sample of each overlapping window. The last one ends within a frame of the recording's end."""
    last_start = max(0, sample_count - CLIP_SAMPLES)
    last_start -= last_start % (ENF_SAMPLING_RATE // FRAME_RATE)
    return np.append(np.arange(0, last_start, WINDOW_HOP_SAMPLES), last_start)


class EnfNetwork(nn.Module, ABC):
    """The interface of both methods.

    Attributes:
        length_penalty: The amount subtracted from a splice's log likelihood ratio per unit of log recording length.
    """

    length_penalty: torch.Tensor

    def __init__(self, options: EnfOptions) -> None:
        super().__init__()
        self.options = options
        self.register_buffer("length_penalty", torch.ones(()))

    @abstractmethod
    def extract_features(self, waveforms: np.ndarray, nominal_hz: np.ndarray | int) -> np.ndarray:
        """Map waveforms of shape (windows, samples) to features of shape (windows, channels, time)."""

    @abstractmethod
    def compute_window_outputs(self, features: torch.Tensor) -> torch.Tensor:
        """Return one row per window, for `compute_logits_and_loss` and `predict_recording`."""

    @abstractmethod
    def compute_logits_and_loss(
        self, window_outputs: torch.Tensor, edit_type_ids: torch.Tensor, splice_seconds: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return logits of shape (windows, edit types), and the mean loss.

        Args:
            window_outputs: The result of `compute_window_outputs`.
            edit_type_ids: Indices into `EDIT_TYPES`, of shape (windows,).
            splice_seconds: Shape (windows, `MAX_SPLICE_COUNT`), padded with zeros.
        """

    @abstractmethod
    def predict_recording(self, window_outputs: torch.Tensor, sample_count: int) -> RecordingPrediction:
        """Aggregate the outputs of the windows at `compute_window_starts(sample_count)`."""

    def compute_length_penalty(self, sample_count: int) -> float:
        """Return the penalty that gives a recording of `sample_count` samples the false alarm rate of one window."""
        return float(self.length_penalty) * float(np.log(max(1, sample_count / CLIP_SAMPLES)))

    def forward(
        self,
        features: torch.Tensor,
        edit_type_ids: torch.Tensor,
        splice_seconds: torch.Tensor,
        labels: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """Return `loss` and `scores` for the trainer. Only the trainer's metrics use `labels`."""
        window_outputs = self.compute_window_outputs(features.float())
        logits, loss = self.compute_logits_and_loss(window_outputs, edit_type_ids, splice_seconds)
        return {"loss": loss, "scores": compute_unedited_llr(logits)}


class PhaseNetwork(EnfNetwork):
    """A dilated CNN that outputs the log likelihood ratio (LLR) of a splice at each frame.

    The logit of an edit type marginalizes over all positions of its splice points.
    """

    def __init__(self, options: EnfOptions) -> None:
        super().__init__(options)
        self.first = nn.Sequential(
            nn.Conv1d(FEATURE_CHANNEL_COUNT, 2 * HIDDEN_SIZE, 1), nn.ReLU(), nn.Conv1d(2 * HIDDEN_SIZE, HIDDEN_SIZE, 1)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm1d(HIDDEN_SIZE),
                nn.ReLU(),
                nn.Conv1d(HIDDEN_SIZE, HIDDEN_SIZE, 3, padding=dilation, dilation=dilation),
            )
            for dilation in (1, 2, 4, 8, 3, 1)
        )
        self.overall = nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE)
        self.last = nn.Sequential(nn.BatchNorm1d(HIDDEN_SIZE), nn.ReLU(), nn.Conv1d(HIDDEN_SIZE, 1, 1))
        # Initialized to about minus the log of each edit type's number of splice configurations.
        self.prior = nn.Parameter(torch.tensor([0, -3.7, -6.5, -11.0]))

    def extract_features(self, waveforms: np.ndarray, nominal_hz: np.ndarray | int) -> np.ndarray:
        """Return the phase features."""
        return extract_phase_features(waveforms, nominal_hz)

    def compute_window_outputs(self, features: torch.Tensor) -> torch.Tensor:
        """Return the splice LLRs, of shape (windows, frames)."""
        hidden_states = self.first(features)
        for index, block in enumerate(self.blocks):
            hidden_states = hidden_states + block(hidden_states)
            if index == 2:
                pooled = torch.cat([hidden_states.mean(-1), hidden_states.amax(-1)], -1)
                hidden_states = hidden_states + self.overall(pooled)[..., None]
        return 4 * self.last(hidden_states)[:, 0].float()

    def compute_logits_and_loss(
        self, window_outputs: torch.Tensor, edit_type_ids: torch.Tensor, splice_seconds: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Add a localization loss, with a tolerance of one frame, to the cross-entropy of the edit type."""
        logits = self._marginalize_splice_positions(window_outputs)
        splice_frames = (splice_seconds * FRAME_RATE).round().long()
        target_frames = splice_frames[..., None] + torch.arange(-1, 2, device=splice_seconds.device)
        neighborhood_llrs = window_outputs.gather(1, target_frames.clamp(min=0).flatten(1)).view_as(target_frames)
        target_llrs = neighborhood_llrs.logsumexp(-1)
        target_logits = (target_llrs * (splice_seconds > 0)).sum(-1) + self.prior[edit_type_ids]
        classification_loss = functional.cross_entropy(logits, edit_type_ids)
        localization_loss = (logits.logsumexp(-1) - target_logits).mean()
        return logits, classification_loss + localization_loss / 2

    def predict_recording(self, window_outputs: torch.Tensor, sample_count: int) -> RecordingPrediction:
        """Take each frame's LLR from the window whose center is nearest, and classify the whole sequence."""
        window_starts = compute_window_starts(sample_count) * FRAME_RATE // ENF_SAMPLING_RATE
        window_frames = window_outputs.shape[1]
        frame_indices = np.arange(window_starts[-1] + window_frames)
        window_midpoints = (window_starts[1:] + window_starts[:-1] + window_frames) / 2
        nearest_windows = np.searchsorted(window_midpoints, frame_indices)
        frame_llrs = window_outputs[nearest_windows, frame_indices - window_starts[nearest_windows]]
        frame_llrs = frame_llrs - self.compute_length_penalty(sample_count)

        logits = self._marginalize_splice_positions(frame_llrs[None])[0]
        splice_count = SPLICE_COUNTS[predict_edit_type(logits)]
        return RecordingPrediction(logits, self._locate_splices(frame_llrs.numpy(), splice_count))

    def _marginalize_splice_positions(self, frame_llrs: torch.Tensor) -> torch.Tensor:
        """Map LLRs of shape (batch, frames) to logits of shape (batch, edit types), by dynamic programming."""
        llrs_by_splice_count = [torch.zeros_like(frame_llrs[:, 0]), frame_llrs.logsumexp(-1)]
        last_splice_llrs = frame_llrs  # of all configurations whose last splice is at each frame
        for _ in range(MAX_SPLICE_COUNT - 1):
            earlier_llrs = last_splice_llrs.logcumsumexp(-1)[:, :-MIN_SPLICE_GAP_FRAMES]
            last_splice_llrs = frame_llrs + functional.pad(earlier_llrs, (MIN_SPLICE_GAP_FRAMES, 0), value=LOG_ZERO)
            llrs_by_splice_count.append(last_splice_llrs.logsumexp(-1))
        edit_type_llrs = torch.stack(llrs_by_splice_count, -1)[:, list(SPLICE_COUNTS.values())]
        return edit_type_llrs + self.prior.to(frame_llrs.device)

    def _locate_splices(self, frame_llrs: np.ndarray, splice_count: int) -> list[float]:
        """Return the sorted splice times in seconds. A `splice_count` of `MAX_SPLICE_COUNT` allows any higher count."""
        frame_count = len(frame_llrs)
        neighborhoods = sliding_window_view(np.pad(frame_llrs, 1, constant_values=LOG_ZERO), 3)
        evidence = np.logaddexp.reduce(neighborhoods, -1) + float(self.prior[1] - self.prior[0])
        max_count = splice_count if splice_count < MAX_SPLICE_COUNT else frame_count
        peak_frames = _select_peaks(evidence, MIN_SPLICE_GAP_FRAMES + 1, splice_count, max_count)

        # A splice that the edit type requires is omitted if it is as likely to be at any other frame.
        frames_near_peaks = np.add.outer(peak_frames, np.arange(-MIN_SPLICE_GAP_FRAMES, MIN_SPLICE_GAP_FRAMES + 1))
        off_peak_evidence = np.delete(evidence, frames_near_peaks.clip(0, frame_count - 1))
        min_evidence = np.logaddexp.reduce(off_peak_evidence) - np.log(neighborhoods.shape[1])
        splice_frames = [frame for frame in peak_frames if evidence[frame] > min_evidence]

        splice_seconds = []
        for frame in splice_frames or peak_frames[:1]:
            weights = np.exp(neighborhoods[frame] - neighborhoods[frame].max())
            centroid_frame = frame + (weights[2] - weights[0]) / weights.sum()
            splice_seconds.append(float(centroid_frame) / FRAME_RATE)
        return sorted(splice_seconds)


class PaperNetwork(EnfNetwork):
    """The paper's CNN: one convolution over the harmonics' frequency tracks, global max pooling and a linear layer."""

    def __init__(self, options: EnfOptions) -> None:
        super().__init__(options)
        self.standardise = nn.BatchNorm1d(len(options.harmonics), affine=False)
        self.convolution = nn.Conv1d(len(options.harmonics), options.filters, options.kernel_size, stride=4)
        self.classes = nn.Linear(options.filters, len(EDIT_TYPES))

    def extract_features(self, waveforms: np.ndarray, nominal_hz: np.ndarray | int) -> np.ndarray:
        """Return the frequency track of each denoised harmonic, with one value per baseband sample."""
        orders = np.array(self.options.harmonics)
        signals = denoise_signals(demodulate_harmonics(waveforms, nominal_hz, orders), orders, self.options.denoise)
        padding = TRACK_FRAME_SAMPLES // 2
        padded_signals = np.pad(signals, ((0, 0), (0, 0), (padding, padding)))
        max_offsets_hz = np.full(len(orders), PASSBAND_HZ)
        tracks = estimate_harmonic_tracks(padded_signals, max_offsets_hz, np.hamming(TRACK_FRAME_SAMPLES), 1)
        return tracks.astype(np.float32)

    def compute_window_outputs(self, features: torch.Tensor) -> torch.Tensor:
        """Return the logits and, in evaluation mode, a last column with the time of the tracks' largest deviation.

        The paper does not localize edits, so that time is an addition.
        """
        pooled = self.convolution(self.standardise(features)).amax(-1).relu()
        logits = self.classes(pooled).float()
        if self.training:
            return logits
        deviations = (features - features.median(-1, keepdim=True).values).abs()
        normalized_deviations = (deviations / (deviations.median(-1, keepdim=True).values + 1e-4)).sum(1)
        # Frames that overlap the zero padding are excluded.
        first_frame = TRACK_FRAME_SAMPLES // 2
        end_frame = -TRACK_FRAME_SAMPLES // 2
        peak_frames = normalized_deviations[:, first_frame:end_frame].argmax(-1, keepdim=True) + first_frame
        return torch.cat([logits, peak_frames / BASEBAND_RATE], -1)

    def compute_logits_and_loss(
        self, window_outputs: torch.Tensor, edit_type_ids: torch.Tensor, splice_seconds: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits and the cross-entropy of the edit type."""
        logits = window_outputs[:, : len(EDIT_TYPES)]
        return logits, functional.cross_entropy(logits, edit_type_ids)

    def predict_recording(self, window_outputs: torch.Tensor, sample_count: int) -> RecordingPrediction:
        """Return the logits of the window that is most likely edited, and one time per disjoint flagged window."""
        logits = window_outputs[:, :-1].clone()
        logits[:, 1:] -= self.compute_length_penalty(sample_count)
        evidence = -compute_unedited_llr(logits).numpy()
        flagged_windows = _select_peaks(evidence, CLIP_SAMPLES // WINDOW_HOP_SAMPLES + 1, 1, len(evidence))
        peak_seconds = compute_window_starts(sample_count) / ENF_SAMPLING_RATE + window_outputs[:, -1].numpy()
        return RecordingPrediction(logits[flagged_windows[0]], sorted(peak_seconds[flagged_windows].tolist()))


def build_network(options: EnfOptions) -> EnfNetwork:
    """Create the untrained network of `options.method`."""
    return PhaseNetwork(options) if options.method == "phase" else PaperNetwork(options)


def _select_peaks(evidence: np.ndarray, min_distance: int, min_count: int, max_count: int) -> list[int]:
    """Apply non-maximum suppression, and return indices by descending `evidence`.

    After the first `min_count` peaks, only those with positive evidence are selected.
    """
    is_available = np.ones(len(evidence), bool)
    peak_indices: list[int] = []
    for index in np.argsort(-evidence):
        if len(peak_indices) == max_count or (len(peak_indices) >= min_count and evidence[index] <= 0):
            break
        if is_available[index]:
            peak_indices.append(int(index))
            is_available[max(0, index - min_distance + 1) : index + min_distance] = False
    return peak_indices
