"""Supervised training of the chat adapter and the chat projector, on built-in tasks and on users' conversations."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch import Tensor
from transformers import TrainingArguments, get_linear_schedule_with_warmup

from allm.audio_llm.chat_data import (
    ChatDataBuilder,
    ChatExample,
    UserConversation,
    count_tokens,
    list_user_conversations,
)
from allm.audio_llm.features import CachedFeatureExtractor
from allm.audio_llm.options import AudioLLMOptions
from allm.audio_llm.starting_adapter import CHAT_LORA_CONFIG, load_starting_adapter
from allm.chat.session import get_context_length
from allm.errors import AllmError
from allm.model.modeling import CHAT_ADAPTER, AllmModel
from allm.model.processing import AllmProcessor
from allm.utils.logging import logger, track_progress

MIN_CHANNEL_WINDOWS, MAX_CHANNEL_WINDOWS = 128, 512
MAX_REGRESSION_WINDOWS = 1024  # for the generator classifier, and for initializing the projector from answers
MAX_REGRESSION_TOKENS = 4096
USER_CONVERSATIONS_PER_STEP = 8
GPU_BUILTIN_CONVERSATIONS_PER_STEP = 8  # a CPU takes one, of about 500 tokens
FINDINGS_TOKENS = 256
PROJECTOR_LEARNING_RATE_FACTOR = 0.1
ENCODER_LEARNING_RATE_FACTOR = 0.05


def train_chat_adapter(
    model: AllmModel,
    processor: AllmProcessor,
    data: DatasetDict,
    options: AudioLLMOptions,
    args: TrainingArguments,
    use_starting_adapter: bool = True,
    on_step: Callable[[int, float], None] | None = None,
) -> dict[str, Any]:
    """Add a chat adapter to `model` if it has none, and train it. The model's scores do not change.

    Args:
        model: A model with unmerged adapters, on its training device.
        processor: The model's processor.
        data: The labeled `train` rows, and optionally the `conversations` rows.
        options: The training options.
        args: The source of the seed, `max_steps` and activation checkpointing.
        use_starting_adapter: Initialize a new adapter from the one that ships for this LLM, if there is one.
        on_step: Called with the index and the loss of each step.

    Returns:
        Entries for `training.json`.

    Raises:
        AllmError: If the loss is not finite.
    """
    start_time = time.perf_counter()
    torch.manual_seed(args.seed)
    extractor = CachedFeatureExtractor(processor, options.cache_dir)
    extractor.enable_encoder_cache(model)
    builder = ChatDataBuilder(model.eval(), extractor, options.windowing, np.random.default_rng(args.seed))
    conversations = _list_conversations(data, options)
    builtin_step_count = options.writer_steps if model.config.has_detector and len(data["train"]) else 0
    if args.max_steps > 0:
        builtin_step_count = min(builtin_step_count, args.max_steps)
    if not builtin_step_count and not conversations:
        return {}

    logger.info("Training the chat adapter on built-in tasks and %d of your conversations.", len(conversations))
    is_new = model.chat_projector is None
    has_starting_adapter = False
    if is_new:
        model.add_chat_adapter(dict(CHAT_LORA_CONFIG))
        processor.audio_tokens_per_second = model.encoder.frames_per_second / model.config.frames_per_token
        has_starting_adapter = use_starting_adapter and load_starting_adapter(model)
    if builtin_step_count:
        builder.add_channel_windows(
            data["train"], np.clip(2 * builtin_step_count, MIN_CHANNEL_WINDOWS, MAX_CHANNEL_WINDOWS)
        )
    if is_new or (options.encoder_mode != "frozen" and not options.chat_only):
        _initialize_projector(builder, data["train"], conversations)

    model.config.rationale_version = 2
    model.freeze_parameters(CHAT_ADAPTER)
    if args.activation_checkpointing:
        model.llm.activation_checkpointing_enable()
    steps = _plan_steps(builtin_step_count, conversations, options.chat_epochs, builder.rng)
    if args.max_steps > 0:
        steps = steps[: args.max_steps]
    losses = _run_steps(
        model, processor, _iter_batches(builder, steps), len(steps), options.writer_learning_rate, on_step
    )
    return {
        "steps": len(steps),
        "loss": float(np.mean(losses[-10:])),
        "conversations": len(conversations),
        "starting_adapter": has_starting_adapter,
        "seconds": time.perf_counter() - start_time,
    }


def validate_conversations(
    model: AllmModel, processor: AllmProcessor, data: DatasetDict, options: AudioLLMOptions
) -> None:
    """Check the conversations in `data` before any training.

    Raises:
        AllmError: If one exceeds the LLM's context, with its row and turn, or if the model has no LLM to train on them.
    """
    conversations = _list_conversations(data, options)
    if not conversations:
        return
    if not model.llm:
        raise AllmError("The training data has conversations, which a model with --llm none cannot learn.")
    reserved_tokens = FINDINGS_TOKENS + round(options.window_seconds * options.audio_tokens_per_second)
    max_tokens = get_context_length(model) - reserved_tokens
    for row, messages in conversations:
        if count_tokens(processor, messages) > max_tokens:
            turn = next(
                count for count in range(1, len(messages) + 1) if count_tokens(processor, messages[:count]) > max_tokens
            )
            raise AllmError(
                f"Row {row['id']}, turn {turn}: the conversation exceeds the {max_tokens:,} tokens that the LLM's "
                "context leaves for it. Shorten or split it."
            )


def _list_conversations(data: DatasetDict, options: AudioLLMOptions) -> list[UserConversation]:
    if options.use_rationales and "rationale" not in data["train"].column_names:
        raise AllmError("--use_rationales is set, but the training data has no `rationale` column.")
    return list_user_conversations(data.get("conversations"), data["train"] if options.use_rationales else None)


def _initialize_projector(builder: ChatDataBuilder, rows: Dataset, conversations: Sequence[UserConversation]) -> None:
    """Regress the audio tokens on the words for the channel and the answers, and fit the generator classifier."""
    model, projector = builder.model, builder.model.chat_projector
    assert projector is not None
    channel_clips = [window.encoder_features for window in builder.channel_windows]
    sampled_indices = builder.rng.permutation(len(conversations))[:MAX_REGRESSION_WINDOWS]
    sampled_conversations = [conversations[index] for index in sampled_indices]
    user_clips = [
        builder.build_user_example(conversation).audio
        for conversation in track_progress(sampled_conversations, "Encoding audio")
    ]
    projector.reset_parameters(torch.from_numpy(np.concatenate(channel_clips + user_clips)).to(model.device))

    if channel_clips:
        targets = torch.stack([_embed_words(builder, f" {window.channel}") for window in builder.channel_windows])
        projector.add_regression(*_sample_token_targets(channel_clips, targets, builder.rng))
    if user_clips:
        answers = [
            " ".join(message["content"] for message in conversation.messages if message["role"] == "assistant")
            for conversation in sampled_conversations
        ]
        targets = torch.stack([_embed_words(builder, answer) for answer in answers])
        targets -= targets.mean(dim=0)  # keep only the words that differ between answers
        token_norm = model.llm.get_input_embeddings().weight[:1000].float().norm(dim=1).mean()
        targets *= token_norm / targets.norm(dim=1).mean().clamp(min=1e-3 * token_norm)
        projector.add_regression(*_sample_token_targets(user_clips, targets, builder.rng))

    if channel_clips and (generator_data := builder.encode_generator_windows(rows, MAX_REGRESSION_WINDOWS)):
        model.config.generator_names, *arrays = generator_data
        projector.fit_generator_classifier(*(torch.from_numpy(array).to(model.device) for array in arrays))


@torch.no_grad()
def _embed_words(builder: ChatDataBuilder, text: str) -> Tensor:
    """Return the mean embedding of the tokens of `text`."""
    token_ids = builder.processor.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    return (
        builder.model.get_input_embeddings()(torch.tensor(token_ids, device=builder.model.device)).float().mean(dim=0)
    )


def _sample_token_targets(
    clips: Sequence[np.ndarray], targets: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the features of at most `MAX_REGRESSION_TOKENS` audio tokens, and the target of each one's clip."""
    clip_indices = np.repeat(np.arange(len(clips)), [len(clip) for clip in clips])
    token_indices = rng.permutation(len(clip_indices))[:MAX_REGRESSION_TOKENS]
    features = torch.from_numpy(np.concatenate(clips)[token_indices]).to(targets.device)
    return features, targets[clip_indices[token_indices]]


def _plan_steps(
    builtin_step_count: int, conversations: Sequence[UserConversation], epoch_count: int, rng: np.random.Generator
) -> list[Sequence[UserConversation]]:
    """Return the users' conversations of each step. A step with none trains the built-in tasks."""
    shuffled_conversations = [
        conversations[index] for _ in range(epoch_count) for index in rng.permutation(len(conversations))
    ]
    steps: list[Sequence[UserConversation]] = list(
        batched(shuffled_conversations, USER_CONVERSATIONS_PER_STEP, strict=False)
    )
    for _ in range(builtin_step_count):
        steps.insert(rng.integers(len(steps) + 1), ())
    return steps


def _iter_batches(builder: ChatDataBuilder, steps: Sequence[Sequence[UserConversation]]) -> Iterator[list[ChatExample]]:
    trains_encoder = any(
        parameter.requires_grad
        for name, parameter in builder.model.named_parameters()
        if not name.startswith(("llm.", "chat_projector."))
    )
    builtin_count = 1 if builder.model.device.type == "cpu" else GPU_BUILTIN_CONVERSATIONS_PER_STEP
    for conversations in steps:
        if conversations:
            yield [
                builder.build_user_example(conversation, encode=not trains_encoder) for conversation in conversations
            ]
        else:
            yield [builder.sample_builtin_example() for _ in range(builtin_count)]


def _run_steps(
    model: AllmModel,
    processor: AllmProcessor,
    batches: Iterator[list[ChatExample]],
    step_count: int,
    learning_rate: float,
    on_step: Callable[[int, float], None] | None,
) -> list[float]:
    """Optimize the trainable parameters, and return the loss of each step."""
    factors = {"llm": 1.0, "chat_projector": PROJECTOR_LEARNING_RATE_FACTOR}
    named_parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    parameters_by_factor: dict[float, list[Tensor]] = {}
    for name, parameter in named_parameters.items():
        factor = factors.get(name.partition(".")[0], ENCODER_LEARNING_RATE_FACTOR)
        parameters_by_factor.setdefault(factor, []).append(parameter)
    groups = [
        {"params": parameters, "lr": factor * learning_rate} for factor, parameters in parameters_by_factor.items()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    warmup_steps = min(10, step_count // 4)
    schedule = get_linear_schedule_with_warmup(optimizer, warmup_steps, step_count)

    losses = []
    for step, examples in enumerate(track_progress(batches, "Training the chat adapter", step_count)):
        texts = [processor.render_for_training(example.messages) for example in examples]
        inputs = processor.build_chat_inputs(texts, [example.audio for example in examples])
        loss = model.train()(**inputs.to(model.device), skip_logits=True).loss
        if not loss.isfinite():
            raise AllmError(f"The chat loss is {loss.item()} at step {step + 1}. Lower --writer_learning_rate.")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(named_parameters.values(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        model.eval()
        losses.append(loss.item())
        if on_step:
            on_step(step, losses[-1])
    return losses
