"""The reader of `writer.safetensors`: a LoRA adapter that generates one sentence template for each statement."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedTokenizerBase

from allm.explain.format1.statements import Statement
from allm.explain.format1.validation import is_faithful, is_token_allowed
from allm.model.modeling import AllmModel
from allm.nn.weight_sharing import copy_with_replacements
from allm.utils.devices import autocast
from allm.utils.error_handling import wrap_errors

ADAPTER_FILE_NAME = "writer.safetensors"
MAX_SENTENCE_TOKENS = 96
TOP_K = 6  # one more than the number of tokens that `is_token_allowed` can reject


class Sentence(NamedTuple):
    """A sentence, and whether the adapter generated it."""

    text: str
    by_llm: bool


class LoraLinear(nn.Module):
    """A low-rank update of any linear layer, including a prepacked one, which peft cannot wrap."""

    def __init__(self, layer: nn.Module, lora_a: Tensor, lora_b: Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.lora_a = lora_a
        self.lora_b = lora_b

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Apply the layer and its update."""
        return self.layer(hidden_states) + linear(linear(hidden_states, self.lora_a), self.lora_b)


class RationaleGenerator:
    """Generates sentences with a weight-sharing copy of the LLM.

    Args:
        model: The audio LLM. It is not modified.
        tokenizer: The LLM's tokenizer.
        weights: `NAME.down` and `NAME.up` for each adapted layer, the adapter's vocabulary `tokens`, and their `head`.
    """

    def __init__(self, model: AllmModel, tokenizer: PreTrainedTokenizerBase, weights: dict[str, Tensor]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.head = weights["head"]
        self.vocabulary: list[int] = weights["tokens"].tolist()
        self.token_texts = {token_id: tokenizer.decode([token_id]) for token_id in self.vocabulary}

        def get_replacement(name: str, layer: nn.Module) -> nn.Module | None:
            if f"{name}.up" not in weights:
                return None
            lora_a, lora_b = (weights[f"{name}.{suffix}"].to(model.compute_dtype) for suffix in ("down", "up"))
            return LoraLinear(layer, lora_a, lora_b)

        self.decoder = copy_with_replacements(model.llm.base_model, get_replacement)

    @classmethod
    def load(cls, model: AllmModel, tokenizer: PreTrainedTokenizerBase, directory: Path) -> Self | None:
        """Load the adapter in `directory`, or return None if there is none."""
        path = directory / ADAPTER_FILE_NAME
        if not path.exists():
            return None
        with wrap_errors(f"{path} is corrupt", "Copy the model again.", Exception):
            return cls(model, tokenizer, load_file(path, str(model.device), backend="pread"))

    def generate_sentences(self, statements: Sequence[Statement]) -> list[Sentence]:
        """Generate one sentence per statement, with the fallback sentence for any that fails validation."""
        sentences = []
        for statement, template in zip(statements, self._generate_templates(statements), strict=True):
            is_valid = is_faithful(statement, template)
            sentences.append(
                Sentence(statement.fill_slots(template), True) if is_valid else render_fallback_sentence(statement)
            )
        return sentences

    @torch.no_grad()
    def _generate_templates(self, statements: Sequence[Statement]) -> list[str]:
        """Decode greedily under `is_token_allowed`. A template is empty if it exceeds `MAX_SENTENCE_TOKENS`."""
        eos_token_id = self.tokenizer.eos_token_id
        prompts = [
            self._embed_tokens(self.tokenizer.encode(item.prompt, add_special_tokens=False)) for item in statements
        ]
        embeddings = pad_sequence(prompts, batch_first=True, padding_side="left")
        masks = [prompt.new_ones(len(prompt), dtype=torch.long) for prompt in prompts]
        attention_mask = pad_sequence(masks, batch_first=True, padding_side="left")
        cache = DynamicCache(config=self.decoder.config)
        outputs: list[list[int]] = [[] for _ in statements]
        active_rows = list(range(len(statements)))
        for _ in range(MAX_SENTENCE_TOKENS):
            all_candidates = self._predict_candidates(embeddings, attention_mask, cache)
            for row, candidates in zip(active_rows, all_candidates, strict=True):
                outputs[row].append(self._select_token(statements[row], outputs[row], candidates))
            unfinished = [index for index, row in enumerate(active_rows) if outputs[row][-1] != eos_token_id]
            if not unfinished:
                break
            if len(unfinished) < len(active_rows):
                cache.batch_select_indices(torch.tensor(unfinished, device=self.model.device))
            active_rows = [active_rows[index] for index in unfinished]
            attention_mask = pad(attention_mask[unfinished], (0, 1), value=1)
            embeddings = self._embed_tokens([outputs[row][-1] for row in active_rows])[:, None]
        return [self.tokenizer.decode(ids[:-1]).strip() if ids[-1] == eos_token_id else "" for ids in outputs]

    def _predict_candidates(self, embeddings: Tensor, attention_mask: Tensor, cache: DynamicCache) -> list[list[int]]:
        """Return the vocabulary indices of each row's `TOP_K` most likely next tokens."""
        position_ids = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)[:, -embeddings.shape[1] :]
        with autocast(self.model.device, self.model.compute_dtype):
            hidden_states = self.decoder(
                inputs_embeds=embeddings.to(self.model.compute_dtype),
                attention_mask=attention_mask,
                position_ids=position_ids,
                cache=cache,
                use_cache=True,
            ).last_hidden_state
        return linear(hidden_states[:, -1].float(), self.head).topk(TOP_K).indices.tolist()

    def _select_token(self, statement: Statement, previous_ids: list[int], candidates: list[int]) -> int:
        prefix = "".join(self.token_texts[token_id] for token_id in previous_ids)
        token_ids = (self.vocabulary[index] for index in candidates)
        return next(
            token_id for token_id in token_ids if is_token_allowed(statement, prefix, self.token_texts[token_id])
        )

    def _embed_tokens(self, token_ids: list[int]) -> Tensor:
        return self.model.get_input_embeddings()(torch.tensor(token_ids, device=self.model.device)).float()


def render_fallback_sentence(statement: Statement) -> Sentence:
    """Render `statement` from its default template."""
    return Sentence(statement.fill_slots(statement.default_template), False)
