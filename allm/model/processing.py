"""The audio LLM's transformers processor, which converts audio to acoustic features, prompts and tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from allm.audio import Audio, AudioLike
from allm.audio.constants import SAMPLING_RATE
from allm.audio.vad import get_skip_reason
from allm.audio.waveform import limit_peak
from allm.errors import AllmError, AudioError
from allm.grounding.feature_sets import FEATURE_SETS, FeatureValues, ReferencePercentiles
from allm.grounding.prompt import Prompt
from allm.model.chat import get_last_audio, render_chat, tokenize_with_labels
from allm.model.conversation import IGNORE_INDEX
from allm.utils.distributed import thread_map

AUDIO_TOKEN = "<|audio|>"
NO_LLM_MESSAGE = "This model has no LLM, so it returns scores and cannot generate text."
IGNORED_CHAT_KWARGS = ("return_tensors", "padding", "sanitize_control_tokens")  # each supports only one value here


class AllmProcessor(ProcessorMixin):
    """Builds the inputs of `AllmModel`. The model replaces `AUDIO_TOKEN` placeholders with audio tokens.

    The parameter names are also the keys of `processor_config.json`.

    Args:
        tokenizer: The LLM's tokenizer.
        chat: The LLM's chat template, already rendered with the prompt, because some templates insert the date and
            scores must not depend on it. Empty if the model has no LLM.
        audio_marks: The tokens that the LLM expects before and after audio.
        wording: The fields of the `Prompt`.
        grounding: How acoustic features appear in the prompt: `none`, `compact` or `full`.
        compact_count: The maximum number of features that compact grounding lists.
        usual: The reference percentiles of each feature set on real training speech.
        with_artefacts: Whether the model takes artefact features.
        audio_tokens_per_second: The rate of audio placeholders in a conversation.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chat: str = "",
        audio_marks: list[str] | None = None,
        wording: dict[str, Any] | None = None,
        grounding: str = "none",
        compact_count: int = 0,
        usual: ReferencePercentiles | None = None,
        with_artefacts: bool = False,
        audio_tokens_per_second: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        self.chat = chat
        self.wording = wording or {}
        self.grounding = grounding
        self.audio_marks = audio_marks or ["", ""]
        self.compact_count = compact_count
        self.usual = usual or {}
        self.with_artefacts = with_artefacts
        self.audio_tokens_per_second = audio_tokens_per_second

    def __call__(
        self,
        audio: AudioLike | np.ndarray | list[Any],
        return_tensors: str = "pt",
        text: str | list[str] | None = None,
        sampling_rate: int = SAMPLING_RATE,
        padding: bool = True,
    ) -> BatchFeature:
        """Build model inputs.

        Args:
            audio: One input or a list of them: anything that `Detector.detect` accepts, or an array of samples.
                Without `text`, each should be about one window long.
            return_tensors: Ignored: the output always holds torch tensors.
            text: One question or rendered conversation per recording. Without it, the inputs are for scoring.
            sampling_rate: The sampling rate of the arrays in `audio`, in Hz.
            padding: Ignored: batches are always padded.

        Raises:
            AudioError: If a clip cannot be decoded or, without `text`, is silent or too short.
        """
        sources = audio if isinstance(audio, list) else [audio]
        waveforms = [_read_waveform(source, sampling_rate) for source in sources]
        if text is not None:
            texts = [text] if isinstance(text, str) else text
            return self.build_chat_inputs([self._render_question(text) for text in texts], waveforms)
        waveforms = [limit_peak(waveform) for waveform in waveforms]
        for waveform in waveforms:
            if skip_reason := get_skip_reason(waveform):
                raise AudioError(skip_reason)
        return self.collate_batch(waveforms, list(thread_map(self.extract_features, waveforms)))

    def apply_chat_template(
        self,
        conversation: list[Any],
        tokenize: bool = False,
        return_dict: bool = False,
        sampling_rate: int = SAMPLING_RATE,
        **kwargs: Any,
    ) -> Any:
        """Render one conversation or a list of them, as in transformers. Audio is decoded as in `Detector.detect`.

        Returns:
            The rendered text if `tokenize` is false. Otherwise the inputs of `generate` if `return_dict` is true, and
            only `input_ids` if it is false.
        """
        self._require_llm()
        is_batched = isinstance(conversation[0], list | tuple)
        conversations = conversation if is_batched else [conversation]
        template_kwargs = {name: value for name, value in kwargs.items() if name not in IGNORED_CHAT_KWARGS}
        texts = [
            render_chat(self.tokenizer, messages, self.audio_placeholder, **template_kwargs)
            for messages in conversations
        ]
        if not tokenize:
            return texts if is_batched else texts[0]
        waveforms = [_read_waveform(get_last_audio(messages), sampling_rate) for messages in conversations]
        inputs = self.build_chat_inputs(texts, waveforms)
        return inputs if return_dict else inputs["input_ids"]

    def collate_conversations(self, rows: Sequence[Mapping[str, Any]]) -> BatchFeature:
        """Build training inputs from rows with `messages`. This can be the `data_collator` of a `Trainer`.

        The `labels` cover the assistant's messages.
        """
        conversations = [row["messages"] for row in rows]
        waveforms = [_read_waveform(get_last_audio(messages), SAMPLING_RATE) for messages in conversations]
        return self.build_chat_inputs([self.render_for_training(messages) for messages in conversations], waveforms)

    def render_for_training(self, messages: list[dict[str, Any]]) -> str:
        """Render a conversation so that `build_chat_inputs` returns `labels` for its assistant messages."""
        return render_chat(self.tokenizer, messages, self.audio_placeholder, mark_replies=True)

    def build_chat_inputs(self, texts: Sequence[str], audio: Sequence[np.ndarray]) -> BatchFeature:
        """Tokenize and pad rendered conversations. Each gets the placeholders of its recording at its last placeholder.

        Args:
            texts: The output of `apply_chat_template` or `render_for_training` for each conversation.
            audio: For each conversation, its 16 kHz waveform or the output of `AllmModel.encode_audio`.
        """
        self._require_llm()
        if len(texts) != len(audio):
            raise AllmError(f"Got {len(audio)} recordings and {len(texts)} texts. Pass one recording per text.")
        token_rows, label_rows = [], []
        for text, clip in zip(texts, audio, strict=True):
            token_ids, is_reply = tokenize_with_labels(self.tokenizer, self._expand_placeholder(text, clip))
            token_rows.append(torch.tensor(token_ids))
            label_rows.append(token_rows[-1].where(torch.tensor(is_reply), IGNORE_INDEX))
        batch = self._pad_tokens(token_rows)
        labels = pad_sequence(label_rows, batch_first=True, padding_value=IGNORE_INDEX, padding_side="left")
        if (labels != IGNORE_INDEX).any():
            batch["labels"] = labels
        name = "input_values" if audio[0].ndim == 1 else "input_features"
        batch[name], lengths = _pad_audio(audio).values()
        batch[f"{name}_mask"] = torch.arange(batch[name].shape[1]) < lengths[:, None]
        return BatchFeature(batch)

    @property
    def feature_extractors(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """The extraction function of each acoustic feature set that the model uses."""
        is_enabled = {"egemaps": self.grounding != "none", "artefacts": self.with_artefacts}
        return {name: feature_set.extract_features for name, feature_set in FEATURE_SETS.items() if is_enabled[name]}

    def extract_features(self, waveform: np.ndarray) -> FeatureValues:
        """Extract the acoustic features of one 16 kHz window."""
        return {name: extractor(waveform) for name, extractor in self.feature_extractors.items()}

    def build_prompt(self, feature_values: FeatureValues) -> str:
        """Return the complete prompt for a window with these acoustic features."""
        grounding_text = self.render_grounding(feature_values)
        return self.chat.replace("{audio}", self.audio_placeholder).replace("{grounding}", grounding_text)

    def render_grounding(self, feature_values: FeatureValues) -> str:
        """Return the text that describes a window's acoustic features. It is empty without grounding."""
        prompt = Prompt(**self.wording)
        return prompt.render_grounding(self.grounding, feature_values, self.usual, self.compact_count)

    def collate_batch(self, audio: Sequence[np.ndarray], feature_values: Sequence[FeatureValues]) -> BatchFeature:
        """Pad and stack the inputs of `AllmModel.forward`.

        Args:
            audio: For each window, its waveform or the output of `AllmModel.encode_audio`.
            feature_values: For each window, the output of `extract_features`.
        """
        batch = _pad_audio(audio)
        if self.chat:
            batch |= self._tokenize_prompts([self.build_prompt(values) for values in feature_values])
        if self.with_artefacts:
            batch["artefacts"] = torch.from_numpy(np.stack([values["artefacts"] for values in feature_values]))
        return BatchFeature(batch)

    @property
    def audio_placeholder(self) -> str:
        """The text that stands for one recording in a rendered conversation."""
        return AUDIO_TOKEN.join(self.audio_marks)

    def _require_llm(self) -> None:
        if not self.chat:
            raise AllmError(NO_LLM_MESSAGE)

    def _render_question(self, text: str) -> str:
        """Return `text` if it is a rendered conversation, and otherwise a conversation with it as the question."""
        if AUDIO_TOKEN in text:
            return text
        content = [{"type": "audio"}, {"type": "text", "text": text}]
        return self.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def _expand_placeholder(self, text: str, clip: np.ndarray) -> str:
        is_waveform = clip.ndim == 1
        count = round(len(clip) / SAMPLING_RATE * self.audio_tokens_per_second) if is_waveform else len(clip)
        before, _, after = text.rpartition(self.audio_placeholder)
        return before.replace(self.audio_placeholder, "") + (AUDIO_TOKEN * max(1, count)).join(self.audio_marks) + after

    def _tokenize_prompts(self, prompts: list[str]) -> dict[str, Tensor]:
        encoding = self.tokenizer(prompts, add_special_tokens=False)
        return self._pad_tokens([torch.tensor(token_ids) for token_ids in encoding.input_ids])

    def _pad_tokens(self, rows: list[Tensor]) -> dict[str, Tensor]:
        masks = [torch.ones_like(row) for row in rows]
        padding_id = self.tokenizer.eos_token_id
        return {
            "input_ids": pad_sequence(rows, batch_first=True, padding_value=padding_id, padding_side="left"),
            "attention_mask": pad_sequence(masks, batch_first=True, padding_value=0, padding_side="left"),
        }


def _read_waveform(source: AudioLike | np.ndarray, sampling_rate: int) -> np.ndarray:
    """Decode `source` at 16 kHz. `sampling_rate` applies only if `source` is an array."""
    audio = Audio.of((source, sampling_rate) if isinstance(source, np.ndarray) else source)
    return audio.read(SAMPLING_RATE)


def _pad_audio(audio: Sequence[np.ndarray]) -> dict[str, Tensor]:
    return {
        "audio": pad_sequence([torch.from_numpy(clip) for clip in audio], batch_first=True),
        "audio_lengths": torch.tensor([len(clip) for clip in audio]),
    }
