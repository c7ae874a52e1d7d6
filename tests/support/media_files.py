"""Media files with several tracks, gaps and late starts."""

import io
from fractions import Fraction

import av
import numpy as np

VIDEO_FRAME_RATE = 2


def encode_media(format_name, codec, tracks, sampling_rate=16_000, retime=None, video_seconds=0, **container_options):
    """Return the bytes of a file with one audio track for each waveform, of shape (samples,) or (2, samples).

    `retime` maps the time of each audio packet, in seconds, to its new time, or to None to drop the packet.
    """
    file = io.BytesIO()
    with av.open(file, "w", format_name, container_options=container_options) as container:
        packets = []
        if video_seconds:
            video_stream = container.add_stream("mpeg4", VIDEO_FRAME_RATE, width=32, height=32)
            for index in range(video_seconds * VIDEO_FRAME_RATE):
                video_frame = av.VideoFrame(32, 32, "yuv420p")
                video_frame.pts = index
                packets += video_stream.encode(video_frame)
            packets += video_stream.encode()
        streams = [_add_track(container, codec, waveform, sampling_rate) for waveform in tracks]
        for stream, waveform in zip(streams, tracks, strict=True):
            packets += _retime_packets(_encode_track(stream, waveform), retime)
        container.mux(sorted(packets, key=lambda packet: (packet.pts or 0) * packet.time_base))
    return file.getvalue()


def _add_track(container, codec, waveform, sampling_rate):
    layout = "mono" if np.ndim(waveform) == 1 else "stereo"
    stream = container.add_stream(codec, sampling_rate, {"strict": "-2"}, layout=layout)
    stream.codec_context.bit_rate = 32_000 * np.ndim(waveform)
    return stream


def _encode_track(stream, waveform):
    channels = np.atleast_2d(waveform).astype(np.float32)
    sampling_rate = stream.codec_context.sample_rate
    packets = []
    frame_samples = sampling_rate // 10
    for offset in range(0, channels.shape[1], frame_samples):
        interleaved_samples = channels[:, offset : offset + frame_samples].T.reshape(1, -1).copy()
        frame = av.AudioFrame.from_ndarray(interleaved_samples, "flt", stream.codec_context.layout.name)
        frame.sample_rate = sampling_rate
        frame.time_base = Fraction(1, sampling_rate)
        frame.pts = offset
        packets += stream.encode(frame)
    return packets + stream.encode()


def _retime_packets(packets, retime):
    if retime is None:
        return packets
    retimed_packets = []
    for packet in packets:
        seconds = retime(float(packet.pts * packet.time_base))
        if seconds is not None:
            packet.pts = packet.dts = round(seconds / float(packet.time_base))
            retimed_packets.append(packet)
    return retimed_packets
