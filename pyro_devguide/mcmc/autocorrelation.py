"""R-hat and effective sample sizes (Vehtari et al., 2021), for many columns at once.

Draws have the shape ``(columns, chains, draws)``. The figures are ArviZ's, whose import would take
longer than most fits.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def halves(draws: Tensor) -> Tensor:
    """Each chain as two, so that one which drifts disagrees with itself."""
    half = draws.shape[2] // 2
    return torch.cat([draws[..., :half], draws[..., draws.shape[2] - half :]], 1)


def normal_scores(draws: Tensor) -> Tensor:
    """The normal quantiles of each column's ranks. Equal values share their mean rank."""
    flat = draws.flatten(1).contiguous()
    ordered = flat.sort().values
    ends = (torch.searchsorted(ordered, flat, right=right) for right in (False, True))
    ranks = (sum(ends) + 1).to(flat) / 2  # type: ignore[union-attr, attr-defined]
    scores = torch.special.ndtri((ranks - 3 / 8) / (flat.shape[1] + 1 / 4))
    return scores.where(~flat.isnan(), torch.nan).view(draws.shape)


def r_hat(draws: Tensor) -> Tensor:
    within, length = draws.var(2).mean(1), draws.shape[2]
    return ((length - 1) / length + draws.mean(2).var(1) / within).sqrt()


def effective_size(draws: Tensor) -> Tensor:
    """By Geyer's initial monotone sequence: sums of two lags, while positive and falling."""
    _, chains, length = draws.shape
    spectrum = torch.fft.rfft(draws - draws.mean(2, keepdim=True), 2 * length)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(1)
    covariances = torch.fft.irfft(power)[:, :length] / length
    within = covariances[:, :1] * length / (length - 1)
    total = covariances[:, :1] + draws.mean(2).var(1, keepdim=True)
    correlations = 1 - (within - covariances) / total
    correlations[:, 0] = 1
    even, odd = correlations[:, : max((length - 1) // 2, 1) * 2].unflatten(1, (-1, 2)).unbind(2)
    counted = (even + odd > 0).cumprod(1)
    counted[:, -1] = 0
    pairs = (counted * (even + odd).cummin(1).values).sum(1)
    time = 2 * pairs - 1 + even.gather(1, counted.sum(1, keepdim=True))[:, 0].clamp(min=0)
    sizes = chains * length / time.clamp(min=1 / math.log10(chains * length))
    return sizes.where(draws.amax((1, 2)) != draws.amin((1, 2)), chains * length)
