"""The leaderboard and the heat map as figures. The page shows both as tables, which can be clicked."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kernelsweep.analysis.output.wording import TIMES
from kernelsweep.analysis.report import drawing
from kernelsweep.analysis.report.charts import Series
from kernelsweep.analysis.report.drawing import add_legend, log_axis, new_figure, share_axis, short
from kernelsweep.analysis.report.heat_map import STEPS, Square
from kernelsweep.analysis.stats.lookup import UNFLAGGED, find_metric

_PANELS = ("correctness", "fast_1", "speedup_geomean")
_SHADES = ("#d9730d", "#f0a860", "#fad9b5", "#dfe9e6", "#b3d4f5", "#6aa9e9", "#1f6fd0")
_FAILED, _UNTIMED = "#59636e", "#b9a6e8"
_MAX_NAMED_PROBLEMS = 80


def leaderboard(series: Sequence[Series]) -> Figure | None:
    if not series:
        return None
    figure = new_figure(8.4, 0.8 + 0.36 * len(series))
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, name in zip(panels, _PANELS, strict=True):
        drawn = [
            value for place, each in enumerate(series) for value in _pair_of_points(axes, each, name, place)
        ]
        if name == "speedup_geomean":
            log_axis(axes, "x", min([0.7, *drawn]) / 1.2, max([1.8, *drawn]) * 1.2)
            axes.axvline(1, color=drawing.FAINT, linewidth=0.8)
        else:
            share_axis(axes, "x")
        axes.set_xlabel(find_metric(name).label)
        axes.grid(axis="y", visible=False)
    panels[0].set_yticks(
        range(len(series)), [drawing.two_lines(f"{each.label}, n={len(each.rows)}") for each in series]
    )
    panels[0].set_ylim(len(series) - 0.5, -0.5)
    keys = [
        Line2D([], [], color=drawing.FAINT, marker="o", markerfacecolor=face)
        for face in (drawing.FAINT, "white")
    ]
    add_legend(figure, keys, ["all submissions", "unflagged only"])
    return figure


def _pair_of_points(axes: Axes, each: Series, name: str, place: int) -> list[float]:
    drawn = []
    for column, offset, face in ((name, -0.15, each.colour), (name + UNFLAGGED, 0.15, "white")):
        value, low, high = (each.board[column + suffix] for suffix in ("", "_low", "_high"))
        if low is not None:
            axes.plot([low, high], [place + offset] * 2, color=each.colour, linewidth=1.2)
        if value is not None:
            axes.plot(value, place + offset, "o", color=each.colour, markerfacecolor=face, markersize=4.5)
        drawn += [number for number in (value, low, high) if number is not None]
    return drawn


def heat_map(rows: Sequence[tuple[str, list[Square | None]]], labels: Sequence[str]) -> Figure | None:
    colours = np.array([[_colour(square) for square in squares] for _, squares in rows]).T
    if np.isnan(colours).all():
        return None
    named = len(rows) <= _MAX_NAMED_PROBLEMS
    figure = new_figure(min(15, max(5.4, 3 + 0.2 * len(rows))), (2.8 if named else 1) + 0.3 * len(labels))
    axes = figure.subplots()
    palette = ListedColormap([*_SHADES, _FAILED, _UNTIMED])
    gaps = {"edgecolors": "white", "linewidth": 0.5} if named else {"rasterized": True}
    axes.pcolormesh(colours, cmap=palette, vmin=-0.5, vmax=palette.N - 0.5, **gaps)  # type: ignore[arg-type]
    doubted = np.argwhere([[bool(square and square.doubted) for square in squares] for _, squares in rows])
    x, y = doubted.T + 0.5
    axes.scatter(x, y, marker="x", color=drawing.INK, s=14 if named else 3, linewidths=0.8)
    axes.set_yticks(np.arange(len(labels)) + 0.5, [drawing.two_lines(short(label)) for label in labels])
    names = [short(label, 34) for label, _ in rows] if named else []
    axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=90)
    axes.set(xlabel=f"{len(rows)} problems", ylim=(len(labels), 0))
    axes.grid(visible=False)
    keys = dict(zip(shade_labels(), _SHADES, strict=True)) | {"none correct": _FAILED, "not timed": _UNTIMED}
    cross = Line2D([], [], color=drawing.INK, marker="x", linestyle="")
    add_legend(figure, [*(Patch(color=colour) for colour in keys.values()), cross], [*keys, "flagged"])
    return figure


def shade_labels() -> list[str]:
    between = (f"{low} to {high}" for low, high in itertools.pairwise(STEPS))
    return [label + TIMES for label in (f"under {STEPS[0]}", *between, f"from {STEPS[-1]}")]


def _colour(square: Square | None) -> float:
    if square is None or not square.scored:
        return np.nan
    return len(_SHADES) + bool(square.correct) if square.shade is None else square.shade
