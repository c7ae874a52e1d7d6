"""A table of preformatted strings, and its conversion to Markdown and LaTeX."""

import re
from collections.abc import Iterable
from typing import NamedTuple

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After the row terminator `\\`, LaTeX would parse these as its arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Table(NamedTuple):
    """A table for the terminal, Markdown, LaTeX or HTML.

    Attributes:
        title: The caption.
        headers: The header of each column.
        rows: The unescaped cells of each row.
        num_text_columns: Number of leading, left-aligned columns. The other columns are numeric and right-aligned.
    """

    title: str
    headers: list[str]
    rows: list[list[str]]
    num_text_columns: int = 1


def format_markdown(tables: list[Table], notes: list[str]) -> str:
    """Format `tables` as a Markdown document, followed by `notes` as a bulleted list."""
    blocks = []
    for table in tables:
        alignments = ["---" if index < table.num_text_columns else "---:" for index in range(len(table.headers))]
        lines = [_format_markdown_row(table.headers), _format_markdown_row(alignments)]
        lines.extend(map(_format_markdown_row, table.rows))
        blocks.append(f"### {_escape_markdown(table.title)}")
        blocks.append("\n".join(lines))
    if notes:
        blocks.append("\n".join(f"- {_escape_markdown(note)}" for note in notes))
    return "\n\n".join(blocks) + "\n"


def format_latex(tables: list[Table], notes: list[str]) -> str:
    r"""Format `tables` for `\input`. `notes` are typeset as paragraphs, so that warnings accompany the metrics."""
    blocks = [r"% Needs \usepackage{booktabs}"]
    for table in tables:
        alignment = "l" * table.num_text_columns + "r" * (len(table.headers) - table.num_text_columns)
        lines = [
            r"\begin{table}[ht]",
            r"\centering\small",
            rf"\caption{{{_escape_latex(table.title)}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            _format_latex_row(table.headers),
            r"\midrule",
            *map(_format_latex_row, table.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        blocks.append("\n".join(lines))
    blocks.extend(rf"\noindent {_escape_latex(note)}" for note in notes)
    return "\n\n".join(blocks) + "\n"


def _format_markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    printable_characters = filter(str.isprintable, _collapse_whitespace(text))
    return "".join(LATEX_ESCAPES.get(character, character) for character in printable_characters)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
