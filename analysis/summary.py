"""The few lines that a sweep prints at its end."""

from pathlib import Path

from rich.console import Console

from kernelsweep.analysis.api import Query
from kernelsweep.analysis.output.display import LEGEND, device_note
from kernelsweep.analysis.output.sheets import metrics_sheet, notable_counts, shown_keys
from kernelsweep.analysis.output.terminal import print_notes, print_sheet

_METRICS = ("correctness", "kernelbench_correctness", "speedup_geomean", "fusion_ratio_geomean")


def print_summary(run_dir: Path, console: Console) -> None:
    query = Query(run_dir, metrics=_METRICS)
    board, groups = query.table(), query.groups
    keys = shown_keys(groups)
    if len(board["variant"].unique()) == 1:
        keys.remove("variant")
    print_sheet(console, metrics_sheet("Results", board, keys, query.metrics(), notable_counts(board)[:1]))
    print_notes(console, [LEGEND, *device_note(groups), *query.notes()])
