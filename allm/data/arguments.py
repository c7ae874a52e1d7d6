"""Convert between `DataOptions` and argparse. This module imports only the standard library."""

import argparse
from dataclasses import fields

from allm.data.options import DataOptions


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add one flag to `parser` for each field of `DataOptions`. List flags may be repeated."""
    for option in fields(DataOptions):
        flag = f"--{option.name}"
        if option.default_factory is list:
            parser.add_argument(flag, action="extend", nargs="+", default=[], help=option.metadata["help"])
        else:
            parser.add_argument(flag, default=option.default, help=option.metadata["help"])


def build_data_options(args: argparse.Namespace) -> DataOptions:
    """Build `DataOptions` from the flags that `add_data_arguments` added."""
    return DataOptions(**{option.name: getattr(args, option.name) for option in fields(DataOptions)})
