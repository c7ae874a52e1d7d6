"""Compare throughput with a reference implementation: the published system, assembled from stock components.

    python -m allm.eval.bench.plain path/to/plain_stack.py [--data D]

Both sides fine-tune whisper-small under an LLM with Qwen2.5-0.5B's dimensions and random weights, on the same 4 s FLAC
files. The reference runs with batches of one, in the dtype in which it scores faster. Model loading is not timed.
"""

import json
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from allm.errors import AllmError
from allm.eval.bench import jobs
from allm.eval.bench.inputs import InputSize, SpeechGenerator
from allm.eval.bench.runner import Row, create_parser, measure_allm, measure_job, measure_python, print_rows, run_main

SCORING_CLIP_COUNT = 208
TRAINING_CLIP_COUNT = 192
VALIDATION_CLIP_COUNT = 4
REFERENCE_CLIP_COUNT = 3  # the first is a warm-up
PAPER_TOKEN_FLAGS = "--grounding full --encoder_layers all --audio_tokens_per_second 50 --augment none"
TRAINING_FLAGS = """--config cpu --encoder openai/whisper-small --encoder_mode finetune --num_train_epochs 1
--eval_strategy no --save_strategy no --writer_steps 0 --balance_classes false"""


class Throughput(NamedTuple):
    """The speed of one job, ordered by `clips_per_second`."""

    clips_per_second: float
    peak_gb: float
    note: str = ""

    def to_cells(self) -> Row:
        """Format the fields for a table."""
        return f"{self.clips_per_second:.3g}", f"{self.peak_gb:.2f}", self.note


def compare_throughput(
    script_path: Path, speech: SpeechGenerator, directory: Path
) -> Iterator[tuple[str, Throughput, Throughput]]:
    """Yield the title of each job, allm's throughput and that of the reference at `script_path`."""
    clip_paths = speech.write_files(InputSize(SCORING_CLIP_COUNT))
    measure_job(jobs.write_random_llm, directory / "llm")

    @cache
    def measure_reference(job: str, llm_mode: str, dtype: str) -> Throughput:
        flags = ["--llm-mode", llm_mode, "--dtype", dtype, "--batch-size", 1]
        stdout, _, peak_gb = measure_python(script_path, job, *clip_paths[:REFERENCE_CLIP_COUNT], *flags)
        report = json.loads(stdout.splitlines()[-1])
        return Throughput(report["clips_per_s"], peak_gb, f"{dtype}, {report['prompt_tokens']} tokens")

    def measure_training(name: str, clip_count: int, flags: str) -> Throughput:
        """Train for one epoch with an empty cache. Data validation and feature extraction are included in the time."""
        splits = ["validation"] * VALIDATION_CLIP_COUNT + ["train"] * clip_count
        path_flags = ["--data", speech.write_manifest(InputSize(len(splits)), splits), "--llm", directory / "llm"]
        path_flags += ["--output_dir", directory / name, "--cache_dir", directory / f"{name}-cache"]
        peak_gb = measure_allm("train", *TRAINING_FLAGS.split(), *flags.split(), *path_flags).peak_gb
        report = json.loads((directory / name / "training.json").read_text())
        seconds = report["checking_seconds"] + report["preparing_seconds"] + report["history"][-1]["train_runtime"]
        return Throughput(report["windows"]["train"] / seconds, peak_gb)

    def measure_scoring(name: str, clip_count: int) -> Throughput:
        report, _, peak_gb = measure_job(jobs.measure_scoring_throughput, directory / name, *clip_paths[-clip_count:])
        return Throughput(report["clips_per_s"], peak_gb, f"{report['prompt_tokens']} tokens")

    dtype = max(["bfloat16", "float32"], key=lambda candidate: measure_reference("score", "frozen", candidate))
    reference_scoring = measure_reference("score", "frozen", dtype)
    reference_training = measure_reference("train", "frozen", dtype)
    frozen_training = measure_training("frozen", TRAINING_CLIP_COUNT, "--llm_mode frozen")
    yield "training, frozen LLM", frozen_training, reference_training
    lora_training = measure_training("lora", TRAINING_CLIP_COUNT, "--llm_mode lora")
    yield "training, LoRA", lora_training, measure_reference("train", "lora", dtype)
    yield "scoring", measure_scoring("lora", SCORING_CLIP_COUNT), reference_scoring
    paper_training = measure_training("paper", 16, f"{PAPER_TOKEN_FLAGS} --llm_mode frozen")
    yield "the paper's tokens: training, frozen LLM", paper_training, reference_training
    yield "the paper's tokens: scoring", measure_scoring("paper", 9), reference_scoring


def main(argv: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("plain_stack", type=Path, help="the reference implementation's script")
    args = parser.parse_args(argv)
    if not args.plain_stack.is_file():
        raise AllmError(f"The reference script {args.plain_stack} does not exist. Check its path.")

    def iter_rows(directory: Path) -> Iterator[Row]:
        speech = SpeechGenerator(directory / "speech", args)
        for title, throughput, reference in compare_throughput(args.plain_stack, speech, directory):
            ratio = throughput.clips_per_second / reference.clips_per_second
            yield title, *throughput.to_cells(), *reference.to_cells(), f"{ratio:.3g}x"

    headers = ["job", "clips/s", "peak GB", "prompt size", "reference clips/s", "peak GB", "dtype and prompt size"]
    with tempfile.TemporaryDirectory() as directory:
        print_rows([*headers, "ratio"], iter_rows(Path(directory)), text_widths=(40,))


if __name__ == "__main__":
    run_main(main)
