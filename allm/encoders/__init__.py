"""Audio encoders. Each encoder family registers under the entry-point group `allm.encoders`."""

from allm.encoders.base import Encoder, EncoderSpec, LayeredEncoder
from allm.encoders.registry import load_encoder

__all__ = ["Encoder", "EncoderSpec", "LayeredEncoder", "load_encoder"]
