"""Train the chat adapter that ships for an LLM, on the built-in tasks and the demo set's training split.

python scripts/train_starting_adapter.py --output_dir allm/audio_llm/adapters/SmolLM2-135M-Instruct
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import TrainingArguments

from allm.audio.windowing import read_first_window
from allm.audio_llm.building import build_model
from allm.audio_llm.chat_training import train_chat_adapter
from allm.audio_llm.features import CachedFeatureExtractor
from allm.audio_llm.options import AudioLLMOptions
from allm.audio_llm.starting_adapter import save_starting_adapter
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.data.rows import iter_trials
from allm.grounding.feature_sets import compute_reference_percentiles
from allm.utils.entrypoint import enter_cli_context
from allm.utils.logging import logger

SAVE_INTERVAL_STEPS = 20
ENCODERS = ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"]  # those of the cpu config


def main() -> None:
    """Parse the arguments and train, saving the adapter at regular intervals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--learning_rate", type=float, default=2e-3)
    parser.add_argument("--cache_dir", help="the feature cache")
    args = parser.parse_args()

    options = AudioLLMOptions(
        encoder=ENCODERS,
        llm=args.llm,
        writer_steps=args.steps,
        writer_learning_rate=args.learning_rate,
        cache_dir=args.cache_dir,
    )
    model, processor = build_model(options, torch.float32)
    data = load_dataset(DataOptions())
    extractor = CachedFeatureExtractor(processor, args.cache_dir)
    real_windows = (
        read_first_window(trial.audio, options.windowing)
        for trial in iter_trials(data["train"])
        if trial.label == "real"
    )
    real_features = [
        extractor.extract_features(window, write_cache=True) for window in real_windows if window is not None
    ]
    processor.usual = compute_reference_percentiles(real_features)

    def save_adapter(step: int, loss: float) -> None:
        logger.info("step %d: loss %.3f", step + 1, loss)
        if (step + 1) % SAVE_INTERVAL_STEPS == 0 or step + 1 == args.steps:
            save_starting_adapter(model, options.llm, args.output_dir)

    with tempfile.TemporaryDirectory() as directory:
        training_args = TrainingArguments(directory, use_cpu=not torch.cuda.is_available())
        model.to(training_args.device)
        train_chat_adapter(
            model, processor, data, options, training_args, use_starting_adapter=False, on_step=save_adapter
        )


if __name__ == "__main__":
    with enter_cli_context():
        main()
