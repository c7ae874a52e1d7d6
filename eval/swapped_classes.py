"""Detection of scores that separate the classes in the wrong direction."""

import numpy as np

from allm.metrics.detection import compute_eer

MAX_SWAPPED_EER = 0.4
MODEL_REMEDY = (
    "If the data's labels are reversed, pass --label_map, as in real=fake,fake=real or 0=fake,1=real. "
    "If a transformers classifier's classes are, name its fake class with --fake_label."
)
SCORE_FILE_REMEDY = (
    "A higher score must mean real, so negate scores that rise for fakes. "
    "If the key's labels are reversed, pass --label_map, as in 0=fake,1=real."
)


def describe_swapped_classes(scores: np.ndarray, is_real: np.ndarray, remedy: str) -> str | None:
    """Return a message that ends with `remedy` if exchanging the classes gives an EER below `MAX_SWAPPED_EER`.

    NaN scores are ignored. A high EER alone is not enough, since ties and missing scores also cause one.
    """
    is_scored = ~np.isnan(scores)
    real_scores, fake_scores = scores[is_scored & is_real], scores[is_scored & ~is_real]
    if not len(real_scores) or not len(fake_scores) or compute_eer(fake_scores, real_scores) >= MAX_SWAPPED_EER:
        return None
    eer = compute_eer(real_scores, fake_scores)
    return f"The classes look swapped: fake clips score higher than real clips, and the EER is {eer:.1%}. {remedy}"
