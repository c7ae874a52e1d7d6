import numpy as np
import pytest

from allm.eval.swapped_classes import describe_swapped_classes

IS_REAL = np.array([True, True, True, False, False, False])


@pytest.mark.parametrize(
    ("scores", "is_swapped"),
    [
        ([0, 1, 2, 3, 4, 5], True),
        ([0, 1, np.nan, 3, 4, 5], True),
        ([5, 4, 3, 2, 1, 0], False),
        ([1, 1, 1, 1, 1, 1], False),
        ([5, np.nan, np.nan, 0, np.nan, np.nan], False),
        ([np.nan, np.nan, np.nan, 0, 1, 2], False),
    ],
)
def test_only_reversed_scores_look_swapped(scores, is_swapped):
    assert bool(describe_swapped_classes(np.array(scores, float), IS_REAL, "")) == is_swapped
