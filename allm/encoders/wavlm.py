"""WavLM, `microsoft/wavlm-*`."""

import warnings
from collections.abc import Iterator

from torch import Tensor
from transformers import WavLMModel

from allm.encoders.wav2vec2 import Wav2Vec2Encoder


class WavLMEncoder(Wav2Vec2Encoder):
    """wav2vec2 with a relative position bias, which the first layer computes and passes to the later layers."""

    model_class = WavLMModel

    def iter_hidden_states(self, hidden_states: Tensor, frame_mask: Tensor | None) -> Iterator[Tensor]:
        position_bias = None
        for layer in self.get_layers():
            with warnings.catch_warnings():  # transformers passes a boolean mask together with a float mask
                warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")
                hidden_states, position_bias = layer(hidden_states, frame_mask, position_bias)
            yield hidden_states
