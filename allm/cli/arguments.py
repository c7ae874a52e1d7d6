"""Command-line arguments that several commands share."""

import argparse
from functools import partial

import allm
from allm.utils.runtime import disable_deepspeed_probe, pause_garbage_collection
lazy from allm.detector import Detector
lazy from allm.metrics.bootstrap import DEFAULT_NUM_RESAMPLES, MAX_RESAMPLES

MODEL_HELP = "a training run's output directory or a transformers audio classifier: a path, a Hub ID or ID@revision"
MAX_SEED = 2**32 - 1


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `load_detector_from_args` reads: `--device`, `--dtype` and `--fake_label`."""
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, ... (default: auto)")
    parser.add_argument(
        "--dtype", default="auto", choices=["auto", "float32", "bfloat16"], help="inference precision (default: auto)"
    )
    parser.add_argument(
        "--fake_label", help="name or index of the fake class, for a transformers classifier with ambiguous labels"
    )


def load_detector_from_args(model_name: str, args: argparse.Namespace) -> Detector:
    """Load the detector at the path or Hub id `model_name`, using the flags of `add_model_arguments`."""
    with pause_garbage_collection():
        detector = allm.load(model_name, device=args.device, dtype=args.dtype, fake_label=args.fake_label)
    disable_deepspeed_probe()  # `allm calibrate` and `allm fuse` call save_pretrained, which would import DeepSpeed.
    return detector


def add_seed_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--seed`."""
    parse_seed = partial(_parse_bounded_integer, max_value=MAX_SEED)
    parser.add_argument("--seed", type=parse_seed, default=0, help="random seed (default: %(default)s)")


def add_metric_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--verifier`, `--bootstrap` and `--seed`."""
    parser.add_argument(
        "--verifier", help="ASV system for t-DCF: asvspoof2019, asvspoof5, a file of ASV scores, or three error rates"
    )
    parser.add_argument(
        "--bootstrap",
        type=partial(_parse_bounded_integer, max_value=MAX_RESAMPLES),
        default=DEFAULT_NUM_RESAMPLES,
        help="number of bootstrap resamples for confidence intervals; 0 disables them (default: %(default)s)",
    )
    add_seed_arguments(parser)


def _parse_bounded_integer(text: str, max_value: int) -> int:
    try:
        value = int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be an integer, got {text!r}") from None
    if not 0 <= value <= max_value:
        raise argparse.ArgumentTypeError(f"must be from 0 to {max_value:,}, got {value}")
    return value
