"""How every figure looks, and how it is saved: as SVG and PDF for a paper, and inline for the page."""

import contextlib
import io
import logging
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from kernelsweep.analysis.output.wording import TIMES

# On the page these three become the theme's colours.
INK, FAINT, GRID = "#1c2128", "#59636e", "#e2e6ea"
# Each stands out on white and on near-black.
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
DASHES = ("-", "--", ":", "-.")
MARKERS = ("o", "s", "^", "D")

_LABEL_CHARS = 72
_STYLE: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 8.5,
    "text.parse_math": False,  # a name with dollar signs is not a formula
    "svg.fonttype": "none",
    "svg.hashsalt": "kernelsweep",
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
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


def short(label: str, limit: int = _LABEL_CHARS) -> str:
    half = limit // 2
    return label if len(label) <= limit else f"{label[: half - 1]}…{label[-half:]}"


def two_lines(label: str) -> str:
    """For an axis, where a long name would squeeze the plot."""
    return label if len(label) <= 40 else textwrap.fill(label, len(label) // 2 + 8, break_on_hyphens=False)


def add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    """Below the axes. The figure grows to hold it."""
    columns = max(1, min(3, 78 // (max(map(len, labels)) + 7)))
    figure.set_figheight(figure.get_figheight() + 0.17 * -(-len(labels) // columns))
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
    steps = (1.0,) if high / low > 300 else (1.0, 2.0, 5.0)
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
