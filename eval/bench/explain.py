"""Measure the latency of a rationale, from the file to the text, with the model loaded.

python -m allm.eval.bench.explain MODEL [--data D] [--clips 12]
"""

import time
from functools import partial

import numpy as np

from allm.audio_llm.detector import AudioLLMDetector
from allm.chat.session import RATIONALE_QUESTION
from allm.eval.bench.inputs import sample_audios
from allm.eval.bench.runner import create_parser, load_model, measure_call, print_rows, run_main

ROW_TITLES = ("allm ask, first words", "allm ask, whole answer", "allm detect --explain")


def main(argv: list[str] | None = None) -> None:
    args = create_parser(__doc__, model_help="an audio LLM", clip_count=12).parse_args(argv)
    detector = load_model(args.model, AudioLLMDetector)
    latencies = []
    for audio in sample_audios(args, "test"):
        start = time.perf_counter()
        chunk_seconds = [time.perf_counter() - start for _ in detector.conversation(audio).ask(RATIONALE_QUESTION)]
        explain_seconds = measure_call(partial(detector.detect, explain=True), audio).seconds
        latencies.append([chunk_seconds[0], chunk_seconds[-1], explain_seconds])
    rows = [
        (title, f"{np.median(seconds):.2f}", f"{seconds.max():.2f}")
        for title, seconds in zip(ROW_TITLES, np.array(latencies).T, strict=True)
    ]
    print_rows(["seconds", "median", "maximum"], rows)


if __name__ == "__main__":
    run_main(main)
