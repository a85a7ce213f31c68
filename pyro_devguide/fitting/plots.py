"""The plot of a fit's losses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
