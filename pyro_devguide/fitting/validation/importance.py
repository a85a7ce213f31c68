"""Predictive densities of observations, from weighted draws of their log-likelihoods.

For leave-one-out see Vehtari, Gelman and Gabry (2017), and for draws from a guide, Magnusson et
al. (2019).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from pyro_devguide.fitting.checks.psis import k_threshold, smooth, smooth_each
from pyro_devguide.posterior.spill import Spill

Batches = Iterable[tuple[Tensor, Tensor]]
"""Log-likelihoods of shape ``(draws, observations)``, each with its draws' log weights."""

_SLIGHT = 0.03  # Nats below its mean. A row that never falls so far leaves the weights' tail alone.
_SLIGHT_AMONG_MANY, _MANY = 0.5, 2000  # Among many rows, some would show a heavy tail by chance.


def leave_one_out(
    batches: Batches, reliable: bool, efficiency: float
) -> tuple[dict[str, Tensor], float]:
    """Each observation's density when ``left_out`` and when ``seen``, its ``k``, and k's limit.

    If the fit is ``reliable``, the tail of its own weights has been judged already. A row's k is
    then too high only if it also is without them.
    """
    with _stored(batches) as (table, log_weights):
        limit = k_threshold(len(log_weights))
        slight = _SLIGHT if table.width <= _MANY else _SLIGHT_AMONG_MANY
        options = (
            log_weights,
            smooth(log_weights),
            limit if reliable else math.inf,
            efficiency,
            slight,
        )
        return table.map_columns(partial(_left_out, *options)), limit


def mean_density(batches: Batches) -> Tensor:
    """The log of each observation's mean likelihood. Weights that cannot be trusted are ignored."""
    with _stored(batches) as (table, log_weights):
        weights, k = smooth(log_weights)
        if k > k_threshold(len(weights)):
            weights = torch.full_like(weights, 1 / len(weights))
        return table.map_columns(lambda block: {"": _log_mean(block.double(), weights)})[""]


@contextmanager
def _stored(batches: Batches) -> Iterator[tuple[Spill, Tensor]]:
    weights: list[float] = []  # Small tensors between the large ones would fragment the heap.
    with Spill() as spill:
        for table, log_weights in batches:
            usable = log_weights.isfinite() & ~table.amax(1).isnan()
            spill.append((table if usable.all() else table[usable]).float())
            weights += log_weights[usable].tolist()
        if len(weights) < 2:
            raise ValueError("The model has no density at the fit's draws. See result.problems.")
        log_weights = torch.tensor(weights, dtype=torch.float64, device="cpu")
        yield spill, log_weights - log_weights.max()


def _log_mean(log_values: Tensor, weights: Tensor) -> Tensor:
    highest = log_values.amax(0).nan_to_num()
    return highest + (weights @ (log_values - highest).exp_()).log()


def _left_out(
    log_weights: Tensor,
    common: tuple[Tensor, float],
    rejudged: float,
    efficiency: float,
    slight: float,
    block: Tensor,
) -> dict[str, Tensor]:
    # In float32, but relative to each row's mean, so that little is lost.
    mean = block.mean(0).nan_to_num()
    deviations, weights = block - mean, common[0].float()
    densities = mean.double() - (weights @ deviations.neg().expm1_()).double().log1p()
    seen = mean.double() + (weights @ deviations.expm1_()).double().log1p()
    shapes = torch.full_like(densities, 0.0 if common[1] > rejudged else common[1])
    if (varying := ~(mean - block.amin(0) < slight)).any():
        own = block.T[varying].double()
        seen[varying] = _log_mean(own.T, common[0])
        smoothed, k = smooth_each(log_weights - own, efficiency)
        if (high := k > rejudged).any():
            k[high] = k[high].minimum(smooth_each(-own[high], efficiency)[1])
        shapes[varying] = k
        densities[varying] = (smoothed + own).logsumexp(1) - smoothed.logsumexp(1)
    return {"left_out": densities, "seen": seen, "k": shapes}
