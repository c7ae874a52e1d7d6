"""Audio decoding and signal processing: from a file, bytes or an array to mono float32 windows."""

from allm.audio.source import Audio, AudioLike

__all__ = ["Audio", "AudioLike"]
