"""Selection of the automatic speaker verification (ASV) system that t-DCF assumes."""

from pathlib import Path

import numpy as np

from allm.data.table import read_headerless_table
from allm.errors import AllmError
from allm.eval.score_files import parse_float, parse_scores
from allm.metrics.detection import VERIFIERS, Verifier
from allm.utils.paths import expand_path

DEFAULT_VERIFIER_NAME = "asvspoof2019"  # the most common one in publications
ASV_TRIAL_TYPES = ("target", "nontarget", "spoof")
TEST_SET_UTTERANCE_PREFIXES = ("LA_E_", "E_")  # ASVspoof 2019 LA, ASVspoof 5


def load_verifier(specification: str) -> Verifier:
    """Load the verifier that a `--verifier` value specifies.

    Args:
        specification: A key of `VERIFIERS`, the path of an ASV score file in the ASVspoof 2019 format, or three
            rates as `miss,false_alarm,spoof_accepted`.

    Raises:
        AllmError: If `specification` is invalid, or t-DCF is undefined for the verifier.
    """
    if specification in VERIFIERS:
        return VERIFIERS[specification]
    path = expand_path(specification)
    verifier = _read_asv_score_file(path) if path.is_file() else _parse_error_rates(specification)
    _, miss_cost, false_alarm_cost = verifier.costs
    if min(miss_cost, false_alarm_cost) <= 0:
        raise AllmError(
            f"t-DCF is undefined for --verifier {specification}, which accepts no spoof trial or no target trial. "
            "Use another verifier."
        )
    return verifier


def get_official_verifier(challenge: str | None, utterance: str) -> Verifier | None:
    """Return the organizers' verifier of `challenge` if `utterance` is in the test set on which it was measured."""
    return VERIFIERS.get(challenge or "") if utterance.startswith(TEST_SET_UTTERANCE_PREFIXES) else None


def _read_asv_score_file(path: Path) -> Verifier:
    table = read_headerless_table(path, {3: "utterance kind score"}, "`source target|nontarget|spoof score`")
    scores = parse_scores(table, table.columns["utterance"])
    trial_types = np.array(table.parse_column("kind", str.casefold))
    if set(trial_types.tolist()) != set(ASV_TRIAL_TYPES):
        raise AllmError(f"The second column of {path} must have target, nontarget and spoof trials, and no others.")
    return Verifier.from_scores(path.name, *(scores[trial_types == trial_type] for trial_type in ASV_TRIAL_TYPES))


def _parse_error_rates(specification: str) -> Verifier:
    rates = [parse_float(text) for text in specification.split(",")]
    if len(rates) != 3 or not all(0 <= rate <= 1 for rate in rates):
        raise AllmError(
            f"--verifier must be {' or '.join(VERIFIERS)}, a file of ASV scores, or three rates from 0 to 1 "
            f"(miss,false_alarm,spoof_accepted), not {specification!r}."
        )
    return Verifier("given", *rates)
