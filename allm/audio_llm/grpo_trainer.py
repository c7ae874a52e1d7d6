"""Group relative policy optimization (Shao et al., 2024) of the chat adapter, on transformers' `Trainer`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, PrinterCallback, ProgressCallback, Trainer

from allm.audio_llm.grpo_data import Prompt
from allm.errors import AllmError
from allm.model.conversation import IGNORE_INDEX
from allm.model.modeling import CHAT_ADAPTER, AllmModel
from allm.model.processing import AllmProcessor
from allm.nn.lora import copy_with_merged_lora
from allm.utils.logging import logger

ADVANTAGE_EPSILON = 1e-4


@dataclass(frozen=True)
class Completion:
    """A sampled reply to `prompt`. `is_finished` is false if the token limit truncated it."""

    prompt: Prompt
    text: str
    is_finished: bool


type RewardFunction = Callable[[Completion], float]


def compute_advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardize the rewards of one prompt's completions. Equal rewards give exactly 0."""
    if np.ptp(rewards) == 0:
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + ADVANTAGE_EPSILON)


class AudioGRPOTrainer(Trainer):
    """Samples a group of replies to one `Prompt` per batch, and raises the probability of those with higher rewards.

    Each group is used for one update, so the probability ratio is 1 and needs no clipping. There is no KL penalty. Set
    the number of prompts per update with `gradient_accumulation_steps`.

    Args:
        processor: The model's processor.
        reward_weights: The weight of each reward function. Their weighted sum is optimized.
        num_generations: The number of replies in a group.
        max_new_tokens: The maximum length of a reply.
        **kwargs: The arguments of `transformers.Trainer`. `model` must have unmerged adapters, and
            `args.per_device_train_batch_size` must be 1.
    """

    model: AllmModel

    def __init__(
        self,
        *,
        processor: AllmProcessor,
        reward_weights: Mapping[RewardFunction, float],
        num_generations: int,
        max_new_tokens: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_collator=_collate_prompt, **kwargs)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.processor = processor
        self.reward_weights = reward_weights
        self.num_generations = num_generations
        self.max_new_tokens = max_new_tokens
        self._unlogged_rewards: dict[str, list[float]] = defaultdict(list)

    def compute_loss(self, model: AllmModel, inputs: dict[str, Prompt], *args: Any, **kwargs: Any) -> Tensor:
        """Return the mean over the group of each reply's advantage times its negative log-probability."""
        prompt = inputs["prompt"]
        text = self.processor.apply_chat_template(prompt.messages, add_generation_prompt=True)
        prompt_inputs = self.processor.build_chat_inputs([text], [prompt.encoder_features]).to(self.args.device)
        replies = self.sample_replies(prompt_inputs)
        advantages = compute_advantages(self.compute_rewards(prompt, replies))

        # A trained model repeats replies, and often earns one reward for a whole group. Neither needs a forward pass.
        weights_by_reply: dict[tuple[int, ...], float] = defaultdict(float)
        for reply, advantage in zip(replies, advantages.tolist(), strict=True):
            if advantage:
                weights_by_reply[reply] += advantage / len(replies)
        if not weights_by_reply:
            return torch.zeros((), device=self.args.device, requires_grad=True)
        token_losses = model(**_append_replies(prompt_inputs, list(weights_by_reply)), skip_logits=True).token_losses
        loss = token_losses.sum(dim=1) @ token_losses.new_tensor(list(weights_by_reply.values()))
        if not loss.isfinite():
            raise AllmError(f"The loss is {loss.item()} at step {self.state.global_step + 1}. Lower --learning_rate.")
        return loss

    @torch.no_grad()
    def sample_replies(self, prompt_inputs: BatchFeature) -> list[tuple[int, ...]]:
        """Return the token IDs of `num_generations` replies, each with its end token unless it was truncated."""
        policy = copy_with_merged_lora(self.model.eval(), CHAT_ADAPTER)  # separate adapter layers slow every token
        policy.merged_adapter = CHAT_ADAPTER
        prompt_ids = prompt_inputs["input_ids"]
        # The group shares one pass over the prompt. `generate` needs the last token to be outside the cache.
        prefix_inputs = {**prompt_inputs, "input_ids": prompt_ids[:, :-1], "attention_mask": None}
        cache = policy(**prefix_inputs, use_cache=True, logits_to_keep=1).cache
        cache.batch_repeat_interleave(self.num_generations)
        input_ids = prompt_ids.expand(self.num_generations, -1)
        sequences = policy.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            cache=cache,
            max_new_tokens=self.max_new_tokens,
            # The gradient is unbiased only for samples from the unmodified distribution.
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
        )
        self.model.train()
        eos_token_id = self.model.config.eos_token_id
        rows = sequences[:, prompt_ids.shape[1] :].tolist()
        return [tuple(row[: row.index(eos_token_id) + 1] if eos_token_id in row else row) for row in rows]

    def compute_rewards(self, prompt: Prompt, replies: Sequence[tuple[int, ...]]) -> np.ndarray:
        """Return the weighted sum of the rewards of each reply.

        Raises:
            AllmError: If a reward function returns anything but a finite number.
        """
        texts = self.processor.tokenizer.batch_decode([list(reply) for reply in replies], skip_special_tokens=True)
        completions = [
            Completion(prompt, text, reply[-1] == self.model.config.eos_token_id)
            for text, reply in zip(texts, replies, strict=True)
        ]
        total_rewards = np.zeros(len(completions))
        for reward_function, weight in self.reward_weights.items():
            name = getattr(reward_function, "__name__", repr(reward_function))
            rewards = np.array([reward_function(completion) for completion in completions], float)
            if not np.isfinite(rewards).all():
                raise AllmError(f"{name} must return a finite number, and did not for row {prompt.row['id']}.")
            self._unlogged_rewards[name].append(float(rewards.mean()))
            total_rewards += weight * rewards
        return total_rewards

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Add the mean of each reward since the previous entry to `logs`, and print them."""
        mean_rewards = {name: fmean(rewards) for name, rewards in self._unlogged_rewards.items()}
        self._unlogged_rewards.clear()
        if mean_rewards:
            summary = ", ".join(f"{name} {reward:.2f}" for name, reward in mean_rewards.items())
            logger.info("step %d/%d: %s", self.state.global_step, self.state.max_steps, summary)
        super().log(logs | mean_rewards, *args, **kwargs)


def _collate_prompt(prompts: Sequence[Prompt]) -> dict[str, Prompt]:
    (prompt,) = prompts
    return {"prompt": prompt}


def _append_replies(prompt_inputs: BatchFeature, replies: Sequence[tuple[int, ...]]) -> dict[str, Tensor]:
    """Return one row for each reply, with labels on its tokens. The sampled IDs are used, not their re-encoded text."""
    (prompt_ids,) = prompt_inputs["input_ids"]
    reply_rows = [prompt_ids.new_tensor(reply) for reply in replies]
    rows = [torch.cat([prompt_ids, reply_ids]) for reply_ids in reply_rows]
    label_rows = [torch.cat([torch.full_like(prompt_ids, IGNORE_INDEX), reply_ids]) for reply_ids in reply_rows]
    return {
        **{name: value.expand(len(rows), *value.shape[1:]) for name, value in prompt_inputs.items()},
        "input_ids": pad_sequence(rows, batch_first=True, padding_side="left"),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left"),
        "labels": pad_sequence(label_rows, batch_first=True, padding_value=IGNORE_INDEX, padding_side="left"),
    }
