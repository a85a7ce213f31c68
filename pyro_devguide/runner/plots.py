"""The figures of a report, as SVG. They use no pyplot, and so no window and no global state."""

import io
import warnings
from collections.abc import Callable
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

COLOUR = "#2563a8"
MAX_INTERVALS = 30
MAX_BAND_POINTS = 2000

_STYLE: Any = {
    "text.parse_math": False,  # A label with dollar signs is not a formula.
    "svg.fonttype": "none",  # The browser has fonts for more scripts than matplotlib.
    "svg.hashsalt": "report",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def svg(draw: Callable[[Figure], object], width: float, height: float) -> str:
    """Draw on a new figure of this size in inches."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(figure)
        figure.savefig(text := io.StringIO(), format="svg", dpi=150, metadata={"Date": None})
    return text.getvalue()


def posterior_plot(variable: Any) -> tuple[str, str]:
    """A histogram, intervals or a band, as suits the variable's size; and what it shows."""
    values = variable.values.reshape(variable.sizes["chain"] * variable.sizes["draw"], -1)
    count = values.shape[1]
    if count == 1:
        return svg(lambda figure: _histogram(figure.subplots(), values[:, 0]), 4.2, 2.4), "draws"
    stride = -(-count // MAX_BAND_POINTS)
    with np.errstate(invalid="ignore"):
        bounds = np.quantile(values[:, ::stride].astype(float), [0.05, 0.5, 0.95], axis=0)
    caption = "medians and 90% intervals"
    if count > MAX_INTERVALS:
        caption += f" of {count:,} values" + f", one in {stride} shown" * (stride > 1)
        return svg(lambda figure: _band(figure.subplots(), bounds, stride), 4.2, 2.4), caption
    ticks = product(*(variable[dim].values for dim in variable.dims[2:]))
    labels = [", ".join(map(str, tick)) for tick in ticks]
    height = max(2.4, 0.18 * count + 0.4)
    return svg(lambda figure: _intervals(figure.subplots(), bounds, labels), 4.2, height), caption


def _histogram(axes: Any, values: np.ndarray) -> None:
    values = values[np.isfinite(values)].astype(float)
    axes.hist(values, bins=40, color=COLOUR, histtype="stepfilled", alpha=0.8)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=6)


def _intervals(axes: Any, bounds: np.ndarray, labels: list[str]) -> None:
    low, median, high = bounds
    axes.hlines(range(len(labels)), low, high, color=COLOUR)
    axes.plot(median, range(len(labels)), "o", color=COLOUR, markersize=4)
    axes.locator_params(axis="x", nbins=5)
    _label_rows(axes, labels, 24)


def _band(axes: Any, bounds: np.ndarray, stride: int) -> None:
    low, median, high = bounds
    index = np.arange(len(median)) * stride
    axes.fill_between(index, low, high, color=COLOUR, alpha=0.25, linewidth=0, rasterized=True)
    axes.plot(index, median, color=COLOUR, linewidth=0.8)
    axes.set_xlabel("index")


def _label_rows(axes: Any, labels: list[str], limit: int) -> None:
    printable = ("".join(c if c.isprintable() else " " for c in label) for label in labels)
    short = [label if len(label) <= limit else f"{label[: limit - 1]}…" for label in printable]
    axes.set_yticks(range(len(labels)), short)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def sweep_plot(table: pd.DataFrame) -> str:
    """The ELBO, Pareto k and time of each run, side by side."""

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, 3, sharey=True)
        titles = {"elbo": "ELBO (higher is better)", "pareto_k": "Pareto k", "seconds": "seconds"}
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            values = table[column].astype(float)
            axes.plot(values, range(len(table)), "o", color=COLOUR, clip_on=False)
            axes.set_xlabel(title)
            axes.grid(axis="y", color="#e5e7eb")
            axes.locator_params(axis="x", nbins=4)
        panels[1].axvline(0.7, color="#b45309", linestyle="--", linewidth=1)
        panels[2].set_xlim(left=0)
        _label_rows(panels[0], list(table["run"]), 56)

    return svg(draw, 11, 0.9 + 0.25 * len(table))
