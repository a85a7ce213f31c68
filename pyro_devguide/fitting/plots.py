"""The figures of a result, from its tree. What draws a panel returns its caption."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOUR, PRIOR = "#2563a8", "#9ca3af"
SIZE = 4.2, 2.4  # Inches. It fits a phone.
REPLICATES = 25
MAX_CHAINS = 8
MAX_INTERVALS = 30
MAX_BAND_POINTS = 2000
MAX_PANELS = 24
_COLUMNS = 3


def plot_posterior(tree: Any, sites: Sequence[str] | None, ax: Any) -> Figure:
    draws, priors = tree["posterior"], tree["prior"].data_vars if "prior" in tree else {}
    names = _variables(draws, sites)
    height = max((height_of(draws[name]) for name in names), default=SIZE[1])
    return _panels(names, lambda axes, n: _posterior(axes, draws[n], priors.get(n)), ax, height)


def plot_predictive(tree: Any, sites: Sequence[str] | None, ax: Any) -> Figure:
    if "posterior_predictive" not in tree:
        raise ValueError("There are no replicates to plot: no observed site can be drawn.")
    observed, drawn = tree["observed_data"], tree["posterior_predictive"]
    names = _variables(observed, sites)
    return _panels(names, lambda axes, name: _replicates(axes, observed[name], drawn[name]), ax)


def plot_ranks(tree: Any, sites: Sequence[str] | None, ax: Any) -> Figure:
    draws = tree["posterior"]
    return _panels(_variables(draws, sites), lambda axes, name: _ranks(axes, draws[name]), ax)


def _variables(group: Any, sites: Sequence[str] | None) -> list[str]:
    if sites is None:
        return most_telling({name: group.variables[name].size for name in group.data_vars})
    names = [name.replace("/", ".") for name in ([sites] if isinstance(sites, str) else sites)]
    if unknown := [name for name in names if name not in group.data_vars]:
        raise ValueError(
            f"There is no {unknown[0]!r} to plot; the first few are {[*group.data_vars][:10]}."
        )
    return names


def _panels(
    names: Sequence[str], draw: Callable[[Axes, str], str], ax: Any, height: float = SIZE[1]
) -> Figure:
    """A titled panel for each name, on one or more axes ``ax`` or in a new figure."""
    if not names:
        raise ValueError("There is no site to plot.")
    if ax is None:
        import matplotlib.pyplot as plt

        columns, rows = min(len(names), _COLUMNS), math.ceil(len(names) / _COLUMNS)
        figure = plt.figure(
            figsize=(SIZE[0] * columns, (height + 0.3) * rows), layout="constrained"
        )
        ax = [figure.add_subplot(rows, columns, place + 1) for place in range(len(names))]
    if len(axes := np.ravel(ax)) < len(names):
        raise ValueError(
            f"ax has {len(axes)} axes for {len(names)} sites. Choose some with sites=."
        )
    for name, each in zip(names, axes, strict=False):
        title = ": ".join(filter(None, [name, draw(each, name)]))
        each.set_title(title, fontsize="medium", parse_math=False)
    return axes[0].figure


def most_telling(sizes: dict[str, int]) -> list[str]:
    """The first variables and the largest, in the model's order."""
    names = [name for name in sizes if sizes[name]]
    first, rest = names[: MAX_PANELS // 2], names[MAX_PANELS // 2 :]
    largest = set(sorted(rest, key=lambda name: -sizes[name])[: MAX_PANELS // 2])
    return first + [name for name in rest if name in largest]


def height_of(variable: Any) -> float:
    """The inches that its posterior needs."""
    count = math.prod(variable.shape[2:])
    return max(SIZE[1], 0.18 * count + 0.4) if count <= MAX_INTERVALS else SIZE[1]


def _posterior(axes: Axes, variable: Any, prior: Any = None) -> str:
    """A histogram, intervals or a band, as suits the variable's size."""
    values = _by_draw(variable)
    before = None if prior is None or prior.shape[2:] != variable.shape[2:] else _by_draw(prior)
    if (count := values.shape[1]) == 1:
        _histogram(axes, values, before)
        return "draws"
    stride = -(-count // MAX_BAND_POINTS)
    bounds = [_bounds(each[:, ::stride]) for each in (values, before) if each is not None]
    if count <= MAX_INTERVALS:
        _intervals(axes, _entries(variable), *bounds)
        return "medians and 90% intervals"
    _band(axes, stride, *bounds)
    return f"medians and 90% intervals of {count:,} values" + f", one in {stride} shown" * (
        stride > 1
    )


def _replicates(axes: Axes, observed: Any, drawn: Any) -> str:
    """Histograms of the data, in black, and of some replicates."""
    data = np.broadcast_to(observed.values, drawn.shape[2:]).ravel().astype(float)
    draws = _by_draw(drawn)[:, np.isfinite(data)]
    data = data[np.isfinite(data)]
    some = draws[:: max(1, len(draws) // REPLICATES)]
    bins = _bins(data, some)
    for each in some:
        axes.stairs(np.histogram(each, bins)[0], bins, color=COLOUR, alpha=0.25, baseline=None)
    axes.stairs(np.histogram(data, bins)[0], bins, color="black", linewidth=1.8, baseline=None)
    axes.locator_params(nbins=6)
    low, _, high = _bounds(draws)
    covered = ((low <= data) & (data <= high)).sum() / max(1, len(data))
    return f"{covered:.0%} of the data lie in their 90% intervals"


def _ranks(axes: Axes, variable: Any) -> str:
    """For the entry on whose ranks the chains differ most."""
    import pandas as pd

    chains, length = variable.shape[:2]
    stride = -(-variable[0, 0].size // MAX_BAND_POINTS)
    shares = pd.DataFrame(_by_draw(variable)[:, ::stride]).rank(pct=True).to_numpy()
    shares = np.nan_to_num(shares).reshape(chains, length, -1)
    worst = int(shares.mean(1).var(0).argmax())
    bins = np.linspace(0, 1, max(2, min(20, length // 20)) + 1)
    for chain, each in enumerate(shares[:MAX_CHAINS, :, worst]):
        heights = 0.5 * np.histogram(each, bins, density=True)[0]
        axes.stairs(chain + heights, bins, baseline=chain, fill=True, color=COLOUR, alpha=0.8)
        axes.axhline(chain + 0.5, color="black", linestyle=":", linewidth=0.6)
    axes.set(xlabel="rank", ylabel="chain", xticks=[], yticks=[])
    entry = f"at {_entries(variable, worst * stride)[0]}" if variable.ndim > 2 else ""
    shown = f"{MAX_CHAINS} of {chains} chains" if chains > MAX_CHAINS else ""
    return ", ".join(filter(None, [entry, shown]))


def plot_loss(losses: Tensor, ax: Axes | None) -> Axes:
    """Draw each step's loss and a running mean, on a scale that early losses do not flatten."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(7, 3.5), layout="constrained")[1]
    values = losses.numpy()
    steps = np.arange(1, len(values) + 1)[np.isfinite(values)]
    values = values[np.isfinite(values)]
    ax.set(xlabel="step", ylabel="loss (negative ELBO)")
    ax.plot(steps, values, color="C0", alpha=0.3, linewidth=0.6, label="each step")
    if len(values) >= 20:
        window = max(5, len(values) // 50)
        smooth = np.convolve(values, np.full(window, 1 / window), mode="valid")
        ax.plot(steps[window // 2 :][: len(smooth)], smooth, color="C0", label=f"mean of {window}")
        low, high = values.min(), np.quantile(values[len(values) // 10 :], 0.995)
        if high > low:
            ax.set_ylim(low - 0.1 * (high - low), high + 0.6 * (high - low))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.legend(frameon=False, loc="upper right")
    return ax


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
    label_rows(axes, labels, 24)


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


def label_rows(axes: Any, labels: list[str], limit: int) -> None:
    printable = ("".join(c if c.isprintable() else " " for c in label) for label in labels)
    short = [label if len(label) <= limit else f"{label[: limit - 1]}…" for label in printable]
    axes.set_yticks(range(len(labels)), short, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
