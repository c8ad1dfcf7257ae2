"""JSON, CSV and Markdown. In each, a name stays text."""

import csv
import io
import json
import math
import re
from typing import Any

import pyarrow as pa

from kernelsweep.analysis.output.printable import one_line, printable
from kernelsweep.analysis.output.sheets import Cell, Sheet
from kernelsweep.analysis.output.wording import plain

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_HTML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def to_json(table: pa.Table) -> str:
    rows = [{name: _finite(value) for name, value in row.items()} for row in table.to_pylist()]
    return json.dumps(rows, indent=2, default=str, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_csv(table: pa.Table) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_field, table.column_names))
    writer.writerows(map(_csv_field, row.values()) for row in table.to_pylist())
    return text.getvalue()


def _csv_field(value: Any) -> Any:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = printable(plain(value))
    return f"'{text}" if _FORMULA.match(plain(value)) else text


def to_markdown(sheet: Sheet) -> str:
    rule = ["---:" if index in sheet.numeric else "---" for index in range(len(sheet.headings))]
    lines = [[_markdown(heading) for heading in sheet.headings], rule]
    for row in sheet.rows:
        lines.append([" ".join(filter(None, (_markdown(cell.text), _detail(cell)))) for cell in row])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text)).translate(_HTML)


def _detail(cell: Cell) -> str:
    return f"{cell.interval} {cell.denominator}".strip()
