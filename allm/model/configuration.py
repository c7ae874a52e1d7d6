"""The audio LLM's transformers config."""

from dataclasses import field
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig


@strict
class AllmConfig(PreTrainedConfig):
    """Everything needed to rebuild `AllmModel` without access to its base models.

    Attributes:
        encoder_family: The encoder's entry-point name.
        encoder_settings: The argument of the encoder's constructor.
        encoder_mode: `frozen`, `weighted`, `finetune` or `lora`.
        encoder_lora: Arguments of `peft.LoraConfig` for the encoder, or None.
        encoder_digest: The digest of a frozen encoder's weights, which is part of the feature cache key.
        frames_per_token: The number of encoder frames that are pooled into one audio token.
        projected: False if the encoder was pretrained to output the LLM's embeddings, so no projection is needed.
        artefact_widths: The size of each group of artefact features. Empty if the model uses none.
        prototypes: The number of kernel centers. 0 disables the kernel ridge regression.
        feature_dropout: The dropout probability on the encoder features and the artefact features.
        auxiliary_weight: The weight of the loss that regresses the score on the kernel ridge score.
        llm_settings: The LLM's config. Empty if the model has a linear head instead of an LLM.
        lora: Arguments of `peft.LoraConfig` for the scoring adapter, or None.
        chat_lora: Arguments of `peft.LoraConfig` for the chat adapter, or None.
        has_chat_projector: Whether the model can take part in conversations.
        has_detector: False if the model was trained without real and fake labels, so that its scores mean nothing.
        generator_names: The classes of the chat projector's generator classifier.
        rationale_version: 1 for the single-feature rationales of format version 1, and 2 for grouped attributions.
        eos_token_id: The end-of-turn token, at which generation stops.
        pad_token_id: The token that pads generated sequences.
        audio_token_id: The ID of the placeholder that the audio tokens replace.
        answer_ids: The token IDs of the tagged `real` and `fake` answers, including the end-of-turn token.
        tie_word_embeddings: Whether the LLM ties its input and output embeddings.
    """

    model_type = "allm"

    encoder_family: str = ""
    encoder_settings: dict[str, Any] = field(default_factory=dict)
    encoder_mode: str = "frozen"
    encoder_lora: dict[str, Any] | None = None
    encoder_digest: str | None = None
    frames_per_token: float = 1.0
    projected: bool = True
    artefact_widths: list[int] = field(default_factory=list)
    prototypes: int = 0
    feature_dropout: float | int = 0.0
    auxiliary_weight: float | int = 0.0

    llm_settings: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    chat_lora: dict[str, Any] | None = None
    has_chat_projector: bool = False
    has_detector: bool = True
    generator_names: list[str] = field(default_factory=list)
    rationale_version: int = 1

    audio_token_id: int = -1
    answer_ids: dict[str, list[int]] = field(default_factory=dict)
    tie_word_embeddings: bool = False
    eos_token_id: int | None = None
    pad_token_id: int | None = None

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """Return the LLM's config, with a vocabulary that includes the audio placeholder. `generate` reads it."""
        if not (decoder and self.has_chat_projector):
            return self
        text_config = AutoConfig.for_model(**self.llm_settings)
        text_config.vocab_size = max(text_config.vocab_size, self.audio_token_id + 1)
        return text_config
