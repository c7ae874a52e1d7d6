"""Terminal tables, shared by the commands, recipes and benchmarks."""

from collections.abc import Iterable

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

NON_TERMINAL_WIDTH = 100_000  # columns; output to a file or a pipe is not wrapped


class PipeAwareConsole(Console):
    """A rich console that raises `BrokenPipeError` when its output is closed."""

    def on_broken_pipe(self) -> None:
        """Raise instead of exiting with rich's status 1, which allm reserves for unreadable input."""
        raise BrokenPipeError


def escape_text(text: str, style: str = "") -> Text:
    """Convert untrusted `text` to a rich `Text` in which neither markup nor terminal escape codes are interpreted."""
    characters = [character if character.isprintable() else ascii(character)[1:-1] for character in text]
    return Text("".join(characters), style)


def create_table(*headers: str, first_numeric_column: int | None = None) -> Table:
    """Create an empty table whose columns are right-aligned from the index `first_numeric_column` onward."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column_index, header in enumerate(headers):
        is_numeric = first_numeric_column is not None and column_index >= first_numeric_column
        table.add_column(escape_text(header), overflow="fold", justify="right" if is_numeric else "left")
    return table


def print_table(table: Table, notes: Iterable[Text] = ()) -> None:
    """Print `table`, a blank line, and then each of `notes` to stdout. Redirected output is not wrapped or padded."""
    console = PipeAwareConsole()
    if console.is_terminal:
        console.print(table)
    else:
        console.width = NON_TERMINAL_WIDTH
        console.out("\n".join(_render_unpadded_lines(console, table)))
    console.print()
    for note in notes:
        console.print(note)


def _render_unpadded_lines(console: Console, table: Table) -> list[str]:
    """Return the lines of `table` without trailing spaces, and with the rule cut to the length of the header."""
    lines = ["".join(segment.text for segment in line).rstrip() for line in console.render_lines(table, pad=False)]
    header, rule, *rows = lines
    return [header, rule[: cell_len(header)], *rows]
