"""Checks that a model's log joint is a sum over its rows, as minibatches take it to be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.model.probes import Broadcasting, init_off_centre
from pyro_devguide.placement import placed
from pyro_devguide.rng import private_rng

_ADVICE = "so batches give a wrong posterior. Fit without batch_size"


def coupling(
    model: Program, batch: Callable[[Tensor], Call], rows: Tensor, plate: str
) -> str | None:
    """What is wrong, if anything, with batches like ``rows[1:]``.

    That batch is scored beside one that lacks its last row, and has the rest in reverse.
    """
    orders = rows[1:], rows[:-1].flip(0)
    first, again, second = (
        _terms(model, batch(order), seed, plate) for seed, order in enumerate((orders[0], *orders))
    )
    for name, term in first.items():
        other = second.get(name)
        if (
            other is None
            or other.shape != term.shape
            or not _close(term, again.get(name, term + 1))
        ):
            continue  # It is random, as under dropout.
        if not term.dim() and not _close(term, other):
            return (
                f"Site {name!r} depends on the rows but lies outside plate {plate!r}, {_ADVICE}, "
                "or move the site into the plate."
            )
        if term.dim() and not _close(term[:-1], other[:-1].flip(0)):
            return (
                f"Each row of site {name!r} depends on other rows or on its place, {_ADVICE}, or "
                "compute lags and averages beforehand and pass them as arguments."
            )
    return None


@torch.no_grad()
def _terms(model: Program, call: Call, seed: int, plate: str) -> dict[str, Tensor]:
    """Each site's log density: by row if it is in the plate, and else in all."""
    with poutine.block(), pyro.validation_enabled(False), private_rng(seed=seed):
        trace = poutine.trace(placed(Broadcasting(init_off_centre)(model))).get_trace(
            *call[0], **call[1]
        )
        trace.compute_log_prob()
    terms = {}
    for name, site in trace.nodes.items():
        if site["type"] == "sample" and not poutine.util.site_is_subsample(site):
            term: Any = site["log_prob"]
            dims = [frame.dim for frame in site["cond_indep_stack"] if frame.name == plate]
            by_row = term.movedim(dims[0], 0)[..., None].flatten(1).sum(1) if dims else None
            terms[name] = term.sum() if by_row is None else by_row
    return terms


def _close(first: Tensor, second: Tensor) -> bool:
    tolerance = 100 * torch.finfo(first.dtype).eps
    return first.shape == second.shape and first.allclose(second, tolerance, tolerance, True)
