"""Whether chains agree and have mixed: R-hat and effective sample sizes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.mcmc.autocorrelation import effective_size, halves, normal_scores, r_hat
from pyro_devguide.thresholds import THRESHOLDS

_FEWEST_DRAWS = 4
_SUSPECTS = 4  # for each of seven scores


class Mixing(NamedTuple):
    """Rank-normalised figures (Vehtari et al., 2021) for each of some columns."""

    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> Mixing:
        """``draws`` has shape ``(chains, draws, columns)``. A constant's R-hat is NaN."""
        whole = _columns(draws)
        if whole.shape[2] < _FEWEST_DRAWS:
            return cls(*[np.full(len(whole), np.nan)] * 3)
        split = halves(whole)
        low, high = torch.from_numpy(
            np.quantile(whole.numpy(), [0.05, 0.95], (1, 2), keepdims=True)
        )
        tails = (effective_size((split <= end).double()) for end in (low, high))
        middle = torch.from_numpy(np.median(split.numpy(), (1, 2), keepdims=True))
        bulk, folded = normal_scores(split), normal_scores((split - middle).abs())
        figures = effective_size(bulk), torch.minimum(*tails), r_hat(bulk).fmax(r_hat(folded))
        return cls(*(each.numpy() for each in figures))

    def shortfall(self) -> np.ndarray:
        """About how many times as many draws each column needs. At most 1 is enough."""
        agreement = (self.r_hat - 1) / (THRESHOLDS.r_hat - 1)
        needed = np.maximum(
            agreement, THRESHOLDS.effective_draws / np.minimum(self.ess_bulk, self.ess_tail)
        )
        return np.nan_to_num(needed, nan=np.inf, posinf=np.inf)


def sd_errors(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of each column's sd, as a share of it.

    It is half that of the mean of the squared deviations.
    """
    columns = _columns(draws)
    deviations = columns - columns.mean((1, 2), keepdim=True)
    squares = (deviations / deviations.std((1, 2), correction=0, keepdim=True)).nan_to_num() ** 2
    errors = squares.std((1, 2), correction=0) / effective_size(halves(squares)).sqrt() / 2
    return errors.nan_to_num().numpy()


def _columns(draws: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(draws, -1, 0), dtype=np.float64))


def suspects(draws: Tensor, effects: Tensor) -> Tensor:
    """The columns of ``(chains, draws, columns)`` that may have mixed worst.

    Ranks take a millisecond for each column. Here all are ranked at once, by how much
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
