"""The key, display name and unit of an artefact feature."""

from itertools import pairwise
from typing import NamedTuple


class FeatureSpec(NamedTuple):
    """The metadata of one artefact feature.

    Attributes:
        key: The identifier in a result's `evidence`.
        name: The display name.
        unit: The unit of the feature's value.
        short_name: The name in compact prompts. Features without one never appear in a prompt.
    """

    key: str
    name: str
    unit: str
    short_name: str = ""


class BandLabel(NamedTuple):
    """The suffixes that identify a frequency band in a feature's key and name."""

    key: str
    name: str


def build_band_labels(*edges_khz: float) -> list[BandLabel]:
    """Return the label of each band between consecutive `edges_khz`."""
    return [BandLabel(f"{low:g}-{high:g}khz", f"at {low:g} to {high:g} kHz") for low, high in pairwise(edges_khz)]
