"""The first page: the leaderboard, the figures, and the way from each number to its episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup
from matplotlib.figure import Figure

from kernelsweep.analysis.output import formats, sheets
from kernelsweep.analysis.output.display import paper_sheet, sections
from kernelsweep.analysis.output.wording import plain
from kernelsweep.analysis.report import charts, drawing, paper_charts
from kernelsweep.analysis.report.catalog import Catalog
from kernelsweep.analysis.report.folder import Folder
from kernelsweep.analysis.report.heat_map import heat_map
from kernelsweep.analysis.stats.lookup import default_metrics, find_metric
from kernelsweep.analysis.stats.metrics import GroupMetric
from kernelsweep.analysis.views.failures import failures
from kernelsweep.analysis.views.groups import Groups
from kernelsweep.analysis.views.leaderboard import COUNTS, leaderboard

MAX_SQUARES = 30_000

_LEADING = ("correctness", "fast_1", "speedup_geomean", "speedup_median")
_WITHOUT_FLAGGED = (*(f"{name}_unflagged" for name in _LEADING), "kernelbench_correctness")
# Further tables, and how the names of their metrics start.
_MORE = {
    "The best of all samples": ("pass_at", "best_of"),
    "Against torch.compile": ("speedup_vs_compile",),
    "Correct kernels": ("fusion", "sol", "memory"),
    "Effort for each episode": ("tokens", "cost", "turns"),
}
_COUNT_FILTERS = {
    "correct_episodes": {"outcome": "correct"},
    "flagged_episodes": {"flagged": "true"},
    "error_episodes": {"outcome": "error"},
    "bad_problem_episodes": {"outcome": "bad_problem"},
}
# For the metrics whose names start so, the column that puts the episodes behind a surprise on top.
_SORTED_BY = {
    "speedup_vs_compile": "speedup_vs_compile",
    **dict.fromkeys(("speedup", "fast", "best_of"), "speedup"),
    "fusion": "fusion_ratio",
    "sol": "sol_score",
    "tokens": "tokens",
    "cost": "cost_usd",
    "turns": "turns",
}


@dataclass(frozen=True)
class Entry:
    cell: sheets.Cell
    href: str
    bar: tuple[float, float, float] | None = None  # value, low and high, in percent of its width


def overview(folder: Folder, catalog: Catalog) -> dict[str, Any]:
    """Writes the figures and the leaderboard's files, and returns what the template needs."""
    groups = catalog.groups
    table = leaderboard(groups, list(map(find_metric, default_metrics(groups.most_samples))))
    folder.write("figures/leaderboard.csv", formats.to_csv(table))
    folder.write("figures/leaderboard.tex", formats.to_latex(paper_sheet(groups, table)))
    board = table.to_pylist()
    order = sorted(range(len(board)), key=lambda number: _rank(board[number], groups.by))
    ranked = [board[number] for number in order]
    squares = heat_map(catalog, order) if len(catalog.problems) * len(order) <= MAX_SQUARES else []
    labels = [catalog.group_labels[number] for number in order]
    series = charts.choose_series(catalog, board, order)
    known = {name for names in sections(table, groups.most_samples).values() for name in names}
    more = {
        title: [name for name in table.column_names if name in known and name.startswith(starts)]
        for title, starts in _MORE.items()
    }
    return {
        "totals": {name: sum(row[name] for row in board) for name in COUNTS},
        "cost": _total_cost(board),
        "leading": _metric_table(catalog, ranked, _LEADING, bars=True),
        "without_flagged": _metric_table(catalog, ranked, _WITHOUT_FLAGGED),
        "more": {title: _metric_table(catalog, ranked, names) for title, names in more.items() if names},
        "counts": _count_table(catalog, ranked),
        "figures": _write_figures(folder, catalog, series, squares, labels),
        "undrawn": sum(bool(row["scored_episodes"]) for row in board) - len(series),
        "banded": len(series) <= charts.MAX_BANDS,
        "squares": squares,
        "columns": list(zip(labels, ranked, strict=True)),
        "shades": list(enumerate(paper_charts.shade_labels())),
        "failures": failures(Groups(groups.episodes, [], pool_devices=True)).to_pylist(),
    }


def _rank(row: dict[str, Any], keys: list[str]) -> tuple:
    """Models are ranked only against those that ran under the same conditions."""
    conditions = [plain(row[name]) for name in keys if name not in ("model", "run")]
    scores = ("fast_1_unflagged", "correctness_unflagged", "speedup_geomean_unflagged")
    return (*conditions, *(math.inf if row[name] is None else -row[name] for name in scores))


def _total_cost(board: list[dict[str, Any]]) -> float | None:
    costs = [
        row["total_cost_usd"] for row in board if row["total_cost_usd"] is not None or row["total_tokens_in"]
    ]
    return sum(costs) if costs and None not in costs else None


def _metric_table(
    catalog: Catalog, board: list[dict], names: Sequence[str], bars: bool = False
) -> dict[str, Any]:
    metrics = list(map(find_metric, names))
    rows = []
    for row in board:
        entries = [
            Entry(
                sheets.metric_cell(row, metric),
                _link(catalog, row, metric),
                _bar(row, metric) if bars else None,
            )
            for metric in metrics
        ]
        rows.append((sheets.key_cells(row, catalog.keys), catalog.listing(row), entries))
    return {"keys": catalog.keys, "headings": [metric.label for metric in metrics], "rows": rows}


def _count_table(catalog: Catalog, board: list[dict]) -> dict[str, Any]:
    rows = []
    for row in board:
        links = {name: catalog.listing(row, **_COUNT_FILTERS.get(name, {})) for name in COUNTS}
        entries = [Entry(sheets.Cell(f"{row[name]:,}"), link) for name, link in links.items()]
        rows.append((sheets.key_cells(row, catalog.keys), catalog.listing(row), entries))
    return {"keys": catalog.keys, "headings": list(COUNTS.values()), "rows": rows}


def _link(catalog: Catalog, row: dict[str, Any], metric: GroupMetric) -> str:
    column = next((column for start, column in _SORTED_BY.items() if metric.name.startswith(start)), None)
    return catalog.listing(row, sort=f"-{column or 'outcome'}")


def _bar(row: dict[str, Any], metric: GroupMetric) -> tuple[float, float, float] | None:
    value, low, high = (row[metric.name + suffix] for suffix in ("", "_low", "_high"))
    if value is None or metric.unit != "share":
        return None
    return (100 * value, 100 * (value if low is None else low), 100 * (value if high is None else high))


def _write_figures(
    folder: Folder, catalog: Catalog, series: list[charts.Series], squares: list, labels: list[str]
) -> dict[str, Markup]:
    drawn = {}
    with drawing.house_style():
        figures: dict[str, Figure | None] = {
            "leaderboard": paper_charts.leaderboard(series),
            "fast_p": charts.fast_p(series),
            "heat_map": paper_charts.heat_map(squares, labels) if len(labels) <= 100 else None,
            "speedup_vs_fusion": charts.speedup_against_fusion(series, catalog),
            "score_vs_cost": charts.score_against_cost(series),
            "success_by_turn": charts.success_by_turn(series),
            "time": charts.where_the_time_went(series, catalog),
        }
        for name, figure in figures.items():
            if figure is not None:
                svg = drawing.save(figure, "svg")
                folder.write(f"figures/{name}.svg", drawing.unlinked(svg))
                folder.write(f"figures/{name}.pdf", drawing.save(figure, "pdf"))
                drawn[name] = drawing.inline(svg)
    return drawn
