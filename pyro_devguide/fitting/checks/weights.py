"""What importance weights say of a guide (Yao, Vehtari, Simpson and Gelman, 2018)."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.thresholds import THRESHOLDS

_LEAST_DRAWS = 25
_ROUNDING = 0.5  # nats. Within this range, ties come from rounding and not from underflow.


def largest_k(count: int) -> float:
    """The Pareto k up to which so many draws can be trusted (Vehtari et al., 2024)."""
    return min(1 - 1 / math.log10(max(count, 10)), THRESHOLDS.pareto_k)


def smooth(log_weights: Tensor) -> tuple[Tensor, float]:
    """Normalised, Pareto-smoothed weights and the shape ``k`` of their tail, on the CPU."""
    from arviz_stats.base import array_stats

    log_weights = log_weights.detach().cpu().double()
    raw = log_weights.softmax(0)
    if len(raw) < _LEAST_DRAWS:
        return raw, math.inf
    # The shape ignores scale, so it would read a heavy tail into an exact fit's rounding errors.
    if (excess := float(log_weights.max() - log_weights.median())) < THRESHOLDS.equal_weights:
        return raw, 0.0
    try:
        with np.errstate(all="ignore"):
            smoothed, k = array_stats.psislw(-log_weights.numpy())  # It takes their negatives.
    except ValueError:  # The whole tail is one value.
        return raw, 0.0
    if not (math.isfinite(k) and np.isfinite(smoothed).all()):
        return raw, 0.0 if excess < _ROUNDING else math.inf
    return torch.from_numpy(smoothed).exp(), float(k)


def corrections(weights: Tensor, standard: Tensor) -> Tensor:
    """Each standardised column's weighted mean or log sd, beyond its Monte Carlo error."""
    mean = weights @ standard
    squares = (standard - mean).square()
    variance = weights @ squares
    mean_error = torch.linalg.vector_norm(weights[:, None] * (standard - mean), dim=0)
    variance_error = torch.linalg.vector_norm(weights[:, None] * (squares - variance), dim=0)
    allowance = math.sqrt(2 * math.log(2 * standard.shape[1]))  # for so many comparisons
    shifts = mean.abs() - allowance * mean_error
    stretches = (variance.log().abs() - allowance * variance_error / variance) / 2
    return torch.maximum(shifts, stretches).nan_to_num(0.0)


def oddest(chosen: Tensor) -> list[int]:
    """The columns in which some standardised draws differ most from all of them, worst first."""
    oddness = (chosen.mean(0).abs() + chosen.square().mean(0).log().abs() / 2).nan_to_num(0.0, 0.0)
    order = oddness.argsort(descending=True)
    return order[oddness[order] >= 0.7 * oddness.max()].tolist() if len(order) else []
