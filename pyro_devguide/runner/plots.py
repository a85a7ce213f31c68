"""The figures of a report, as SVG. They use no pyplot, and so no window and no global state."""

import io
import warnings
from collections.abc import Callable
from itertools import islice, product
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

COLOUR, PRIOR, WARNING = "#2563a8", "#9ca3af", "#b45309"
SIZE = 4.2, 2.4  # Inches. It fits a phone.
REPLICATES = 25
MAX_CHAINS = 8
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


def posterior_plot(variable: Any, prior: Any = None) -> tuple[str, str]:
    """A histogram, intervals or a band, as suits the variable's size; and what it shows."""
    values = _by_draw(variable)
    before = None if prior is None or prior.shape[2:] != variable.shape[2:] else _by_draw(prior)
    count = values.shape[1]
    if count == 1:
        return svg(lambda figure: _histogram(figure.subplots(), values, before), *SIZE), "draws"
    stride = -(-count // MAX_BAND_POINTS)
    bounds = [_bounds(each[:, ::stride]) for each in (values, before) if each is not None]
    caption = "medians and 90% intervals"
    if count > MAX_INTERVALS:
        caption += f" of {count:,} values" + f", one in {stride} shown" * (stride > 1)
        return svg(lambda figure: _band(figure.subplots(), stride, *bounds), *SIZE), caption
    labels, height = _entries(variable), max(SIZE[1], 0.18 * count + 0.4)
    return svg(lambda f: _intervals(f.subplots(), labels, *bounds), SIZE[0], height), caption


def replicate_plot(observed: Any, drawn: Any) -> tuple[str, str]:
    """Histograms of the data and of some replicates, and how well the replicates cover the data."""
    data = np.broadcast_to(observed.values, drawn.shape[2:]).ravel().astype(float)
    replicates = _by_draw(drawn)[:, np.isfinite(data)]
    data = data[np.isfinite(data)]
    low, _, high = _bounds(replicates)
    some = replicates[:: max(1, len(replicates) // REPLICATES)]

    def draw(figure: Figure) -> None:
        axes, bins = figure.subplots(), _bins(data, some)
        for replicate in some:
            axes.stairs(
                np.histogram(replicate, bins)[0], bins, color=COLOUR, alpha=0.25, baseline=None
            )
        axes.stairs(np.histogram(data, bins)[0], bins, color="black", linewidth=1.8, baseline=None)
        axes.locator_params(nbins=6)

    covered = ((low <= data) & (data <= high)).sum() / max(1, len(data))
    return svg(draw, *SIZE), f"{covered:.0%} of the data lie in their 90% intervals"


def influence_plot(shapes: pd.Series, limit: float) -> str:
    def draw(figure: Figure) -> None:
        axes, k = figure.subplots(), shapes.clip(upper=3)
        colours = np.where(k > limit, WARNING, COLOUR)
        axes.scatter(range(1, len(k) + 1), k, 9, colours, linewidths=0, rasterized=len(k) > 500)
        axes.axhline(limit, color=WARNING, linestyle="--", linewidth=1)
        axes.set_xlabel("observation")

    return svg(draw, *SIZE)


def rank_plot(variable: Any) -> tuple[str, str]:
    """For the entry on whose ranks the chains differ most."""
    chains, length = variable.shape[:2]
    stride = -(-variable[0, 0].size // MAX_BAND_POINTS)
    ranks = pd.DataFrame(_by_draw(variable)[:, ::stride]).rank(pct=True).to_numpy()
    ranks = np.nan_to_num(ranks).reshape(chains, length, -1)
    worst = int(ranks.mean(1).var(0).argmax())
    bins = np.linspace(0, 1, max(2, min(20, length // 20)) + 1)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for chain, each in enumerate(ranks[:MAX_CHAINS, :, worst]):
            heights = 0.5 * np.histogram(each, bins, density=True)[0]
            axes.stairs(chain + heights, bins, baseline=chain, fill=True, color=COLOUR, alpha=0.8)
            axes.axhline(chain + 0.5, color="black", linestyle=":", linewidth=0.6)
        axes.set(xlabel="rank", ylabel="chain", xticks=[], yticks=[])

    entry = f"at {_entries(variable, worst * stride)[0]}" if variable.ndim > 2 else ""
    shown = f"{MAX_CHAINS} of {chains} chains" if chains > MAX_CHAINS else ""
    return svg(draw, *SIZE), ", ".join(filter(None, [entry, shown]))


def _by_draw(variable: Any) -> np.ndarray:
    return variable.values.reshape(variable.sizes["chain"] * variable.sizes["draw"], -1).astype(
        float
    )


def _bounds(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.quantile(values, [0.05, 0.5, 0.95], axis=0)


def _entries(variable: Any, first: int = 0) -> list[str]:
    ticks = product(*(variable[dim].values for dim in variable.dims[2:]))
    return [", ".join(map(str, tick)) for tick in islice(ticks, first, first + MAX_INTERVALS)]


def _bins(data: np.ndarray, others: np.ndarray) -> np.ndarray:
    """They cover the data, and the bulk of the others as far as that leaves the data in sight."""
    low, high = (data.min(), data.max()) if len(data) else (0.0, 1.0)
    if len(others := others[np.isfinite(others)]):
        reach = (high - low or 1.0) / 2
        ends = np.clip(np.quantile(others, [0.005, 0.995]), low - reach, high + reach)
        low, high = min(low, ends[0]), max(high, ends[1])
    if (
        high - low <= 40
        and np.array_equal(data, data.round())
        and np.array_equal(others, others.round())
    ):
        return np.arange(np.floor(low) - 0.5, high + 1)
    return np.histogram_bin_edges([low, high], int(np.clip(np.sqrt(len(data)) * 1.5, 6, 40)))


def _histogram(axes: Any, values: np.ndarray, prior: np.ndarray | None) -> None:
    values = values[np.isfinite(values)]
    bins = _bins(values, values if prior is None else prior)
    for draws, colour in [(values, COLOUR), (prior, PRIOR)]:
        if draws is not None and draws.size:
            shares = np.histogram(draws, bins)[0] / draws.size
            axes.stairs(shares, bins, fill=True, color=colour, alpha=0.7)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=6)


def _intervals(axes: Any, labels: list[str], bounds: np.ndarray, prior: Any = None) -> None:
    low, median, high = bounds
    axes.hlines(range(len(labels)), low, high, color=COLOUR)
    axes.plot(median, range(len(labels)), "o", color=COLOUR, markersize=4)
    if prior is not None:  # A wide prior runs off the plot, rather than squeeze the posterior.
        axes.margins(x=0.25)
        axes.set_xlim(axes.get_xlim())
        axes.hlines(range(len(labels)), prior[0], prior[2], PRIOR, linewidth=5, alpha=0.4, zorder=0)
    axes.locator_params(axis="x", nbins=5)
    _label_rows(axes, labels, 24)


def _band(axes: Any, stride: int, bounds: np.ndarray, prior: Any = None) -> None:
    low, median, high = bounds
    index = np.arange(len(median)) * stride
    axes.fill_between(index, low, high, color=COLOUR, alpha=0.25, linewidth=0, rasterized=True)
    axes.plot(index, median, color=COLOUR, linewidth=0.8)
    if prior is not None:
        axes.set_ylim(axes.get_ylim())
        options = {"alpha": 0.2, "linewidth": 0, "rasterized": True, "zorder": 0}
        axes.fill_between(index, prior[0], prior[2], color=PRIOR, **options)
    axes.set_xlabel("index")


def _label_rows(axes: Any, labels: list[str], limit: int) -> None:
    printable = ("".join(c if c.isprintable() else " " for c in label) for label in labels)
    short = [label if len(label) <= limit else f"{label[: limit - 1]}…" for label in printable]
    axes.set_yticks(range(len(labels)), short)
    axes.set_ylim(len(labels) - 0.5, -0.5)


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
        _label_rows(panels[0], list(table["run"]), 56)

    return svg(draw, 11, 0.9 + 0.25 * len(table))
