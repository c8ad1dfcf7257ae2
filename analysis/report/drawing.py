"""How every figure looks, and how it is saved: as SVG and PDF for a paper, and inline for the page."""

import contextlib
import io
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

import matplotlib
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from kernelsweep.analysis.output.wording import TIMES

# `inline` swaps these three for CSS variables, so that figures follow the page's dark theme.
INK, FAINT, GRID = "#1c2128", "#59636e", "#e2e6ea"
# Each colour stands out on white and on near-black.
PALETTE = (
    "#2f7de1",
    "#e8710a",
    "#12a37f",
    "#d6458f",
    "#8f6be8",
    "#b59a00",
    "#17a5c7",
    "#d9453d",
    "#7d8b99",
    "#6aa121",
)
Dash = Literal["-", "--", ":", "-."]
DASHES: tuple[Dash, ...] = get_args(Dash)
MARKERS = ("o", "s", "^", "D")

_LABEL_CHARS = 120
_STYLE: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 8.5,
    "text.parse_math": False,  # a name with dollar signs is not a formula
    "svg.fonttype": "none",
    "svg.hashsalt": "kernelsweep",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "grid.color": GRID,
    **dict.fromkeys(("text.color", "axes.labelcolor"), INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), FAINT),
}


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Also keeps a user's matplotlibrc, which may ask for LaTeX, out of the figures."""
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def new_figure(width: float = 5.4, height: float = 3.1) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def short(label: str) -> str:
    half = _LABEL_CHARS // 2
    return label if len(label) <= _LABEL_CHARS else f"{label[: half - 1]}…{label[-half:]}"


def wrapped(label: str, width: int = 40) -> str:
    """Only between words, so that a name is never broken."""
    return textwrap.fill(label, width, break_long_words=False, break_on_hyphens=False)


def inches(labels: Iterable[str], points: float = 8.5) -> float:
    """About the width of their longest line."""
    return 0.6 * points / 72 * max((len(line) for label in labels for line in label.split("\n")), default=0)


def name_rows(figure: Figure, axes: Axes, labels: Iterable[str]) -> None:
    """On the y axis, from the top down. The figure grows, so that long names do not squeeze the plot."""
    names = [wrapped(label) for label in labels]
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    figure.set_figwidth(figure.get_figwidth() + max(0.0, inches(names) - 2))


def add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    """Below the axes. The figure grows to hold it."""
    labels = [wrapped(label, 72) for label in labels]
    needed = inches(labels, 8) + 0.55
    figure.set_figwidth(max(figure.get_figwidth(), needed))
    columns = min(5, int(figure.get_figwidth() / needed))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.17 * math.ceil(lines / columns))
    legend = figure.legend(handles, ["x"] * len(labels), loc="outside lower center", ncols=columns)
    # Set afterwards, because a legend drops a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def share_axis(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}lim": (-0.03, 1.03)})
    getattr(axes, f"{which}axis").set_major_formatter(ticker.PercentFormatter(1, decimals=0))


def log_axis(axes: Axes, which: str, low: float, high: float, pattern: str = "{}" + TIMES) -> None:
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low, high)})
    axis: Axis = getattr(axes, f"{which}axis")
    steps = (
        (1.0,) if high / low > 300 else (1.0, 2.0, 5.0) if high / low > 8 else (1.0, 1.5, 2.0, 3.0, 5.0, 7.0)
    )
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=9))
    axis.set_major_formatter(
        lambda value, _: pattern.format(f"{value:,.0f}" if value >= 100 else f"{value:g}")
    )
    axis.set_minor_locator(ticker.NullLocator())


def save(figure: Figure, form: str) -> bytes:
    data = io.BytesIO()
    undated = {"Date": None} if form == "svg" else {"CreationDate": None}
    figure.savefig(data, format=form, metadata=undated, transparent=True, dpi=200)
    figure.set_layout_engine("none")  # the next format reuses the layout
    return data.getvalue()


def unlinked(svg: bytes) -> bytes:
    """The links on points lead nowhere outside the report."""
    return re.sub(rb"<a [^>]*>|</a>", b"", svg)


def inline(svg: bytes) -> Markup:
    """matplotlib has escaped the text in it."""
    text = svg.decode()
    text = re.sub(r"<metadata>.*?</metadata>", "", text[text.index("<svg") :], flags=re.DOTALL)
    text = re.sub(r'<g id="[^"]*"', "<g", text)
    text = re.sub(r'<a ([^>]*?)( target="_blank")?>', r'<a \1 tabindex="-1">', text)
    for colour, name in ((INK, "ink"), (FAINT, "faint"), (GRID, "line")):
        text = text.replace(f": {colour}", f": var(--{name})")
    return Markup(text)
