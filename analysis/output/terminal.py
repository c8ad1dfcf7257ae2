"""Sheets as terminal tables. Everything is passed as Text, so that no name is read as markup.

rich's own tables fit a narrow window by breaking names and numbers in the middle. Here a table that is too
wide breaks its names between words, moves its prose below each row, and at last continues in a second block.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from kernelsweep.analysis.output.sheets import Cell, Sheet
from kernelsweep.analysis.output.wording import MISSING, one_line

_PIPED_WIDTH = 160
_GAP = 2


@dataclass
class _Column:
    heading: str
    cells: list[list[Text]]  # the lines of each row
    right: bool

    def __post_init__(self) -> None:
        words = [Text(word) for word in one_line(self.heading).split()]
        self.width = max(line.cell_len for line in itertools.chain([Text()], words, *self.cells))
        self.title: list[Text] = []
        for word in words:
            if self.title and self.title[-1].cell_len + 1 + word.cell_len <= self.width:
                word = self.title.pop() + " " + word
            self.title.append(word)


def print_sheet(console: Console, sheet: Sheet) -> None:
    width = console.width if console.is_terminal else max(console.width, _PIPED_WIDTH)
    first, last = sheet.numeric.start, sheet.numeric.stop
    columns = _columns(sheet, narrow=False)
    prose = _width(columns) > width or any("\n" in cell.text for row in sheet.rows for cell in row[last:])
    if _width(columns[:last]) > width:
        columns = _columns(sheet, narrow=True)
    console.print(Text(sheet.title, style="bold"))
    for block in _blocks(columns[:first], columns[first:last], width) if prose else [columns]:
        height = max(len(column.title) for column in block)
        _print_row(console, block, [[Text()] * (height - len(each.title)) + each.title for each in block])
        console.print("─" * min(width, _width(block)), style="dim", soft_wrap=True)
        for index, row in enumerate(sheet.rows):
            _print_row(console, block, [column.cells[index] for column in block])
            lines = [
                line
                for cell in row[last:]
                if prose and cell.text != MISSING
                for line in cell.text.split("\n")
            ]
            for line in lines:
                console.print(Text(f"    {one_line(line)}"), soft_wrap=True)
        console.print()


def print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(Text(one_line(note)), soft_wrap=True)


def _columns(sheet: Sheet, narrow: bool) -> list[_Column]:
    return [
        _Column(heading, [_lines(row[index], narrow) for row in sheet.rows], index in sheet.numeric)
        for index, heading in enumerate(sheet.headings)
    ]


def _lines(cell: Cell, narrow: bool) -> list[Text]:
    text = one_line(cell.text)
    if not cell.denominator:
        start, _, end = text.rpartition(" ")
        return [Text(start), Text(end)] if narrow and start else [Text(text)]
    figure = Text.assemble(text, " ", (cell.denominator, "dim"))
    return [figure, Text(cell.interval, "dim")] if cell.interval else [figure]


def _width(columns: Sequence[_Column]) -> int:
    return sum(column.width + _GAP for column in columns) - _GAP


def _blocks(names: list[_Column], figures: list[_Column], width: int) -> list[list[_Column]]:
    """As few as fit, of even size, each with the names in front."""
    for size in (-(-len(figures) // count) for count in range(1, len(figures) + 1)):
        blocks = [names + figures[start : start + size] for start in range(0, len(figures), size)]
        if all(_width(block) <= width for block in blocks):
            return blocks
    return [names + figures]


def _print_row(console: Console, columns: Sequence[_Column], cells: Sequence[list[Text]]) -> None:
    for parts in itertools.zip_longest(*cells, fillvalue=Text()):
        line = Text()
        for column, part in zip(columns, parts, strict=True):
            padding = " " * (column.width - part.cell_len)
            line += Text.assemble(*((padding, part) if column.right else (part, padding)), " " * _GAP)
        line.rstrip()
        console.print(line, soft_wrap=True)
