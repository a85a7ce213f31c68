"""Whether chains agree and have mixed: R-hat and effective sample sizes, from ``arviz-stats``."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.thresholds import THRESHOLDS

_SUSPECTS = 4  # for each of seven scores


class Mixing(NamedTuple):
    """Rank-normalised figures (Vehtari et al., 2021) for each of some columns."""

    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> Mixing:
        """``draws`` has shape ``(chains, draws, columns)``. A constant's R-hat is NaN."""
        from arviz_stats.base import array_stats

        columns = np.ascontiguousarray(np.moveaxis(draws, -1, 0), dtype=np.float64)
        with np.errstate(invalid="ignore", divide="ignore"):
            return cls(
                array_stats.ess(columns, method="bulk"),
                array_stats.ess(columns, method="tail", prob=0.05),
                array_stats.rhat(columns),
            )

    def shortfall(self) -> np.ndarray:
        """About how many times as many draws each column needs. At most 1 is enough."""
        agreement = (self.r_hat - 1) / (THRESHOLDS.r_hat - 1)
        needed = np.maximum(
            agreement, THRESHOLDS.effective_draws / np.minimum(self.ess_bulk, self.ess_tail)
        )
        return np.nan_to_num(needed, nan=np.inf, posinf=np.inf)


def sd_errors(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of each column's sd, as a share of it.

    It is half that of the mean of the squared deviations. ``arviz-stats`` has its own, which
    before version 1.3.2 took the effective size of the values for that of their squares.
    """
    from arviz_stats.base import array_stats

    columns = np.moveaxis(draws, -1, 0)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        deviations = columns - columns.mean((1, 2), keepdims=True)
        squares = np.nan_to_num(deviations / deviations.std((1, 2), keepdims=True)) ** 2
        sizes = array_stats.ess(np.ascontiguousarray(squares), method="mean")
        return np.nan_to_num(squares.std((1, 2)) / np.sqrt(sizes) / 2)


def suspects(draws: Tensor, effects: Tensor) -> Tensor:
    """The columns of ``(chains, draws, columns)`` that may have mixed worst.

    ``arviz-stats`` takes milliseconds for each column. Here all are ranked at once, by how much
    the means of stretches of a chain differ: in the bulk, in spread, and in each tail. Those
    that are ``effects`` are also ranked by their kurtosis.
    """
    chains, count, _ = draws.shape
    varying = (draws.amax((0, 1)) != draws.amin((0, 1))).nonzero()[:, 0]  # Not a factor's zeros.
    if len(varying) <= 8 * _SUSPECTS:
        return varying.cpu() if len(varying) else torch.arange(1, device="cpu")
    scores = []
    for part in varying.split(256):
        columns = draws[..., part].flatten(0, 1).T.float().contiguous()
        sample = columns[:, :: max(1, columns.shape[1] // 1000)].sort().values
        low, median, high = (sample[:, int(q * sample.shape[1]), None] for q in (0.05, 0.5, 0.95))
        bulk = columns.clamp(1.3 * low - 0.3 * median, 1.3 * high - 0.3 * median)
        series = [bulk, (bulk - median).abs(), (columns <= low).float(), (columns <= high).float()]
        found = []
        for each, pieces in zip([*series[:2], *series], (2, 2, 10, 10, 10, 10), strict=True):
            whole = each.view(len(each), chains, count)[..., : count // pieces * pieces]
            means = whole.reshape(len(each), chains * pieces, -1).mean(-1)
            found.append(means.var(-1) / each.var(-1))
        standard = (columns - median) / columns.std(-1, keepdim=True)
        found.append(standard.square().square().mean(-1).where(effects[part], 0.0))
        scores.append(torch.stack(found).nan_to_num(torch.inf))
    return varying[torch.cat(scores, 1).topk(_SUSPECTS).indices].cpu().unique()
