"""Measure how much a model's verdicts and scores change with the format in which a clip is saved.

    python -m allm.eval.bench.forms MODEL [--data D] [--clips 100]

The first window of each validation clip is used. A converted clip without a score counts as a changed verdict.
"""

from collections.abc import Callable, Iterator

import numpy as np
import soxr
from scipy.signal import resample_poly

from allm.audio.constants import SAMPLING_RATE
from allm.audio.effects import apply_codec, quantize_samples
from allm.detector import WindowDetector
from allm.eval.bench.inputs import sample_first_windows
from allm.eval.bench.runner import Row, create_parser, load_model, print_rows, run_main

# Each conversion returns the samples and their sampling rate.
CONVERSIONS: dict[str, Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, int]]] = {
    "16 bits with dither": lambda waveform, rng: (quantize_samples(waveform, 16, rng), SAMPLING_RATE),
    "44.1 kHz by soxr, in 16 bits": lambda waveform, _: (
        quantize_samples(soxr.resample(waveform, SAMPLING_RATE, 44_100), 16),
        44_100,
    ),
    "48 kHz by scipy, in 24 bits": lambda waveform, _: (quantize_samples(resample_poly(waveform, 3, 1), 24), 48_000),
    "AAC at 64 kbit/s, as in a video": lambda waveform, _: (apply_codec(waveform, "aac", 64), SAMPLING_RATE),
    "8 bits": lambda waveform, _: (quantize_samples(waveform, 8), SAMPLING_RATE),
    "8 bits with dither": lambda waveform, rng: (quantize_samples(waveform, 8, rng), SAMPLING_RATE),
}


def compare_formats(detector: WindowDetector, waveforms: list[np.ndarray]) -> Iterator[Row]:
    """Yield one row for each of `CONVERSIONS`."""
    rng = np.random.default_rng(0)
    original_results = detector.detect([(waveform, SAMPLING_RATE) for waveform in waveforms])
    for name, convert_waveform in CONVERSIONS.items():
        converted_results = detector.detect([convert_waveform(waveform, rng) for waveform in waveforms])
        same_verdict_count = 0
        score_changes = []
        for original, converted in zip(original_results, converted_results, strict=True):
            same_verdict_count += original.verdict == converted.verdict
            if original.score is not None and converted.score is not None:
                score_changes.append(abs(original.score - converted.score))
        statistics = np.quantile(score_changes, [0.5, 1]) if score_changes else np.empty(0)
        yield name, len(score_changes), same_verdict_count, *(f"{value:.2g}" for value in statistics)


def main(argv: list[str] | None = None) -> None:
    args = create_parser(__doc__, model_help="a model that scores windows of speech", clip_count=100).parse_args(argv)
    detector = load_model(args.model, WindowDetector)  # type: ignore[type-abstract]
    waveforms = sample_first_windows(detector, args)
    headers = [f"format of {len(waveforms)} clips", "scored", "same verdict", "median change", "maximum change"]
    print_rows(headers, compare_formats(detector, waveforms))


if __name__ == "__main__":
    run_main(main)
