"""Name the sites behind a loss or gradient that is not finite."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import pyro
import torch
from torch import Tensor

from pyro_devguide.elbo.costs import Cost, total_cost
from pyro_devguide.elbo.densities import Densities
from pyro_devguide.elbo.estimators import Draw
from pyro_devguide.elbo.particle import ParticleLoss, running
from pyro_devguide.elbo.run import Task, TrackedRun

_MOST_NAMES = 5


def non_finite(named: Iterable[tuple[str, Tensor | None]]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity, in one read per device."""
    groups = defaultdict(list)
    for name, tensor in named:
        if tensor is not None:
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            groups[tensor.device].append((name, values.isfinite().all()))
    names = []
    for group in groups.values():
        flags = torch.stack([flag for _, flag in group]).tolist()
        names += [name for (name, _), finite in zip(group, flags, strict=True) if not finite]
    return list(dict.fromkeys(names))


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more:,} more" * (more > 0)


def describe_loss(loss: float, outcomes: Sequence[ParticleLoss]) -> str:
    sites = non_finite(x for item in outcomes for cost in item.costs for x in cost.by_site())
    if not sites:
        return f"The loss is {loss}: its terms are finite, but their sum overflows. Use float64."
    return (
        f"The loss is {loss} because of {_listed(sites)}. "
        "Look there for missing data, a value outside the support or an overflow."
    )


def require_finite(loss: Tensor, outcomes: Sequence[ParticleLoss]) -> None:
    """Validate a loss with a single read."""
    if not loss.isfinite():
        check_step(loss.item(), [], outcomes)


def check_step(
    loss: float, gradients: Iterable[tuple[str, Tensor]], outcomes: Sequence[ParticleLoss]
) -> None:
    """Raise for a NaN loss or a bad gradient. An infinite loss with a sound gradient only warns."""
    params = non_finite(gradients)
    if math.isnan(loss) or (params and math.isinf(loss)):
        raise FloatingPointError(describe_loss(loss, outcomes))
    if params:
        raise FloatingPointError(_describe_gradient(params, outcomes))
    if math.isinf(loss):
        warnings.warn(describe_loss(loss, outcomes), RuntimeWarning, stacklevel=3)


def _describe_gradient(params: Sequence[str], outcomes: Sequence[ParticleLoss]) -> str:
    message = f"The gradient of {_listed([repr(name) for name in params])} is not finite."
    for item in outcomes:
        # The search runs the user's program again; its failure must not hide the finding.
        with suppress(Exception), pyro.poutine.block(), pyro.validation_enabled(False):
            if origin := _origin(item.program, item.draws):
                message += origin
                break
    return (
        f"{message} Look for sqrt, log, a power or a division at the edge of its domain, also in "
        "the branch that a torch.where or a mask discards."
    )


def _origin(program: Task, draws: Mapping[str, Draw]) -> str:
    """Repeat a particle with its draws as leaves, and bisect the costs for a bad gradient."""
    leaves = {
        name: draw.value.detach().requires_grad_(draw.value.is_floating_point())
        for name, draw in draws.items()
        if draw.value is not None
    }
    given = {name: draws[name]._replace(value=leaf) for name, leaf in leaves.items()}
    with running(program, (), given) as run:
        run.execute()
        costs = [cost for cost in Densities(run, stack=False).costs if cost.value.requires_grad]
    inputs = [(f"site {name!r}", leaf) for name, leaf in leaves.items() if _is_smooth(run, name)]
    inputs += [(f"parameter {name!r}", p) for name, p in run.params.items() if p.requires_grad]
    names, tensors = zip(*inputs, strict=True)

    def reached(some: list[Cost]) -> list[str]:
        grads = torch.autograd.grad(total_cost(some), tensors, retain_graph=True, allow_unused=True)
        return non_finite(zip(names, grads, strict=True))

    while len(costs) > 1:
        first, second = costs[: len(costs) // 2], costs[len(costs) // 2 :]
        costs = first if reached(first) else second
    (label, _), found = next(costs[0].by_site()), reached(costs)
    return f" It goes wrong between {label} and {_listed(found)}." if found else ""


def _is_smooth(run: TrackedRun, name: str) -> bool:
    latent = run.latents.get(name)
    return latent is not None and (latent.draw.relaxed or latent.site["fn"].has_rsample)
