"""Pareto-smoothed importance sampling.

The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), with the tail fitted by the
estimator of Zhang and Stephens (2009). Yao, Vehtari, Simpson and Gelman (2018) apply it to
variational fits.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

_LEAST_TAIL = 5
_DITHER = 0.1


def smooth(log_weights: Tensor) -> tuple[Tensor, float]:
    """Return normalised, smoothed weights and the shape ``k`` of their tail, on the CPU.

    The weights have ``1 / k`` finite moments: above 0.7 they are of no practical use.
    """
    log_weights = log_weights.detach().cpu().double().nan_to_num(-math.inf, math.inf, -math.inf)
    count = len(log_weights)
    size = math.ceil(min(count / 5, 3 * math.sqrt(count)))
    if size < _LEAST_TAIL or not log_weights.max().isfinite():
        return torch.full_like(log_weights, 1 / count), math.inf

    # The estimate ignores scale, so among nearly equal weights it reads a heavy tail into ties and
    # ripples. A light-tailed factor drowns those, and leaves a heavy tail's shape as it is.
    dither = torch.randn(count, generator=torch.Generator().manual_seed(0), device="cpu")
    log_weights = log_weights + _DITHER * dither
    weights = (log_weights - log_weights.max()).exp()
    largest, where = (part.flip(0) for part in weights.topk(size + 1))
    cutoff, where = largest[0], where[1:]
    excess = largest[1:] - cutoff
    shape, scale = fit_generalised_pareto(excess)
    if not math.isfinite(shape):
        return weights / weights.sum(), math.inf
    levels = (torch.arange(len(excess), dtype=excess.dtype, device="cpu") + 0.5) / len(excess)
    quantiles = scale * torch.expm1(-shape * torch.log1p(-levels)) / shape
    weights[where] = (cutoff + quantiles).clamp(max=1.0)
    return weights / weights.sum(), shape


def fit_generalised_pareto(sample: Tensor) -> tuple[float, float]:
    """Estimate the shape and scale from a sorted, positive sample."""
    count = len(sample)
    points = 30 + int(math.sqrt(count))
    grid = torch.arange(points, dtype=sample.dtype, device=sample.device) + 0.5
    quartile = sample[int(count / 4 + 0.5) - 1]
    # Average theta = -shape / scale over a grid, weighted by its profile likelihood.
    thetas = 1 / sample[-1] + (1 - (points / grid).sqrt()) / (3 * quartile)
    shapes = torch.log1p(-thetas[:, None] * sample).mean(-1)
    profile = count * ((-thetas / shapes).log() - shapes - 1)
    theta = profile.softmax(0) @ thetas
    shape = torch.log1p(-theta * sample).mean()
    # A prior worth ten draws pulls the shape towards 0.5.
    return float((count * shape + 5) / (count + 10)), float(-shape / theta)
