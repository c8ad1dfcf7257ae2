"""Sheets as terminal tables. Everything is passed as Text, so that no name is read as markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelsweep.analysis.output.sheets import Cell, Sheet
from kernelsweep.analysis.output.wording import one_line, printable

_PIPED_WIDTH = 200
_GAP = 2


def print_sheet(console: Console, sheet: Sheet) -> None:
    """In a narrow window a figure's denominator moves to a line of its own. Nothing is ever cut off."""
    width = console.width if console.is_terminal else max(console.width, _PIPED_WIDTH)
    rows = [[_cell(cell, " ") for cell in row] for row in sheet.rows]
    if sum(_widths(sheet, rows)) + _GAP * len(sheet.headings) > width:
        rows = [[_cell(cell, "\n") for cell in row] for row in sheet.rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, (heading, least) in enumerate(zip(sheet.headings, _widths(sheet, rows), strict=True)):
        if index in sheet.numeric:
            table.add_column(Text(one_line(heading)), justify="right", overflow="fold", width=least)
        else:
            table.add_column(Text(one_line(heading)), overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(Text(sheet.title, style="bold"))
    for line in console.render_lines(table, console.options.update(width=width), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)
    console.print()


def print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(Text(one_line(note)), soft_wrap=True)


def _widths(sheet: Sheet, rows: list[list[Text]]) -> list[int]:
    """What each column needs, with its heading broken between words."""
    columns = zip(*rows, strict=True) if rows else [()] * len(sheet.headings)
    return [
        max(
            map(len, [*heading.split(), *(line for cell in cells for line in cell.plain.split("\n"))]),
            default=1,
        )
        for heading, cells in zip(sheet.headings, columns, strict=True)
    ]


def _cell(cell: Cell, separator: str) -> Text:
    text = Text(printable(cell.text))
    if cell.denominator:
        text.append(f"{separator}{cell.denominator}", style="dim")
    if cell.interval:
        text.append(f"\n{cell.interval}", style="dim")
    return text
