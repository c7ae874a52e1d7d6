"""Assign the columns of a source table to their roles, from their names and from `--columns`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from allm.data.parsing import find_columns
from allm.data.table import RawTable
from allm.errors import AllmError


class SourceColumns:
    """The columns of a `RawTable` by role. A role is a canonical name in `COLUMN_ALIASES`.

    Attributes:
        table: The source table.
        overrides: The result of `parse_column_overrides`.
        names: The source column of each role. The readers of labels, splits and times add those that they infer.
    """

    def __init__(self, table: RawTable) -> None:
        self.table = table
        self.overrides: Mapping[str, Sequence[str]] = table.column_overrides or {}
        self.names = find_columns(list(table.columns), self.overrides)
        for role, requested_names in self.overrides.items():
            if role not in self.names and all(requested_names):
                raise AllmError(
                    f"--columns {role}={requested_names[0]}: {table.origin} has no such column. "
                    f"Its columns are {', '.join(table.columns)}."
                )

    def can_infer(self, role: str) -> bool:
        """Return whether the column of `role` may be inferred: neither `--columns` nor a corpus reader has set it."""
        return self.table.column_overrides is not None and role not in self.overrides

    def list_unassigned(self, *reusable_roles: str) -> list[str]:
        """List the columns that have no role, or one of `reusable_roles`."""
        assigned_names = {name for role, name in self.names.items() if role not in reusable_roles}
        return [name for name in self.table.columns if name not in assigned_names]

    def parse(self, role: str, parser: Callable[[str], Any], default: Any = None) -> list[Any]:
        """Parse the column of `role`, or return `default` for each row if there is none."""
        if role not in self.names:
            return [default] * len(self.table)
        return self.table.parse_column(self.names[role], parser)
