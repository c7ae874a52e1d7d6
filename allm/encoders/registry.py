"""Lookup of encoder families by entry point, and construction of encoders."""

from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any

from allm.encoders.base import Encoder, EncoderSpec
from allm.encoders.concat import CONCAT_FAMILY, ConcatEncoder
from allm.errors import AllmError
from allm.utils.pretrained import load_model_json, wrap_download_errors

ENTRY_POINT_GROUP = "allm.encoders"


def get_encoder_class(family: str) -> type[Encoder]:
    """Return the class that is registered as `family`.

    Raises:
        AllmError: If no installed package registers `family`.
    """
    registered = entry_points(group=ENTRY_POINT_GROUP)
    if family not in registered.names:
        installed_families = ", ".join(sorted(registered.names))
        raise AllmError(f"The encoder family {family!r} is not installed. Installed: {installed_families}.")
    return registered[family].load()


def build_encoder(family: str, settings: dict[str, Any]) -> Encoder:
    """Build an encoder from its saved `family` and `settings`, without loading weights."""
    if family != CONCAT_FAMILY:
        return get_encoder_class(family)(settings)
    members = []
    for member in settings["members"]:
        members.append((member["family"], build_encoder(member["family"], member["settings"])))
    return ConcatEncoder(members)


def load_encoder(*specs: EncoderSpec) -> tuple[str, Encoder]:
    """Load pretrained encoders from the Hub or from local directories.

    Args:
        *specs: The encoders to load. If there are several, they are combined in a `ConcatEncoder`.

    Returns:
        The family name and the encoder. `build_encoder(family, encoder.settings)` rebuilds its architecture.

    Raises:
        AllmError: If a model cannot be downloaded, lacks weights, or belongs to no installed family.
    """
    members = [_load_single_encoder(spec) for spec in specs]
    if len(members) == 1:
        return members[0]
    return CONCAT_FAMILY, ConcatEncoder(members)


def _load_single_encoder(spec: EncoderSpec) -> tuple[str, Encoder]:
    families = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    with wrap_download_errors("--encoder", spec.name):
        load_config = cache(partial(load_model_json, spec.name))
        for family in families:
            encoder_class = get_encoder_class(family)
            candidate_configs = map(load_config, encoder_class.config_files)
            config = next(filter(None, candidate_configs), {})
            if encoder_class.recognises(config):
                return family, encoder_class.pretrained(spec, config)
        model_type = load_config("config.json").get("model_type")
    raise AllmError(
        f"--encoder {spec.name} is not of a supported family (its model_type is {model_type!r}). "
        f"Supported: {', '.join(families)}."
    )
