"""SVG charts. A runtime has the same colour in all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

COLOURS = {
    "ringfence": "#d55e00",
    "tokio, common": "#56b4e9",
    "tokio": "#0072b2",
    "monoio": "#009e73",
    "compio": "#cc79a7",
    "glommio": "#e69f00",
}
# Text stays text, and the same figures give the same file.
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ringfence", "font.size": 9})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})


def colour(name: str) -> str:
    return next((code for start, code in COLOURS.items() if name.startswith(start)), "#777777")


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def bars(
    path: Path, panels: Mapping[str, Mapping[str, float | None]], label: str = "{:,.0f}"
) -> None:
    """One panel for each title, with a bar for each entry that has a value."""
    height = 0.7 + 0.3 * max(map(len, panels.values()))
    figure = Figure(figsize=(8, height * len(panels)), layout="constrained")
    for index, (title, values) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, index)
        known = {name: value for name, value in values.items() if value is not None}
        drawn = axes.barh(list(known), list(known.values()), color=list(map(colour, known)))
        axes.bar_label(drawn, fmt=label, padding=3)
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.1)
    save(figure, path)


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    #: For each entry, its y by x. A name that ends in a bracket is a variant, and is dashed.
    series: Mapping[str, Mapping[float, float]]
    log_x: bool = False


def lines(path: Path, panels: Sequence[Panel]) -> None:
    """Panels of lines, three to a row, with the legend of the first."""
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(10, 0.6 + 2.8 * rows), layout="constrained")
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, title=panel.title, xlabel=panel.x_label)
        for order, (name, points) in enumerate(panel.series.items()):
            style = "x--" if name.endswith(")") else "o-"
            # Each line is thinner than the one beneath it, so equal lines all show.
            width = 1.2 + 0.5 * (len(panel.series) - 1 - order)
            (line,) = axes.plot(list(points), list(points.values()), style, label=name)
            line.set(color=colour(name), linewidth=width, markersize=3 + width)
        if panel.log_x:
            ticks = sorted({x for points in panel.series.values() for x in points})
            axes.set_xscale("log")
            axes.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
            axes.xaxis.set_minor_locator(NullLocator())
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
        if index == 1 and len(panel.series) > 1:
            figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save(figure, path)
