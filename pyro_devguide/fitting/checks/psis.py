"""Pareto-smoothed importance sampling (Vehtari et al., 2024), for many sets of weights at once.

``arviz-stats`` takes a millisecond for each set, and leave-one-out has one for every row.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_devguide.thresholds import THRESHOLDS

_LEAST_DRAWS = 25
_ROUNDING = 0.5  # nats. Within this range, ties come from rounding and not from underflow.
_AT_ONCE = 64  # Tails, so that their grid stays in the processor's cache.


def k_threshold(count: int) -> float:
    """The Pareto k up to which so many draws can be trusted."""
    return min(1 - 1 / math.log10(max(count, 10)), THRESHOLDS.pareto_k)


def smooth(log_weights: Tensor) -> tuple[Tensor, float]:
    """Normalised, Pareto-smoothed weights and the shape ``k`` of their tail, on the CPU."""
    smoothed, k = smooth_each(log_weights.detach().cpu().double()[None])
    return smoothed[0].softmax(0), float(k)


def smooth_each(log_weights: Tensor, efficiency: float = 1.0) -> tuple[Tensor, Tensor]:
    """For each row, its smoothed log weights, whose largest was 0, and its ``k``.

    ``efficiency`` is the effective sample size for each draw. Sticky chains need a longer tail.
    """
    count = log_weights.shape[1]
    log_weights = log_weights - log_weights.amax(1, keepdim=True)
    if count < _LEAST_DRAWS:
        return log_weights, log_weights.new_full(log_weights.shape[:1], math.inf)
    length = int(min(count / 5, 3 * math.sqrt(count / efficiency)))
    highest, places = (each.flip(1) for each in log_weights.topk(length + 1))
    cutoff, tail = highest[:, :1].exp(), highest[:, 1:].exp()
    fits = [_generalised_pareto(some) for some in (tail - cutoff).split(_AT_ONCE)]
    k, scale = (torch.cat(each) for each in zip(*fits, strict=True))
    survival = (torch.arange(length, 0, -1).to(tail) - 0.5) / length
    quantiles = (cutoff + scale / k * (-k * survival.log()).expm1()).log().clamp(max=0)

    def median_within(nats: float) -> Tensor:
        return 2 * (log_weights > -nats).sum(1, keepdim=True) > count

    # The shape ignores scale, so it would read a heavy tail into an exact fit's rounding errors.
    is_flat = median_within(THRESHOLDS.equal_weights) | (tail[:, :1] == 1)
    if (failed := ~quantiles.isfinite().all(1, keepdim=True)).any():
        is_flat |= failed & median_within(_ROUNDING)
    log_weights.scatter_(1, places[:, 1:], highest[:, 1:].where(is_flat | failed, quantiles))
    return log_weights, k.masked_fill(failed, math.inf).masked_fill(is_flat, 0.0)[:, 0]


def _generalised_pareto(excess: Tensor) -> tuple[Tensor, Tensor]:
    """The shape and scale of sorted rows, by the method of Zhang and Stephens (2009).

    The shape is drawn towards 0.5 with the weight of ten draws.
    """
    length = excess.shape[1]
    points = 30 + math.isqrt(length)
    steps = 1 - (points / (torch.arange(points).to(excess) + 0.5)).sqrt()
    rates = 1 / excess[:, -1:] + steps / (3 * excess[:, (length + 2) // 4 - 1, None])
    shapes = (-rates[..., None] * excess[:, None]).log1p_().mean(-1)
    profile = length * ((-rates / shapes).log() - shapes - 1)
    rate = (rates * profile.softmax(1)).sum(1, keepdim=True)
    shape = (-rate * excess).log1p().mean(1, keepdim=True)
    return (length * shape + 5) / (length + 10), -shape / rate
