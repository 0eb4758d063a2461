"""Render one table with booktabs, or a whole report as a LaTeX fragment that needs no package."""

from collections.abc import Iterator, Sequence

from icfg.experiments.report.blocks import Block, Cell, Heading, Table, printable
from icfg.experiments.report.digits import Number
from icfg.experiments.report.formats import padding, plain_text
from icfg.experiments.report.ownership import BLANK_SEAL, MARK

# LaTeX cannot break a tabular, so the fragment cuts a table into pieces that fit on a page of the article class.
PAGE_ROWS = 36
PAGE_CHARACTERS = 82
COLUMN_GAP = 2  # This is in characters too.

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        **{letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψω", _GREEK.split(), strict=True)},
        # Without braces, LaTeX could read the first character of a row as an option of the \\ or the rule before it.
        **{character: f"{{{character}}}" for character in "[]*`"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "→": r"$\to$",
        "↓": r"$\downarrow$",
        "↑": r"$\uparrow$",
        "±": r"$\pm$",
    }
)


def to_booktabs(table: Table) -> str:
    r"""Return a file for \input that holds one tabular. The caption and the note are comments."""
    comments = [BLANK_SEAL, table.caption, table.note]
    rows = range(len(table.rows)) if table.excerpt is None else table.excerpt
    if len(rows) < len(table.rows):
        comments.append(f"These are {len(rows):,} of its {len(table.rows):,} rows. The report's other files have all.")
    lines = [f"% {printable(comment)}" for comment in comments if comment]
    lines += _tabular(table, rows, range(len(table.columns)), (r"\toprule", r"\midrule", r"\bottomrule"))
    return "\n".join(lines) + "\n"


def to_fragment(blocks: Sequence[Block]) -> str:
    r"""Return the headings, paragraphs and tables as a fragment for \input that needs no package."""
    paragraphs = [f"% {MARK}"]
    for block in blocks:
        if isinstance(block, str):
            paragraphs.append(_escape(block))
        elif isinstance(block, Heading) and not block.html_only:
            paragraphs.append(rf"\subsection*{{{_escape(block.text)}}}")
        elif isinstance(block, Table):
            paragraphs.append(rf"\subsubsection*{{{_escape(block.caption)}}}")
            for rows, columns in _pieces(block):
                tabular = "\n".join(_tabular(block, rows, columns, (r"\hline",) * 3))
                paragraphs.append(rf"\noindent{{\footnotesize{tabular}}}\medskip")
            if block.note:
                paragraphs.append(rf"\noindent {_escape(block.note)}")
    return "\n\n".join(paragraphs) + "\n"


def _pieces(table: Table) -> Iterator[tuple[range, list[int]]]:
    """Yield the rows and the columns of each piece of a table. Every piece repeats the first column."""
    widths = [
        COLUMN_GAP + max(len(plain_text(cell)) for cell in column)
        for column in zip(table.columns, *table.rows, strict=True)
    ]
    column_sets = [[0]]
    for column in range(1, len(widths)):
        last = column_sets[-1]
        if len(last) > 1 and sum(widths[each] for each in last) + widths[column] > PAGE_CHARACTERS:
            column_sets.append([0])
        column_sets[-1].append(column)
    for columns in column_sets:
        for first in range(0, len(table.rows), PAGE_ROWS):
            yield range(first, min(first + PAGE_ROWS, len(table.rows))), columns


def _tabular(table: Table, rows: Sequence[int], columns: Sequence[int], rules: tuple[str, str, str]) -> list[str]:
    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(_cell(cells[column], table.widest_spreads[column]) for column in columns) + r" \\"

    top, middle, bottom = rules
    alignments = "".join("r" if table.numeric[column] else "l" for column in columns)
    lines = [rf"\begin{{tabular}}{{{alignments}}}", top, line(table.columns), middle]
    for row in rows:
        if row == table.rule_above:
            lines.append(middle)
        lines.append(line(table.rows[row]))
    return [*lines, bottom, r"\end{tabular}"]


def _cell(cell: Cell, widest_spread: str) -> str:
    if not isinstance(cell, Number):
        return _escape(plain_text(cell))
    text = cell.text.replace("-", "$-$")
    if cell.bold:
        text = rf"\textbf{{{text}}}"
    invisible = padding(cell, widest_spread)
    return text + _escape(cell.spread) + (rf"\phantom{{{_escape(invisible)}}}" if invisible else "")


def _escape(text: str) -> str:
    # LaTeX would join two hyphens into one dash.
    return printable(text).translate(_ESCAPES).replace("--", "-{}-").replace("--", "-{}-")
