"""Baselines: what is subtracted from a site's downstream cost to lower the variance."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.distributions.util import detach
from torch import Tensor

from pyro_devguide.elbo.accumulator import beside

_DEFAULTS = {
    "leave_one_out": False,
    "use_decaying_avg_baseline": False,
    "baseline_beta": 0.9,
    "baseline_value": None,
    "nn_baseline": None,
    "nn_baseline_input": None,
}


@dataclass
class ScoreTerm:
    """Adds the gradient of ``score``, times ``weight``, to that of the loss."""

    name: str
    score: Tensor
    weight: Tensor
    needs_other_particles: bool = False


def baseline_options(given: Mapping[str, Any] | str | None, where: str) -> dict[str, Any]:
    """Check a ``baseline`` option and fill in its defaults."""
    given = {"leave_one_out": True} if given == "leave_one_out" else given or {}
    if not isinstance(given, Mapping) or not given.keys() <= _DEFAULTS.keys():
        wrong = sorted(given.keys() - _DEFAULTS.keys()) if isinstance(given, Mapping) else given
        raise ValueError(
            f"Unrecognized baseline options {wrong!r} {where}. "
            f"Give 'leave_one_out', or a dict with keys from {list(_DEFAULTS)}."
        )
    options = {**_DEFAULTS, **given}
    if options["nn_baseline"] is not None and options["baseline_value"] is not None:
        raise ValueError(f"Give either nn_baseline or baseline_value {where}, not both.")
    return options


def subtract_baselines(term: ScoreTerm, options: Mapping[str, Any], sign: int) -> Tensor | None:
    """Subtract the decaying and learned baselines; return the loss that trains the learned one.

    Both predict ``sign * weight``: Pyro's predict terms of the ELBO, which is minus the loss.
    """
    learned = options["baseline_value"]
    if options["nn_baseline"] is not None:
        learned = options["nn_baseline"](detach(options["nn_baseline_input"]))
    if learned is None and not options["use_decaying_avg_baseline"]:
        return None
    error = sign * term.weight
    if options["use_decaying_avg_baseline"]:
        error = _less_decaying_average(term.name, error, options["baseline_beta"])
    if torch.is_tensor(learned):
        sizes = zip(reversed(learned.shape), reversed(error.shape), strict=False)
        if learned.dim() > error.dim() or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"Expected the baseline at site {term.name!r} to broadcast to its plates' shape "
                f"{tuple(error.shape)}, but it has shape {tuple(learned.shape)}."
            )
        learned = beside(learned, error)
    if learned is not None:
        error = error - learned
    term.weight = sign * error.detach()
    return error.square() if error.requires_grad else None


@torch.no_grad()
def _less_decaying_average(site: str, target: Tensor, beta: float) -> Tensor:
    # Under Pyro's name in the param store, so that it is saved and restored with the parameters.
    store, key = pyro.get_param_store(), f"__baseline_avg_downstream_cost_{site}"
    if key not in store:
        store[key] = torch.zeros(target.shape, dtype=target.dtype, device=target.device)
    elif store[key].device != target.device:
        store[key] = store[key].to(target)
    average = store[key]
    if average.requires_grad:  # The store takes it for a parameter.
        average.requires_grad_(False)
    if average.shape == target.shape:
        error = step = target - average
    else:  # A batch of another size.
        error = target - average.mean()
        step = error.mean()
    average.add_((1 - beta) * step.nan_to_num(0.0, 0.0, 0.0))
    return error


def leave_one_out_along(weight: Tensor, dim: int) -> Tensor:
    """Subtract from each particle's weight the mean weight of the other particles."""
    count = weight.shape[dim]
    return (weight - weight.mean(dim, keepdim=True)) * (count / (count - 1))


def leave_one_out_across(terms: Iterable[ScoreTerm]) -> None:
    """The same for particles that ran in turn, among those in which a site has the same shape."""
    groups = defaultdict(list)
    for term in terms:
        if term.needs_other_particles:
            groups[term.name, term.weight.shape].append(term)
    for group in groups.values():
        if len(group) > 1:
            weights = leave_one_out_along(torch.stack([term.weight for term in group]), 0)
            for term, weight in zip(group, weights.unbind(), strict=True):
                term.weight = weight
