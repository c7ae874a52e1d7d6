"""Improve a trained audio LLM's replies by reinforcement learning (GRPO). Its scores and calibration do not change.

    python recipes/grpo.py runs/demo --output_dir runs/demo-grpo
    python recipes/grpo.py runs/cpu --data my-recordings --max_steps 200 --output_dir runs/cpu-grpo

To add a reward, copy this file anywhere, write a function of a `Completion`, and list it in `REWARD_WEIGHTS`.
"""

import argparse
import math
import re
import sys
from statistics import fmean

# These modules import torch. Loading them lazily, inside `enter_cli_context`, is faster and lets Ctrl-C exit cleanly.
lazy import numpy as np
lazy from transformers import TrainingArguments

from allm.data.arguments import add_data_arguments, build_data_options
from allm.errors import AllmError
from allm.utils.entrypoint import enter_cli_context
from allm.utils.paths import expand_path
from allm.utils.runtime import configure_training_process
lazy from allm.audio_llm.adapter_update import save_with_chat_adapter
lazy from allm.audio_llm.detector import AudioLLMDetector
lazy from allm.audio_llm.grpo_data import sample_prompt, score_clips
lazy from allm.audio_llm.grpo_trainer import AudioGRPOTrainer, Completion, RewardFunction
lazy from allm.chat.generation import MAX_REPLY_TOKENS
lazy from allm.chat.tasks import TASKS
lazy from allm.data.splits import select_training_splits
lazy from allm.explain.verification import Verifier, split_sentences
lazy from allm.model.loading import load_model_and_processor
lazy from allm.model.modeling import ADD_CHAT_HINT, CHAT_ADAPTER
lazy from allm.registry import load_detector
lazy from allm.storage.staging import check_no_existing_model
lazy from allm.utils.atomic import create_output_directory
lazy from allm.utils.devices import resolve_device, resolve_dtype
lazy from allm.utils.distributed import get_rank_and_world_size
lazy from allm.utils.logging import logger

ANSWER_PATTERN = re.compile(r"<answer>(.*?)</answer>")


def reward_label(completion: Completion) -> float:
    """Require the verdict in answer tags if the question asks for it, and otherwise no tag with another label."""
    labels = ANSWER_PATTERN.findall(completion.text)
    expected_labels = ANSWER_PATTERN.findall(completion.prompt.expected_reply)
    return labels in (expected_labels, [completion.prompt.truth.findings.verdict])


def reward_format(completion: Completion) -> float:
    """Require a finished reply without repetition, whose answer tag, if any, is last.

    The limit on sentences stops the model from reciting every finding, which would satisfy most graders.
    """
    sentences = list(split_sentences([completion.text]))
    max_count = len(list(split_sentences([completion.prompt.expected_reply])))
    is_concise = 0 < len(sentences) == len(set(sentences)) <= max_count
    return completion.is_finished and is_concise and not any("answer>" in sentence for sentence in sentences[:-1])


def reward_verified(completion: Completion) -> float:
    """Require that every number and comparison passes verification."""
    verifier = Verifier(completion.prompt.truth.findings)
    return verifier.is_reply_verified(completion.text, completion.prompt.question.text)


def reward_task(completion: Completion) -> float:
    """Apply the grader of the question's task, as `allm eval --explain` does."""
    return TASKS[completion.prompt.question.task].grade_reply(completion.text, completion.prompt.truth)


def reward_coverage(completion: Completion) -> float:
    """Return the fraction of the expected statements that the reply makes, so that omitting one does not pay."""
    verifier = Verifier(completion.prompt.truth.findings)
    statements = split_sentences([completion.prompt.expected_reply])
    return fmean(verifier.contains_statement(completion.text, statement) for statement in statements)


REWARD_WEIGHTS: dict[RewardFunction, float] = {
    reward_label: 1.0,
    reward_format: 0.5,
    reward_verified: 1.0,
    reward_task: 1.0,
    reward_coverage: 1.0,
}


def train_model(args: argparse.Namespace) -> None:
    """Train the chat adapter of `args.model`, and save a complete model to `--output_dir`."""
    output_directory = expand_path(args.output_dir)
    check_no_existing_model(output_directory)
    device = resolve_device("cpu" if args.use_cpu else "auto")
    rng = np.random.default_rng(args.seed)

    # 1. Detector: it provides the findings, and is never trained.
    detector = load_detector(args.model, str(device), args.dtype)
    if not isinstance(detector, AudioLLMDetector) or not detector.model.config.has_detector:
        raise AllmError(f"{args.model} is not an audio LLM that was trained on real and fake labels.")
    if not detector.model.chat_projector:
        raise AllmError(f"{args.model} has no chat adapter. {ADD_CHAT_HINT}")

    # 2. Prompts: questions in the training wordings, about clips of the training split.
    rows = select_training_splits(detector.load_dataset(build_data_options(args)))["train"]
    create_output_directory(output_directory)
    clips = score_clips(detector, rows, args.max_clips, rng)
    prompts = [sample_prompt(clips, rng) for _ in range(args.max_steps * args.prompts_per_step)]

    # 3. Policy: the same model with its adapters unmerged. Only the chat adapter has gradients.
    model, processor = load_model_and_processor(detector.folder, resolve_dtype(args.dtype, device), keep_lora=True)
    model.freeze_parameters(CHAT_ADAPTER)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= name.startswith("llm.")

    # 4. Trainer: each batch is one prompt, to which it samples `num_generations` replies.
    training_args = TrainingArguments(
        output_dir=str(output_directory),
        max_steps=args.max_steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=args.prompts_per_step,
        learning_rate=args.learning_rate,
        logging_steps=max(1, min(10, args.max_steps // 4)),
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        use_cpu=device.type == "cpu",
        seed=args.seed,
    )
    training_args._n_gpu = min(training_args.n_gpu, 1)  # `Trainer` would split each group over the GPUs
    trainer = AudioGRPOTrainer(
        model=model,
        processor=processor,
        args=training_args,
        train_dataset=prompts,
        reward_weights=REWARD_WEIGHTS,
        num_generations=args.num_generations,
        max_new_tokens=args.max_new_tokens or MAX_REPLY_TOKENS,
    )
    trainer.train()

    # 5. Save: the original files, with the new chat adapter.
    save_with_chat_adapter(detector, model, output_directory, {"grpo": {"history": trainer.state.log_history}})
    logger.info("Wrote %s. Compare it with the original: allm eval MODEL --explain --output_dir O", output_directory)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse and validate the flags."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="directory or Hub id of an audio LLM with a chat adapter")
    parser.add_argument("--output_dir", required=True, help="directory of the new model")
    add_data_arguments(parser)
    parser.add_argument("--max_steps", type=int, default=50, help="number of updates (default: 50)")
    parser.add_argument("--learning_rate", type=float, default=1e-4, help="initial learning rate (default: 1e-4)")
    parser.add_argument("--prompts_per_step", type=int, default=4, help="prompts per update (default: 4)")
    parser.add_argument("--num_generations", type=int, default=8, help="replies sampled per prompt (default: 8)")
    parser.add_argument("--max_new_tokens", type=int, help="maximum length of a reply (default: that of allm ask)")
    parser.add_argument("--max_clips", type=int, default=64, help="clips to compute findings for (default: 64)")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    parser.add_argument("--use_cpu", action="store_true", help="do not use a GPU")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    minimums = {"max_steps": 1, "prompts_per_step": 1, "num_generations": 2, "max_new_tokens": 1, "max_clips": 2}
    for name, minimum in (minimums | {"learning_rate": 0, "seed": 0}).items():
        value = getattr(args, name)
        if value is not None and not minimum <= value < math.inf:
            parser.error(f"--{name} must be at least {minimum}, not {value}")
    return args


def main(argv: list[str]) -> None:
    """Parse the flags and train."""
    args = parse_arguments(argv)
    if get_rank_and_world_size()[1] > 1:
        raise AllmError("GRPO runs in one process. Start it with python, or with --num_processes 1.")
    configure_training_process(0)
    train_model(args)


if __name__ == "__main__":
    with enter_cli_context():
        main(sys.argv[1:])
