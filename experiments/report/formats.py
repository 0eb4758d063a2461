"""Render a report's blocks as HTML, Markdown and CSV. Only the HTML page shows the images."""

import base64
import csv
import io
import re
from collections.abc import Iterator, Sequence

import jinja2
from markupsafe import Markup, escape

from icfg.experiments.report.blocks import Block, Cell, Gallery, Heading, Plot, Table, printable
from icfg.experiments.report.digits import Number
from icfg.experiments.report.ownership import MARK

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&$~#@]")

CsvCell = str | float | None


def to_html(blocks: Sequence[Block]) -> str:
    """Return a page that needs no other file."""
    return _render("report.html.jinja", blocks)


def to_markdown(blocks: Sequence[Block]) -> str:
    """Return the headings, paragraphs and tables as Markdown."""
    return _render("report.md.jinja", blocks)


def to_csv(blocks: Sequence[Block]) -> str:
    """Return the tables one below another. Numbers keep their full precision."""
    rows: list[Sequence[CsvCell]] = [[MARK]]
    for block in blocks:
        if isinstance(block, str):
            rows += [[], [block]]
        elif isinstance(block, Heading) and not block.html_only:
            rows += [[], [block.text]]
        elif isinstance(block, Table):
            rows += [[], [block.caption], *_csv_rows(block)]
            if block.note:
                rows += [[], [block.note]]

    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        writer.writerow([_escape_csv(cell) for cell in row])
    return file.getvalue()


def plain_text(cell: Cell) -> str:
    """Format a cell on one line, without any markup."""
    if isinstance(cell, Number):
        return cell.text + cell.spread
    if isinstance(cell, str):
        return printable(cell)
    return "" if cell is None else f"{cell:,}"


def padding(number: Number, widest_spread: str) -> str:
    """Return the invisible text after a number that aligns its decimal point with the others of its column."""
    return widest_spread if number.deviation is None else "0" * (len(widest_spread) - len(number.spread))


def _render(template: str, blocks: Sequence[Block]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("icfg.experiments.report", "templates"),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(plain=plain_text, markdown=_markdown_cell, html_cells=_html_cells, base64=_base64)
    environment.tests.update(instance_of=isinstance)
    environment.globals.update(Heading=Heading, Table=Table, Gallery=Gallery, Plot=Plot)
    return environment.get_template(template).render(blocks=blocks, mark=MARK)


def _html_cells(cells: Sequence[Cell], table: Table, tag: str) -> Markup:
    parts = []
    for cell, is_numeric, widest_spread in zip(cells, table.numeric, table.widest_spreads, strict=True):
        if isinstance(cell, Number):
            content = (f"<b>{cell.text}</b>" if cell.bold else cell.text) + cell.spread
            if invisible := padding(cell, widest_spread):
                content += f'<span data-padding="{invisible}"></span>'
        else:
            content = str(escape(plain_text(cell)))
        parts.append(f'<{tag} class="number">{content}</{tag}>' if is_numeric else f"<{tag}>{content}</{tag}>")
    return Markup("".join(parts))


def _markdown_cell(cell: Cell) -> str:
    if isinstance(cell, Number) and cell.bold:
        return f"**{cell.text}**{cell.spread}"
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", plain_text(cell))


def _csv_rows(table: Table) -> Iterator[list[CsvCell]]:
    """Yield the header and the rows. Deviations get a column of their own, so that each cell holds one number."""
    header: list[CsvCell] = []
    for column, has_spread in zip(table.columns, table.widest_spreads, strict=True):
        header += [column, f"deviation of {column}"] if has_spread else [column]
    yield header
    for row in table.rows:
        cells: list[CsvCell] = []
        for cell, has_spread in zip(row, table.widest_spreads, strict=True):
            value, deviation = (cell.value, cell.deviation) if isinstance(cell, Number) else (cell, None)
            cells += [value, deviation] if has_spread else [value]
        yield cells


def _escape_csv(cell: CsvCell) -> CsvCell:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        # Without the apostrophe, a spreadsheet would run this text as a formula.
        return f"'{text}"
    return text


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
