"""The audio LLM's training options."""

from dataclasses import dataclass
from typing import Any, Literal

from allm.options import (
    Dtype,
    WindowOptions,
    cache_option,
    dtype_option,
    option,
    parse_layer_counts,
    to_list,
    validate_option,
)

# With --init_from, the architecture and LoRA options cannot change. The inherited ones can, but default to the model's.
ARCHITECTURE_OPTIONS = (
    "encoder",
    "encoder_layers",
    "codebooks",
    "pad_whisper",
    "audio_tokens_per_second",
    "standardise",
    "artefacts",
    "feature_dropout",
    "prototypes",
    "auxiliary_weight",
    "llm",
)
LORA_OPTIONS = ("lora_rank", "lora_alpha", "lora_dropout")
INHERITED_OPTIONS = ("encoder_mode", "grounding", "compact_features", "prompt", "window_seconds", "max_seconds")

MAX_KERNEL_CENTERS = 8192  # fitting needs 56 bytes per pair of centers

# Estimates that bound the size of a batch.
ENCODER_FRAMES_PER_SECOND = 50
PADDED_WHISPER_SECONDS = 30
MAX_CPU_BATCH_TOKENS = 1024  # on CPU, a larger batch uses more memory and is no faster
MAX_GPU_BATCH_TOKENS = 16_384


@dataclass
class AudioLLMOptions(WindowOptions):
    """The options of `--detector allm`. Each field is a flag, a config key and a key of `detector.json`."""

    writer_steps: int = option(
        40,
        "Training steps of the chat adapter on the built-in tasks, at most --max_steps. With 0 and no conversations in "
        "the data, the model has no chat adapter and its rationales are templates.",
    )
    writer_learning_rate: float = option(1e-3, "The learning rate of the chat adapter.")
    chat_epochs: int = option(3, "Epochs over the conversations in the training data.")
    use_rationales: bool = option(
        False, "Train the chat adapter on the data's `rationale` column. A shared model can repeat its text."
    )
    chat_only: bool = option(False, "With --init_from: train only the chat adapter, and keep the model's scores.")

    encoder: list[str] = option(
        ["facebook/wav2vec2-base-960h"], "One or more audio encoders: Hub ids or directories.", path=True
    )
    encoder_mode: Literal["frozen", "weighted", "finetune", "lora"] = option(
        "frozen", "Freeze the encoder, learn a weighted sum of its layers, fine-tune it, or train a LoRA adapter on it."
    )
    encoder_layers: list[str] = option(
        ["3"], "Keep at most the first N layers, or `all`. One value for all encoders, or one per encoder."
    )
    codebooks: int = option(4, "For DAC and SpeechTokenizer: the number of codebooks to sum.")
    pad_whisper: bool = option(False, "Pad Whisper's input to 30 s, as in its pretraining.")
    audio_tokens_per_second: float = option(
        1.0, "Below the encoder's frame rate (50), each token is the mean and standard deviation of its frames."
    )
    standardise: bool = option(
        True, "Normalize the encoder's output with its mean and standard deviation on the training data."
    )
    artefacts: bool = option(True, "Concatenate vocoder artefact features to every audio token.")
    feature_dropout: float = option(0.3, "The dropout probability on the encoder's output and the artefact features.")
    prototypes: int = option(
        4096,
        "The maximum number of centers of the kernel ridge regression whose score the LLM receives; 0 disables it.",
    )
    auxiliary_weight: float = option(
        1.0, "The weight of the loss that regresses the answer's logit on the kernel ridge score."
    )

    llm: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "The chat LLM, as a Hub id or a directory; or none, for a linear head.",
        path=True,
    )
    llm_mode: Literal["frozen", "lora"] = option("lora", "Freeze the LLM, or train a LoRA adapter on it.")
    lora_rank: int = option(16, "The LoRA rank. Every linear layer except the head is adapted.")
    lora_alpha: int = option(32, "The LoRA alpha.")
    lora_dropout: float = option(0.0, "The dropout probability on the LoRA input.")

    grounding: Literal["none", "compact", "full"] = option("compact", "How openSMILE features appear in the prompt.")
    compact_features: int = option(3, "The maximum number of features that compact grounding lists.")
    prompt: str = option("default", "`default`, `paper`, or a YAML file like prompts/default.yaml.", path=True)

    encoder_learning_rate: float | None = option(
        None, "The learning rate of the encoder. Default: learning_rate / 20, or / 5 for LoRA."
    )
    llm_learning_rate: float | None = option(None, "The learning rate of LoRA. Default: learning_rate / 5.")
    dtype: Dtype = dtype_option()
    cache_dir: str | None = cache_option()
    init_from: str | None = option(None, "Initialize the architecture and the weights from this model.", path=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_option(self.writer_steps >= 0, "writer_steps must be 0 or more")
        validate_option(self.writer_learning_rate > 0, "writer_learning_rate must be above 0")
        validate_option(self.chat_epochs > 0, "chat_epochs must be above 0")
        validate_option(bool(self.init_from) or not self.chat_only, "chat_only needs --init_from")
        self.encoder = to_list(self.encoder)
        self.encoder_layers = to_list(self.encoder_layers)
        parse_layer_counts(self.encoder, self.encoder_layers)
        for name in ("audio_tokens_per_second", "codebooks", "lora_rank", "lora_alpha", "compact_features"):
            validate_option(getattr(self, name) > 0, f"{name} must be above 0")
        for name in ("auxiliary_weight", "encoder_learning_rate", "llm_learning_rate"):
            validate_option((getattr(self, name) or 0) >= 0, f"{name} must be 0 or more")
        validate_option(
            0 <= self.prototypes <= MAX_KERNEL_CENTERS, f"prototypes must be from 0 to {MAX_KERNEL_CENTERS}"
        )
        validate_option(self.prototypes or not self.artefacts, "artefacts needs --prototypes above 0")
        for name in ("feature_dropout", "lora_dropout"):
            validate_option(0 <= getattr(self, name) < 1, f"{name} must be from 0 to under 1")

    @property
    def lora_config(self) -> dict[str, Any] | None:
        """The arguments of `peft.LoraConfig`, or None if the LLM is frozen."""
        return self.lora_hyperparameters if self.llm_mode == "lora" else None

    @property
    def lora_hyperparameters(self) -> dict[str, Any]:
        """The rank, alpha and dropout of the scoring adapter and of the encoder's adapter."""
        return {"r": self.lora_rank, "lora_alpha": self.lora_alpha, "lora_dropout": self.lora_dropout}

    def get_learning_rates(self, base_learning_rate: float) -> dict[str, float]:
        """Return learning rates by parameter name prefix. Other parameters use `base_learning_rate`."""
        encoder_learning_rate = self.encoder_learning_rate
        llm_learning_rate = self.llm_learning_rate
        encoder_divisor = 5 if self.encoder_mode == "lora" else 20
        return {
            "encoder.": base_learning_rate / encoder_divisor
            if encoder_learning_rate is None
            else encoder_learning_rate,
            "llm.": base_learning_rate / 5 if llm_learning_rate is None else llm_learning_rate,
        }

    def get_max_batch_size(self, device_type: str, requested_size: int) -> int:
        """Return `requested_size`, reduced if that many windows would exceed the device's token budget."""
        text_tokens = {"none": 20, "compact": 20 + 6 * self.compact_features, "full": 1500}[self.grounding]
        audio_tokens = self.window_seconds * min(self.audio_tokens_per_second, ENCODER_FRAMES_PER_SECOND)
        encoded_seconds = PADDED_WHISPER_SECONDS if self.pad_whisper else self.window_seconds
        encoder_frames = ENCODER_FRAMES_PER_SECOND * len(self.encoder) * encoded_seconds
        max_tokens = MAX_CPU_BATCH_TOKENS if device_type == "cpu" else MAX_GPU_BATCH_TOKENS
        max_frames = 4 * max_tokens
        llm_limit = int(max_tokens / (text_tokens + audio_tokens))
        encoder_limit = int(max_frames / encoder_frames)
        return max(1, min(requested_size, llm_limit, encoder_limit))
