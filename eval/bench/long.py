"""Evaluate long recordings: a short fake inside real speech, ten minutes of one class, and an hour of MP3.

    python -m allm.eval.bench.long MODEL [--data D] [--scale 1]

Recordings are concatenated from the first 4 s of test clips, in a seeded order. At scale 1 the first two parts score
about 6,000 windows. A recording without a verdict counts as an error.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np
import soundfile
import soxr
from datasets import Dataset

import allm
from allm.audio.constants import SAMPLING_RATE
from allm.data.rows import iter_trials, select_rows
from allm.data.splits import require_both_classes
from allm.detector import Detector
from allm.errors import AllmError, AudioError
from allm.eval.bench import inputs
from allm.eval.bench.inputs import CLIP_SECONDS, PAUSE_SAMPLES, RECORDING_SAMPLING_RATE
from allm.eval.bench.runner import Measurement, Row, create_parser, measure_allm, print_rows, run_main
from allm.options import validate_option
from allm.results import Result
from allm.utils.logging import logger, track_progress

SPLICED_SECONDS = 60
WHOLE_SECONDS = 600
MP3_SECONDS = 3600
# Per class, at scale 1.
CLIP_COUNT = 200
SPLICE_COUNT = 80
MIXED_RECORDING_COUNT = 5
SINGLE_SOURCE_RECORDING_COUNT = 6

type Waveforms = list[np.ndarray]


class ClipPool:
    """A random sample of one class. `groups` divides `waveforms` by speaker, or else by source."""

    def __init__(self, rows: Dataset, label: str, max_count: int, rng: np.random.Generator) -> None:
        indices = rng.permutation(inputs.find_label_indices(rows, label))[:max_count]
        groups = defaultdict(list)
        for trial in iter_trials(select_rows(rows, indices)):
            try:
                waveform = inputs.read_clip(trial.audio)
            except AudioError as error:
                logger.warning("Skipping %s (%s).", trial.id, error)
            else:
                groups[trial.row["speaker"] or trial.row["source"]].append(waveform)
        self.groups: list[Waveforms] = list(groups.values())
        self.waveforms = list(chain.from_iterable(self.groups))
        if not any(map(len, self.waveforms)):
            raise AllmError(f"None of the {label} clips can be read. Check the paths in --data.")

    def sample_group(self, rng: np.random.Generator) -> Waveforms:
        """Return the clips of a random speaker or source."""
        return self.groups[rng.integers(len(self.groups))]


def evaluate_splices(
    detector: Detector, pools: dict[str, ClipPool], scale: float, rng: np.random.Generator
) -> Iterator[Row]:
    """Overwrite 4 s of each minute of real speech with fake speech and, as a control, with real speech.

    Every second minute, and every spliced segment, is of a single speaker or source.
    """
    splice_count = _scale_count(SPLICE_COUNT, scale)
    offsets = rng.integers((SPLICED_SECONDS - CLIP_SECONDS) * SAMPLING_RATE, size=splice_count)

    def iter_spliced_recordings() -> Iterator[np.ndarray]:
        for index, offset in enumerate(offsets):
            clips = pools["real"].sample_group(rng) if index % 2 else pools["real"].waveforms
            recording = _concatenate_clips(clips, SPLICED_SECONDS, rng)
            for label in ("fake", "real"):
                segment = _concatenate_clips(pools[label].sample_group(rng), CLIP_SECONDS, rng)
                yield np.concatenate([recording[:offset], segment, recording[offset + len(segment) :]])

    results = _score_waveforms(detector, iter_spliced_recordings(), "Spliced minutes", 2 * splice_count)
    fake_results, control_results = results[::2], results[1::2]
    top_window_hits = []
    chance_rates = []
    for result, start in zip(fake_results, offsets / SAMPLING_RATE, strict=True):
        overlaps = [segment.start < start + CLIP_SECONDS and start < segment.end for segment in result.segments]
        p_fakes = [segment.p_fake for segment in result.segments]
        top_window_hits.append(overlaps[np.argmax(p_fakes)] if overlaps else False)
        chance_rates.append(np.mean(overlaps) if overlaps else 1.0)
    yield "4 s of fake in 60 s: the top window overlaps it", _format_count(top_window_hits)
    yield "a random window overlaps it", f"{np.mean(chance_rates):.1%}"
    yield "classified as fake", _format_count([result.verdict == "fake" for result in fake_results])
    yield "control: not classified as real", _format_count([result.verdict != "real" for result in control_results])
    yield "spliced recordings with a score", _format_count([result.score is not None for result in results])


def evaluate_whole_recordings(
    detector: Detector, label: str, pool: ClipPool, scale: float, rng: np.random.Generator
) -> Iterator[Row]:
    """Compare the error rate on the clips of one class with that on ten-minute concatenations of them."""
    clip_sets = [pool.waveforms] * _scale_count(MIXED_RECORDING_COUNT, scale)
    clip_sets += islice(cycle(pool.groups), _scale_count(SINGLE_SOURCE_RECORDING_COUNT, scale))
    recordings = (_concatenate_clips(clips, WHOLE_SECONDS, rng) for clips in clip_sets)
    for title, waveforms, count in (
        (f"{label} 4 s clips", pool.waveforms, len(pool.waveforms)),
        (f"{label} 10-minute recordings", recordings, len(clip_sets)),
    ):
        results = _score_waveforms(detector, waveforms, title, count)
        yield f"{title}: errors", _format_count([result.verdict != label for result in results])
        yield f"{title}: with a score", _format_count([result.score is not None for result in results])


def measure_long_mp3(model: str, pool: ClipPool, rng: np.random.Generator) -> Iterator[Row]:
    """Measure `allm detect`, including its start-up, on a 44.1 kHz stereo MP3 with a pause after every second clip."""
    clips = [np.pad(clip, (0, PAUSE_SAMPLES if index % 2 else 0)) for index, clip in enumerate(pool.waveforms)]

    def measure_detection(seconds: float) -> Measurement:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "long.mp3")
            with soundfile.SoundFile(path, "w", RECORDING_SAMPLING_RATE, 2) as file:
                for clip in _iter_shuffled_clips(clips, seconds, rng):
                    resampled = soxr.resample(clip, SAMPLING_RATE, RECORDING_SAMPLING_RATE).clip(-1, 1)
                    file.write(np.column_stack([resampled, resampled]))
            return measure_allm("detect", model, path, "--json")

    minute = measure_detection(60)
    hour = measure_detection(MP3_SECONDS)
    yield "an hour of MP3: speed relative to real time", f"{MP3_SECONDS / hour.seconds:.1f}x"
    yield "an hour of MP3: peak MB above a one-minute file's", f"{1000 * (hour.peak_gb - minute.peak_gb):.0f}"


def _iter_shuffled_clips(clips: Waveforms, seconds: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield clips that last `seconds` in total. No clip repeats until all have been used."""
    remaining_samples = round(seconds * SAMPLING_RATE)
    while remaining_samples:
        for index in rng.permutation(len(clips)):
            clip = clips[index][:remaining_samples]
            if len(clip):
                remaining_samples -= len(clip)
                yield clip


def _concatenate_clips(clips: Waveforms, seconds: float, rng: np.random.Generator) -> np.ndarray:
    return np.concatenate(list(_iter_shuffled_clips(clips, seconds, rng)))


def _score_waveforms(detector: Detector, waveforms: Iterable[np.ndarray], title: str, count: int) -> list[Result]:
    results = detector.iter_results((waveform, SAMPLING_RATE) for waveform in waveforms)
    return list(track_progress(results, title, count))


def _format_count(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}"


def _scale_count(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def main(argv: list[str] | None = None) -> None:
    parser = create_parser(__doc__, model_help="a model for speech")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of recordings (default: 1)")
    args = parser.parse_args(argv)
    validate_option(0 < args.scale < np.inf, "scale must be above 0")
    split, rows = inputs.load_split(args, "test")
    require_both_classes(rows, split)
    pool_rng, splice_rng, whole_rng, hour_rng = np.random.default_rng(0).spawn(4)
    max_clip_count = _scale_count(CLIP_COUNT, max(args.scale, 1))
    pools = {label: ClipPool(rows, label, max_clip_count, pool_rng) for label in ("real", "fake")}

    def iter_rows() -> Iterator[Row]:
        yield from measure_long_mp3(args.model, pools["real"], hour_rng)
        detector = allm.load(args.model)
        yield from evaluate_splices(detector, pools, args.scale, splice_rng)
        for label, pool in pools.items():
            yield from evaluate_whole_recordings(detector, label, pool, args.scale, whole_rng)

    print_rows([f"metric, on the {split} split", "value"], iter_rows())


if __name__ == "__main__":
    run_main(main)
