"""Matplotlib figures as inline SVG, in one style that stays readable 600 pixels wide."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from mpexp.reports.colours import PALETTE, policy_colour
from mpexp.reports.wording import printable, shortened

WIDTH = 6.4
"""A figure's width in inches, which is also the unit of the other lengths here."""
ROW = 0.21
LETTER = 0.072
LONGEST_LABEL = 34
LONGEST_LEGEND = 70
LEGEND_KEY = 0.45
"""An entry of a legend is this much wider than its text."""
REFERENCE, ALARM = policy_colour("float32"), "#dc2626"
CANDIDATE, SECOND, THIRD = PALETTE[:3]

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mpexp",
    # A layer's name may hold dollar signs.
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser draws the text, so a glyph that Matplotlib's font lacks does not matter. Nor does an empty axis.
        warnings.simplefilter("ignore")
        yield


def plot(height: float, left: float = 0.75) -> Axes:
    """Makes axes with fixed margins, because Matplotlib's automatic layout takes longer than the drawing."""
    top, bottom, right = 0.14, 0.48, 0.2
    total = height + top + bottom
    box = (left / WIDTH, bottom / total, 1 - (left + right) / WIDTH, height / total)
    return Figure(figsize=(WIDTH, total)).add_axes(box)


def label(name: str, width: int = LONGEST_LABEL) -> str:
    return shortened(" ".join(printable(name).split()), width)


def rows(names: list[str]) -> Axes:
    """Makes axes with one named row for each name, the first at the top."""
    labels = list(map(label, names))
    axes = plot(ROW * (len(names) + 0.5), left=0.25 + LETTER * max(map(len, labels)))
    axes.set_yticks(range(len(names)), labels)
    axes.set_ylim(len(names) - 0.3, -0.7)
    axes.tick_params(axis="y", length=0)
    return axes


def logarithmic(axis: Axis, decades: float) -> None:
    powers = LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,), numticks=9)
    axis.set_major_locator(powers if decades >= 0.7 else MaxNLocator(6, steps=(1, 2, 5, 10)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
    axis.set_minor_locator(NullLocator())


def _tick(value: float) -> str:
    return f"{value:g}" if 0.009 < value < 1001 else re.sub(r"\.?0*e\+?(-?)0?", r"e\1", f"{value:.2e}")


def add_legend(axes: Axes) -> Figure:
    """Puts the legend above the axes, in as many rows as its labels need, and makes the figure that much taller."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    handles, names = axes.get_legend_handles_labels()
    entries = {label(name, LONGEST_LEGEND): handle for name, handle in zip(names, handles, strict=True)}
    if not entries:
        return figure
    widths = [LETTER * len(name) + LEGEND_KEY for name in entries]
    columns = len(entries) if sum(widths) < WIDTH else max(int(WIDTH / max(widths)), 1)
    before = figure.get_figheight()
    after = before + 0.19 * math.ceil(len(entries) / columns)
    left, bottom, width, height = axes.get_position().bounds
    figure.set_figheight(after)
    axes.set_position((left, bottom * before / after, width, height * before / after))
    layout = {"ncols": columns, "borderpad": 0, "handlelength": 1.4, "columnspacing": 1.2}
    figure.legend(list(entries.values()), list(entries), loc="upper right", **layout)
    return figure


def svg(axes: Axes) -> Markup:
    """Gives the figure as inline SVG. Matplotlib escapes the text that it writes."""
    figure = add_legend(axes)
    stream = io.StringIO()
    figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(stream.getvalue()[stream.getvalue().index("<svg") :])
