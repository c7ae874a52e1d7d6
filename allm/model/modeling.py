"""The audio LLM: an audio encoder, a projector and a chat LLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, huber_loss
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, Cache, GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from allm.audio.hum_removal import remove_hum
from allm.encoders import Encoder
from allm.encoders.registry import build_encoder
from allm.errors import AllmError
from allm.model.chat import get_common_prefix_length
from allm.model.chat_projector import ChatProjector
from allm.model.configuration import AllmConfig
from allm.model.conversation import IGNORE_INDEX, compute_token_losses, embed_conversations, extend_logits
from allm.model.frame_pooling import pool_frames
from allm.model.kernel_ridge import LOG_ODDS_SCALE
from allm.model.projector import Projector
from allm.nn.lora import DEFAULT_ADAPTER, activate_adapter, add_lora, merge_lora, save_peft_adapter
from allm.nn.packing import PACKED_ATTENTION_IMPLEMENTATION, run_packed_forward
from allm.nn.prepacked_linear import prepack_linear_layers
from allm.utils.devices import autocast

SCORING_ADAPTER = DEFAULT_ADAPTER
CHAT_ADAPTER = "chat"
ADD_CHAT_HINT = "To add one, run: allm train --init_from MODEL --chat_only true --data DATA --output_dir NEW_MODEL"


@dataclass
class AllmOutput(ModelOutput):
    """The output of `AllmModel`.

    Attributes:
        loss: The training loss, if `labels` was given.
        scores: Uncalibrated float32 scores of shape (num_clips,): the logit of `real` minus the logit of `fake`.
        logits: For a conversation, the next-token logits, of shape (batch, length, vocab_size).
        cache: For a conversation, the key-value cache.
        token_losses: With `skip_logits`, the (batch, length) cross-entropy of each labeled token.
    """

    loss: Tensor | None = None
    scores: Tensor | None = None
    logits: Tensor | None = None
    cache: Cache | None = None
    token_losses: Tensor | None = None


class AllmModel(PreTrainedModel, GenerationMixin):
    """Scores audio and generates text about it, from the inputs that `AllmProcessor` builds.

    Scoring and conversation share the encoder and the base LLM. Each has its own projector and LoRA adapter, so
    training one does not change the other. Without an LLM, the scoring projector acts as a linear head.

    The dtype that the model is built or loaded with applies to the LLM's base weights and to matrix products.
    Trainable parameters, the residual stream and the answer logits are always float32.

    Args:
        config: The architecture.
        encoder: A pretrained encoder. By default, an untrained one is built from `config`.
        llm: A pretrained causal language model. By default, an untrained one is built from `config`.
    """

    config_class = AllmConfig
    base_model_prefix = "allm"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    merged_adapter: str | None = None  # once an adapter is merged, the other one is unavailable
    inference_only = False  # set by `optimize_for_inference`
    _supports_sdpa = True
    _keep_in_fp32_modules_strict: ClassVar[list[str]] = [
        "encoder",
        "layer_weights",
        "projector",
        "chat_projector",
        "lora_A",
        "lora_B",
    ]

    def __init__(self, config: AllmConfig, encoder: Encoder | None = None, llm: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.encoder = encoder or build_encoder(config.encoder_family, config.encoder_settings)
        # Save every buffer, because `from_pretrained` leaves non-persistent buffers uninitialized.
        for module in self.encoder.modules():
            module._non_persistent_buffers_set.clear()
        if llm is None and config.llm_settings:
            llm = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config.llm_settings),
                attn_implementation=PACKED_ATTENTION_IMPLEMENTATION,
                trust_remote_code=False,
            )
        self.llm = cast(PreTrainedModel, llm)  # None for a linear head
        is_weighted = config.encoder_mode == "weighted"
        self.layer_weights = nn.Parameter(torch.zeros(self.encoder.num_layer_weights)) if is_weighted else None
        llm_hidden_size = llm.get_input_embeddings().embedding_dim if llm else 1
        self.projector = Projector(config, self.encoder.width, llm_hidden_size)
        if config.lora:
            add_lora(self.llm, config.lora, SCORING_ADAPTER)
        if config.chat_lora:
            add_lora(self.llm, config.chat_lora, CHAT_ADAPTER)
        if config.encoder_lora:
            add_lora(self.encoder, config.encoder_lora)
        self.chat_projector = self._build_chat_projector() if config.has_chat_projector else None
        self.compute_dtype = config.dtype or torch.float32
        self.post_init()

    def init_weights(self) -> None:
        """Do nothing: every submodule is either pretrained or initialized by its own constructor."""

    def get_input_embeddings(self) -> nn.Module:
        """Return the LLM's token embeddings, or the linear head if there is no LLM."""
        return self.llm.get_input_embeddings() if self.llm else self.projector.linear

    def add_chat_adapter(self, lora_config: dict[str, Any]) -> None:
        """Add an untrained chat projector and chat adapter. `lora_config` holds `peft.LoraConfig` arguments."""
        add_lora(self.llm, lora_config, CHAT_ADAPTER)
        self.config.chat_lora = lora_config
        self.config.has_chat_projector = True
        self.chat_projector = self._build_chat_projector().to(self.device)
        for config in (self.config, self.generation_config):
            config.eos_token_id = config.pad_token_id = self.config.answer_ids["real"][-1]

    def remove_adapters(self, merged_adapter: str = "") -> None:
        """Remove the LLM's adapters and the chat projector. `merged_adapter` is merged into the base weights first."""
        merge_lora(self.llm, merged_adapter)
        self.chat_projector = None
        self.config.lora = self.config.chat_lora = None
        self.config.has_chat_projector = False
        self.config.generator_names = []

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Save the model as transformers does, and each of the LLM's adapters under `adapters/` in peft's format.

        Raises:
            AllmError: If an adapter has been merged for inference.
        """
        if self.inference_only or self.merged_adapter:
            raise AllmError(
                "This model was optimized for inference, so save_pretrained cannot save it. Use the detector's `save`."
            )
        super().save_pretrained(save_directory, *args, **kwargs)
        adapters = {"scoring": (SCORING_ADAPTER, self.config.lora), "chat": (CHAT_ADAPTER, self.config.chat_lora)}
        for name, (adapter, lora_config) in adapters.items():
            if lora_config:
                save_peft_adapter(self.llm, adapter, lora_config, Path(save_directory, "adapters", name))

    def freeze_parameters(self, adapter: str = SCORING_ADAPTER) -> None:
        """Enable gradients only for `adapter` ("default" for scoring, or "chat") and its projector.

        The encoder trains as `config.encoder_mode` says, together with scoring. In a model without a detector, it
        trains together with the chat adapter.
        """
        self.requires_grad_(False)
        projector = self.chat_projector if adapter == CHAT_ADAPTER else self.projector
        if projector:
            projector.requires_grad_(True)
        trains_encoder = adapter == SCORING_ADAPTER or not self.config.has_detector
        if trains_encoder and self.config.encoder_mode == "finetune":
            self.encoder.unfreeze()
        for name, parameter in self.named_parameters():
            if name.startswith("llm."):
                parameter.requires_grad_("lora_" in name and f".{adapter}." in name)
            elif name == "layer_weights" or ("lora_" in name and self.config.encoder_mode == "lora"):
                parameter.requires_grad_(trains_encoder)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. The encoder stays in evaluation mode unless it is fine-tuned."""
        super().train(mode)
        self.encoder.train(mode and self.config.encoder_mode == "finetune")
        return self

    def optimize_for_inference(self, adapter: str = SCORING_ADAPTER) -> Self:
        """Merge `adapter`, discard the other, and cast and prepack the weights. This cannot be undone."""
        if self.llm:
            merge_lora(self.llm, adapter)
            prepack_linear_layers(self.llm.base_model)
        merge_lora(self.encoder)
        self.encoder.optimize_for_inference(self.compute_dtype)
        self.merged_adapter = self.merged_adapter or adapter
        self.inference_only = True
        return self.eval().requires_grad_(False)

    def forward(
        self,
        audio: Tensor | None = None,
        audio_lengths: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        artefacts: Tensor | None = None,
        labels: Tensor | None = None,
        folds: Tensor | None = None,
        input_values: Tensor | None = None,
        input_values_mask: Tensor | None = None,
        input_features: Tensor | None = None,
        input_features_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        skip_logits: bool = False,
        return_dict: bool = True,
    ) -> AllmOutput:
        """Score clips if `audio` is given, and otherwise run the LLM on conversations.

        Args:
            audio: For scoring: padded 16 kHz waveforms of shape (num_clips, num_samples), or padded `encode_audio`
                features of shape (num_clips, num_tokens, feature_dim).
            audio_lengths: The unpadded length of each clip in `audio`.
            input_ids: Left-padded prompts or conversations. None if the model has no LLM.
            attention_mask: The padding mask of `input_ids`.
            artefacts: For scoring: artefact features of shape (num_clips, num_artefacts), if the model uses them.
            labels: For scoring, 1 for real and 0 for fake. For conversations, the token IDs, with -100 at positions
                without loss. If given, the output includes the loss.
            folds: For scoring training clips: the kernel ridge fold of each.
            input_values: For conversations: right-padded 16 kHz waveforms of shape (batch, num_samples).
            input_values_mask: The padding mask of `input_values`.
            input_features: Right-padded `encode_audio` features, in place of `input_values`.
            input_features_mask: The padding mask of `input_features`.
            position_ids: As in transformers.
            cache: As in transformers.
            use_cache: As in transformers.
            logits_to_keep: As in transformers.
            skip_logits: For conversations with `labels`: return `token_losses` instead of `logits`, which is faster.
            return_dict: Ignored: the output is always an `AllmOutput`.
        """
        if audio is not None:
            assert audio_lengths is not None
            return self._score_clips(audio, audio_lengths, input_ids, attention_mask, artefacts, labels, folds)

        assert input_ids is not None
        if cache is None or not cache.get_seq_length():
            self._activate_adapter(CHAT_ADAPTER)
        audio_tokens = self._project_chat_audio(input_values, input_values_mask, input_features, input_features_mask)
        audio_token_id = self.config.audio_token_id
        embeddings = embed_conversations(self.llm, input_ids, audio_token_id, audio_tokens)
        with autocast(self.device, self.compute_dtype):
            if skip_logits:
                assert labels is not None and attention_mask is not None
                losses = compute_token_losses(self.llm, embeddings, input_ids, attention_mask, labels, audio_token_id)
                return AllmOutput(loss=losses.sum() / (labels != IGNORE_INDEX).sum(), token_losses=losses)
            output = self.llm(
                inputs_embeds=embeddings,
                attention_mask=attention_mask,
                position_ids=position_ids,
                cache=cache,
                use_cache=bool(use_cache),
                labels=labels,
                logits_to_keep=logits_to_keep,
            )
        return AllmOutput(loss=output.loss, logits=extend_logits(output.logits, audio_token_id + 1), cache=output.cache)

    def _build_chat_projector(self) -> ChatProjector:
        llm_hidden_size = self.llm.get_input_embeddings().embedding_dim if self.config.projected else None
        return ChatProjector(len(self.projector.centre), llm_hidden_size, len(self.config.generator_names))

    def _activate_adapter(self, adapter: str) -> None:
        if adapter == CHAT_ADAPTER and self.chat_projector is None:
            raise AllmError(f"This model has no chat adapter. {ADD_CHAT_HINT}")
        if self.merged_adapter not in (None, adapter):
            raise AllmError(
                f"This model has its {self.merged_adapter!r} adapter merged for inference, so it cannot use "
                f"{adapter!r}. Load it with transformers' AutoModel."
            )
        if not self.merged_adapter and self.config.chat_lora:
            activate_adapter(self.llm, adapter)

    def _project_chat_audio(
        self,
        waveforms: Tensor | None,
        waveform_mask: Tensor | None,
        features: Tensor | None,
        feature_mask: Tensor | None,
    ) -> list[Tensor] | None:
        """Return the audio tokens of each conversation, or None if there is no audio input."""
        if waveforms is not None and waveform_mask is not None:
            clip_features = self.encode_audio(remove_padding(waveforms, waveform_mask.sum(dim=1)))
        elif features is not None and feature_mask is not None:
            clip_features = remove_padding(features, feature_mask.sum(dim=1))
        else:
            return None
        assert self.chat_projector is not None
        with autocast(self.device, torch.float32):
            return [self.chat_projector(clip) for clip in clip_features]

    def _score_clips(
        self,
        audio: Tensor,
        audio_lengths: Tensor,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        artefacts: Tensor | None,
        labels: Tensor | None,
        folds: Tensor | None,
    ) -> AllmOutput:
        audio_tokens, kernel_ridge_scores = self.project_audio(
            audio, audio_lengths, artefacts, folds, batch_invariant=self.inference_only
        )
        scores, loss = self.compute_scores_and_loss(input_ids, attention_mask, audio_tokens, labels)
        if self.training and loss is not None and kernel_ridge_scores is not None:
            # Trained on labels alone, the score becomes a noisy step function and loses the ranking within each class.
            auxiliary_loss = huber_loss(scores, LOG_ODDS_SCALE * kernel_ridge_scores.detach())
            loss = loss + self.config.auxiliary_weight * auxiliary_loss
        return AllmOutput(loss=loss, scores=scores)

    def encode_audio(self, waveforms: list[Tensor]) -> list[Tensor]:
        """Return the (num_tokens, feature_dim) features of each waveform: the projector's input, which is cacheable."""
        if self.config.artefact_widths:  # artefact features are extracted after hum removal, so match that input
            waveforms = [
                torch.from_numpy(remove_hum(waveform.cpu().numpy())).to(waveform.device) for waveform in waveforms
            ]
        # `parametrize.cached` computes weight normalization once per batch instead of once per clip.
        with autocast(self.device, self.compute_dtype), parametrize.cached():
            layer_weights = None if self.layer_weights is None else self.layer_weights.softmax(dim=0)
            encoder_outputs = self.encoder(waveforms, layer_weights)
        return [pool_frames(frames, self.config.frames_per_token) for frames in encoder_outputs]

    def project_audio(
        self,
        audio: Tensor,
        audio_lengths: Tensor,
        artefacts: Tensor | None,
        folds: Tensor | None = None,
        batch_invariant: bool = False,
    ) -> tuple[list[Tensor], Tensor | None]:
        """Convert audio to tokens in the LLM's embedding space. See `forward` for the inputs.

        If `batch_invariant` is true, a bfloat16 model on CPU projects each clip separately: batching changes the last
        bit of the float32 result, which bfloat16 then amplifies.

        Returns:
            The (num_tokens, llm_hidden_size) audio tokens of each clip, and the kernel ridge scores. The scores are
            None if the model has no kernel ridge regression, or if the clips were projected separately.
        """
        clips = remove_padding(audio, audio_lengths)
        encoder_features = self.encode_audio(clips) if audio.ndim == 2 else clips
        with autocast(self.device, torch.float32):
            if not (batch_invariant and audio.is_cpu and self.compute_dtype == torch.bfloat16):
                return self.projector(encoder_features, artefacts, folds)
            audio_tokens = []
            for index, features in enumerate(encoder_features):
                clip_artefacts = None if artefacts is None else artefacts[index : index + 1]
                clip_tokens, _ = self.projector([features], clip_artefacts)
                audio_tokens.extend(clip_tokens)
            return audio_tokens, None

    def compute_scores_and_loss(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        audio_tokens: list[Tensor],
        labels: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Run the LLM on prompts that contain `audio_tokens`. See `forward` for the other inputs.

        Returns:
            The scores, and the loss if `labels` is given: the cross-entropy summed over the answer tokens and averaged
            over clips, or the binary cross-entropy for a linear head.
        """
        if not self.llm:
            scores = torch.stack([tokens.mean() for tokens in audio_tokens])
            loss = None if labels is None else binary_cross_entropy_with_logits(scores, labels.float())
            return scores, loss

        assert input_ids is not None and attention_mask is not None
        self._activate_adapter(SCORING_ADAPTER)
        real_ids = self.config.answer_ids["real"]
        fake_ids = self.config.answer_ids["fake"]
        verdict_index = get_common_prefix_length(real_ids, fake_ids)  # both answers start with "<answer>"
        verdict_ids = [real_ids[verdict_index], fake_ids[verdict_index]]
        if labels is None:
            suffixes = [real_ids[:verdict_index]] * len(input_ids)
            hidden_states = self._run_llm(input_ids, attention_mask, audio_tokens, suffixes, num_output_positions=1)
            return self._compute_scores(hidden_states[:, 0], verdict_ids), None

        answers = [real_ids if label else fake_ids for label in labels.tolist()]
        suffixes = [answer[:-1] for answer in answers]
        hidden_states = self._run_llm(input_ids, attention_mask, audio_tokens, suffixes, max(map(len, answers)))
        answer_states = [states[-len(answer) :] for states, answer in zip(hidden_states, answers, strict=True)]
        with autocast(self.device, self.compute_dtype):
            logits = self.llm.get_output_embeddings()(torch.cat(answer_states))
        with autocast(self.device, torch.float32):
            verdict_states = torch.stack([states[verdict_index] for states in answer_states])
            scores = self._compute_scores(verdict_states, verdict_ids)
            targets = torch.tensor(list(chain.from_iterable(answers)), device=self.device)
            loss = cross_entropy(logits.float(), targets, reduction="sum") / len(answers)
        return scores, loss

    def _compute_scores(self, hidden_states: Tensor, verdict_ids: list[int]) -> Tensor:
        """Return the float32 logit of `verdict_ids[0]` minus that of `verdict_ids[1]`, without the full head."""
        head = self.llm.get_output_embeddings()
        with autocast(self.device, torch.float32):
            bias = None if head.bias is None else head.bias[verdict_ids].float()
            logits = nn.functional.linear(hidden_states.float(), head.weight[verdict_ids].float(), bias)
        return logits[:, 0] - logits[:, 1]

    def _run_llm(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        audio_tokens: list[Tensor],
        suffixes: list[list[int]],
        num_output_positions: int,
    ) -> Tensor:
        """Append `suffixes` to the prompts and return the hidden states of their last `num_output_positions` tokens."""
        prefixes = []  # the token IDs before the audio
        text_ids = []
        for padded_ids, mask, suffix in zip(input_ids.cpu(), attention_mask.cpu(), suffixes, strict=True):
            token_ids = padded_ids[mask.bool()].tolist()
            audio_index = token_ids.index(self.config.audio_token_id)
            prefixes.append(token_ids[:audio_index])
            text_ids.append(token_ids[:audio_index] + token_ids[audio_index + 1 :] + suffix)
        prefix_lengths = [len(prefix) for prefix in prefixes]
        prompts = self._embed_prompts(text_ids, prefix_lengths, audio_tokens)

        shared_prefix_lengths = [get_common_prefix_length(prefixes[0], prefix) for prefix in prefixes]
        # Without LoRA, the text before the audio depends on no trainable parameter.
        constant_prefix_lengths = prefix_lengths if torch.is_grad_enabled() and not self.config.lora else None
        with autocast(self.device, self.compute_dtype):
            return run_packed_forward(
                self.llm.base_model, prompts, shared_prefix_lengths, num_output_positions, constant_prefix_lengths
            )

    def _embed_prompts(
        self, text_ids: Sequence[list[int]], audio_indices: Sequence[int], audio_tokens: Sequence[Tensor]
    ) -> list[Tensor]:
        """Embed each prompt's text, and insert its audio tokens at the given index."""
        flat_ids = torch.tensor(list(chain.from_iterable(text_ids)), device=self.device)
        flat_embeddings = self.get_input_embeddings()(flat_ids).float()
        text_embeddings = flat_embeddings.split([len(token_ids) for token_ids in text_ids])
        return [
            torch.cat([embeddings[:index], tokens, embeddings[index:]])
            for embeddings, index, tokens in zip(text_embeddings, audio_indices, audio_tokens, strict=True)
        ]


def remove_padding(audio: Tensor, audio_lengths: Tensor) -> list[Tensor]:
    """Split a right-padded batch into clips of the given lengths."""
    return [clip[:length] for clip, length in zip(audio, audio_lengths.tolist(), strict=True)]
