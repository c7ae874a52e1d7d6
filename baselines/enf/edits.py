"""Generation of edited clips. All clips have the same length, so the length does not reveal the edit type."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from allm.baselines.enf.baseband import ENF_SAMPLING_RATE

SPLICE_COUNTS = {"none": 0, "deletion": 1, "insertion": 2, "replacement": 4}
MAX_SPLICE_COUNT = max(SPLICE_COUNTS.values())
EDIT_TYPES = tuple(SPLICE_COUNTS)
CLIP_SAMPLES = 10 * ENF_SAMPLING_RATE
MIN_SOURCE_SAMPLES = 14 * ENF_SAMPLING_RATE  # of a recording from which a clip can be generated
CROSSFADE_SAMPLES = 10
MAX_CLIPS_PER_EDIT_TYPE = 50  # for evaluation, from one recording

type _Segment = tuple[np.ndarray, int]  # samples from the segment's start onward, and the segment's length


class EditedClip(NamedTuple):
    """A clip at `ENF_SAMPLING_RATE`, with its ground truth. The edit type `none` means that it is unedited."""

    waveform: np.ndarray
    edit_type: str
    splice_seconds: list[float]


def generate_clip(
    waveform: np.ndarray,
    edit_type: str,
    rng: np.random.Generator,
    clip_samples: int = CLIP_SAMPLES,
    crossfade_samples: int = CROSSFADE_SAMPLES,
    insertion_source: np.ndarray | None = None,
) -> EditedClip:
    """Cut a clip from a random position of `waveform`, and apply one edit to it.

    An edit spans 10 to 20% of the clip. Splice points are at least 10% from each other and from both ends.

    Args:
        waveform: An unedited recording, at least 1.4 times as long as the clip.
        edit_type: One of `EDIT_TYPES`. A replacement swaps two segments of the clip.
        rng: The source of all positions and lengths.
        clip_samples: The length of the result.
        crossfade_samples: The length of the cross-fade at each splice point.
        insertion_source: The recording that an insertion is taken from. The default is another part of `waveform`.
    """
    margin = clip_samples // 10
    edit_length, second_edit_length = rng.integers(margin, 2 * margin + 1, 2)
    source_length = clip_samples + {"deletion": edit_length, "insertion": -edit_length}.get(edit_type, 0)
    source_start = rng.integers(len(waveform) - source_length - crossfade_samples + 1)
    source = waveform[source_start:]

    segments: list[_Segment]
    if edit_type == "none":
        segments = [(source, clip_samples)]
    elif edit_type == "deletion":
        position = int(rng.integers(margin, clip_samples - margin + 1))
        segments = [(source, position), (source[position + edit_length :], clip_samples - position)]
    elif edit_type == "insertion":
        position = int(rng.integers(margin, source_length - margin + 1))
        required_length = edit_length + crossfade_samples
        if insertion_source is None:
            unused_parts = [waveform[:source_start], source[source_length:]]
            insertion_source = _sample_insertion_source(unused_parts, required_length, rng)
        inserted = insertion_source[rng.integers(len(insertion_source) - required_length + 1) :]
        segments = [(source, position), (inserted, edit_length), (source[position:], source_length - position)]
    else:
        segments = _swap_segments(source, clip_samples, margin, edit_length, second_edit_length, rng)

    clip_waveform, splice_indices = _concatenate_with_crossfades(segments, crossfade_samples)
    splice_seconds = (splice_indices + crossfade_samples / 2) / ENF_SAMPLING_RATE
    return EditedClip(clip_waveform, edit_type, splice_seconds.tolist())


def iter_evaluation_clips(
    waveform: np.ndarray, recording_id: str, seed: int, clip_samples: int = CLIP_SAMPLES
) -> Iterator[EditedClip]:
    """Yield one clip of each edit type per `clip_samples` of `waveform`, seeded only by `seed` and `recording_id`."""
    id_hash = xxhash.xxh64_intdigest(recording_id.encode(errors="replace"))
    rng = np.random.default_rng([seed % 2**32, id_hash])
    for _ in range(min(MAX_CLIPS_PER_EDIT_TYPE, len(waveform) // clip_samples)):
        for edit_type in EDIT_TYPES:
            yield generate_clip(waveform, edit_type, rng, clip_samples)


def _sample_insertion_source(parts: list[np.ndarray], min_length: int, rng: np.random.Generator) -> np.ndarray:
    """Choose one of the two `parts` that has at least `min_length` samples, with probability proportional to length."""
    candidates = [part for part in parts if len(part) >= min_length]
    position = rng.random() * sum(map(len, candidates))
    return candidates[-1] if position > len(candidates[0]) else candidates[0]


def _swap_segments(
    source: np.ndarray, clip_samples: int, margin: int, first_length: int, second_length: int, rng: np.random.Generator
) -> list[_Segment]:
    slack = clip_samples - first_length - second_length - 3 * margin
    first_shift, second_shift = np.sort(rng.integers(slack + 1, size=2))
    first_start = margin + first_shift
    first_end = first_start + first_length
    second_start = first_end + margin + second_shift - first_shift
    second_end = second_start + second_length
    return [
        (source, first_start),
        (source[second_start:], second_length),
        (source[first_end:], second_start - first_end),
        (source[first_start:], first_length),
        (source[second_end:], clip_samples - second_end),
    ]


def _concatenate_with_crossfades(segments: list[_Segment], crossfade_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated waveform, and the sample index at which each cross-fade starts."""
    waveform = np.concatenate([samples[:length] for samples, length in segments])
    splice_indices = np.cumsum([length for _, length in segments[:-1]], dtype=int)
    fade_in = (np.arange(crossfade_samples) + 0.5) / max(crossfade_samples, 1)
    for (samples, length), index in zip(segments[:-1], splice_indices, strict=True):
        crossfade = slice(index, index + crossfade_samples)
        outgoing = samples[length : length + crossfade_samples]
        waveform[crossfade] = fade_in * waveform[crossfade] + (1 - fade_in) * outgoing
    return waveform, splice_indices
