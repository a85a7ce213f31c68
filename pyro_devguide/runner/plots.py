"""The figures of a report, as SVG. They use no pyplot, and so no window and no global state."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_devguide.fitting.plots import COLOUR, SIZE, label_rows

WARNING = "#b45309"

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


def panel(plot: Callable[..., Figure], name: str, tree: Any, height: float) -> tuple[str, str]:
    """One site's panel from a method of a result, and the caption that its title held."""
    titles = []

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        plot([name], tree=tree, ax=axes)
        titles.append(axes.get_title())
        axes.set_title("")

    return svg(draw, SIZE[0], height), titles[0].removeprefix(name).removeprefix(": ")


def influence_plot(shapes: pd.Series, limit: float) -> str:
    def draw(figure: Figure) -> None:
        axes, k = figure.subplots(), shapes.clip(upper=3)
        colours = np.where(k > limit, WARNING, COLOUR)
        axes.scatter(range(1, len(k) + 1), k, 9, colours, linewidths=0, rasterized=len(k) > 500)
        axes.axhline(limit, color=WARNING, linestyle="--", linewidth=1)
        axes.set_xlabel("observation")

    return svg(draw, *SIZE)


def sweep_plot(table: pd.DataFrame) -> str:
    """The leave-one-out estimate, ELBO, Pareto k and time of each run, side by side."""

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, 4, sharey=True)
        titles = {"elpd": "LOO elpd (higher is better)", "elbo": "ELBO", "pareto_k": "Pareto k"}
        titles["seconds"] = "seconds"
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            values = table[column].astype(float)
            axes.plot(values, range(len(table)), "o", color=COLOUR, clip_on=False)
            axes.set_xlabel(title)
            axes.grid(axis="y", color="#e5e7eb")
            axes.locator_params(axis="x", nbins=4)
        elpd, error = (table[key].astype(float) for key in ("elpd", "se"))
        panels[0].hlines(range(len(table)), elpd - error, elpd + error, color=COLOUR)
        panels[2].axvline(0.7, color=WARNING, linestyle="--", linewidth=1)
        panels[3].set_xlim(left=0)
        label_rows(panels[0], list(table["run"]), 56)

    return svg(draw, 11, 0.9 + 0.25 * len(table))
