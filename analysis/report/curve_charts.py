"""The best kernel so far against what was spent, with a panel for each resource."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kernelsweep.analysis.episodes import is_in, numbers
from kernelsweep.analysis.report import drawing
from kernelsweep.analysis.report.charts import MAX_BANDS, ChartSeries
from kernelsweep.analysis.views.curves import RESOURCES, Curves

_LABELS = {"speedup_geomean": "Best speedup so far", "fast_1": "fast_1 so far"}


def against_budget(
    series: Sequence[ChartSeries], curves: Curves, table: pa.Table, metric: str
) -> Figure | None:
    """`table` is the curves' own, where each budget has a row for each group."""
    panels = {}
    for resource in curves.resources():
        rows = table.filter(is_in(table, "resource", [resource]))
        names = ("budget", metric, f"{metric}_low", f"{metric}_high")
        panel = np.array([numbers(rows, name).reshape(-1, len(curves.groups.members)).T for name in names])
        if not np.isnan(panel[1, [each.number for each in series]]).all():
            panels[resource] = panel
    if not panels:
        return None
    figure = drawing.new_figure(max(5.4, 0.6 + 2.5 * len(panels)), 2.9)
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (resource, panel) in zip(all_axes, panels.items(), strict=True):
        reach = curves.reach(resource)
        for each in series:
            _curve(axes, each, panel[:, each.number], reach[each.number], banded=len(series) <= MAX_BANDS)
        axes.axvline(curves.equal_budget(resource), color=drawing.FAINT, linewidth=0.8, linestyle=":")
        _budget_axis(axes, resource, np.array(reach))
    if metric == "fast_1":
        drawing.share_axis(all_axes[0], "y")
    else:
        drawn = np.concatenate([[1.0], *(panel[1:].ravel() for panel in panels.values())])
        drawing.log_axis(all_axes[0], "y", np.nanmin(drawn) / 1.15, np.nanmax(drawn) * 1.15)
    all_axes[0].set_ylabel(f"{_LABELS[metric]}, on tool seeds")
    keys = [Line2D([], [], color=each.colour, linestyle=each.dash, marker=each.marker) for each in series]
    drawing.add_legend(figure, keys, [each.label for each in series])
    return figure


def _curve(axes: Axes, each: ChartSeries, columns: np.ndarray, reach: float, banded: bool) -> None:
    """A marker stands where the group's last episode ended. From there on, the line is faint."""
    budgets, values, low, high = columns
    look: dict[str, Any] = {"where": "post", "color": each.colour, "linestyle": each.dash, "linewidth": 1.6}
    running, ended = budgets <= reach, budgets >= reach
    axes.step(budgets[running], values[running], **look)
    axes.step(budgets[ended], values[ended], alpha=0.3, **look)
    axes.plot(budgets[ended][:1], values[ended][:1], color=each.colour, marker=each.marker, markersize=4.5)
    if banded:
        axes.fill_between(budgets, low, high, running, step="post", color=each.colour, alpha=0.1, linewidth=0)


def _budget_axis(axes: Axes, resource: str, reach: np.ndarray) -> None:
    axes.set(
        xlabel=f"{RESOURCES[resource].capitalize()} spent by an episode", xlim=(0, np.nanmax(reach) * 1.04)
    )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=resource in ("turns", "tokens")))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
