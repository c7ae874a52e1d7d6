import numpy as np
import pytest
from support.tiny_models import SAMPLING_RATE, synthesize_speech

from allm.audio import Audio

SPEECH = synthesize_speech(4.1)
TIMES = np.arange(len(SPEECH)) / SAMPLING_RATE


def read_array(samples, **audio_kwargs):
    return Audio((samples, SAMPLING_RATE), **audio_kwargs).read(SAMPLING_RATE)


@pytest.mark.parametrize("offset", [0.025, -0.3, 0.2 * (TIMES >= 2)], ids=["small", "negative", "second half"])
def test_read_removes_dc_offset(offset):
    np.testing.assert_allclose(read_array(SPEECH + offset), SPEECH, atol=3e-4)
    np.testing.assert_allclose(read_array(np.stack([SPEECH + offset, SPEECH])), SPEECH, atol=3e-4)


def test_read_keeps_samples_with_negligible_offset():
    np.testing.assert_array_equal(read_array(SPEECH + 0.001), SPEECH + 0.001)


def test_read_keeps_digital_silence_beside_dc_offset():
    is_signal = (TIMES < 1.5) | (TIMES >= 3.5)
    np.testing.assert_allclose(read_array((SPEECH + 0.1) * is_signal), SPEECH * is_signal, atol=3e-4)


@pytest.mark.parametrize(("start", "end"), [(0.9, 1.1), (2.5, 3.5), (4.05, 4.1)])
def test_time_range_has_dc_offset_of_full_recording(start, end):
    samples = SPEECH + 0.05 * TIMES
    expected = read_array(samples)[round(start * SAMPLING_RATE) : round(end * SAMPLING_RATE)]
    np.testing.assert_array_equal(read_array(samples, start=start, end=end), expected)
