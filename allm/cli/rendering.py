"""Terminal output of evaluation tables."""

from collections.abc import Iterable

from allm.utils.terminal import PipeAwareConsole, create_table, escape_text, print_table
lazy from allm.eval.report.table import Table


def print_report(tables: Iterable[Table], warnings: Iterable[str], notes: Iterable[str]) -> None:
    """Print each table under its title, then `warnings` in yellow, then `notes` dimmed."""
    console = PipeAwareConsole(soft_wrap=True)
    for table in tables:
        console.print(escape_text(table.title, "bold"))
        rich_table = create_table(*table.headers, first_numeric_column=table.num_text_columns)
        for row in table.rows:
            rich_table.add_row(*map(escape_text, row))
        print_table(rich_table)
    for warning in warnings:
        console.print(escape_text(warning, "yellow"))
    for note in notes:
        console.print(escape_text(note, "dim"))
