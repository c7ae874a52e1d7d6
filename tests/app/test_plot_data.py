import numpy as np
import pytest

from allm.app.plot_data import MAX_ENVELOPE_POINTS, compute_waveform_envelope, find_fake_ranges
from allm.audio import Audio
from allm.results import Result, Segment
from allm.scoring.postprocessing import replace_segments


def test_fake_ranges_end_at_long_pauses_and_real_segments():
    segments = [
        Segment(0, 4, 0.6),
        *(Segment(start, start + 4, 0.01) for start in range(4, 40, 4)),
        Segment(40, 44, 0.98),
        Segment(44.5, 48.5, 0.99),
        Segment(300, 304, 0.98),
        Segment(305, 305.5, 0.97),
    ]
    result = replace_segments(Result(None, "fake"), segments)
    expected = [Segment(40, 48.5, 0.99), Segment(300, 304, 0.98), Segment(305, 305.5, 0.97), Segment(0, 4, 0.6)]
    assert find_fake_ranges(result) == expected


def test_waveform_envelope_is_bounded_and_preserves_impulse():
    sampling_rate = 8000
    waveform = np.zeros(1000 * sampling_rate, np.float32)
    waveform[750 * sampling_rate] = 0.5

    envelope = compute_waveform_envelope(Audio((waveform, sampling_rate)))

    assert envelope["seconds"] == 1000
    assert len(envelope["peaks"]) <= MAX_ENVELOPE_POINTS
    assert np.argmax(envelope["peaks"]) / len(envelope["peaks"]) == pytest.approx(0.75, abs=1e-4)
