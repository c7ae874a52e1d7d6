import pytest

from allm.utils.formatting import format_timestamp


@pytest.mark.parametrize(("seconds", "expected"), [(59.6, "1:00"), (3599, "59:59"), (3599.6, "1:00:00")])
def test_format_timestamp_rounds_and_adds_hours(seconds, expected):
    assert format_timestamp(seconds) == expected
