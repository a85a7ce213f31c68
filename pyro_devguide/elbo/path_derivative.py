"""Sticking-the-landing gradients (Roeder, Wu and Duvenaud, 2017).

The gradient of log q(z) has a part that flows through the draw z and a part at fixed z. The second
has mean zero. Without it, the gradient at the exact posterior is zero for every draw.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import Distribution, TransformedDistribution, constraints

from pyro_devguide.elbo.run import Message
from pyro_devguide.elbo.wrappers import unwrapped


def applies(site: Message) -> bool:
    """Whether the site is reparameterised and the part at fixed z really has mean zero."""
    base = unwrapped(site["fn"])
    if site["is_observed"] or isinstance(base, Delta) or not base.has_rsample:
        return False
    try:
        return site["value"].requires_grad and not _support_may_move(base)
    except (NotImplementedError, AttributeError):  # It declares no support.
        return False


def _support_may_move(fn: Any) -> bool:
    if type(fn).support is TransformedDistribution.support:
        # Its support is only that of the last transform, which says nothing of a shifted edge.
        return _innermost(fn.base_dist.support) is not constraints.real
    bounds = vars(_innermost(fn.support)).values()
    return any(isinstance(bound, Tensor) and bound.requires_grad for bound in bounds)


def _innermost(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def log_probs(site: Message, at_fixed_parents: Any = None) -> tuple[Tensor, Tensor | None]:
    """The site's log density, and another whose gradient must be subtracted from it, if any."""
    fn, value = site["fn"], site["value"]
    if at_fixed_parents is None and (frozen := _frozen(fn)) is not None:
        return frozen.log_prob(value), None
    log_prob = fn.log_prob(value)  # First, while a flow still has this draw in its cache.
    try:
        return log_prob, (at_fixed_parents or fn).log_prob(value.detach())
    except (NotImplementedError, KeyError):  # How Pyro's flows say that they have no inverse.
        return log_prob, None


def _frozen(fn: Any) -> Any:
    """A copy with detached parameters, or None if some may lie out of reach, as in a flow."""
    result = copy.copy(fn)
    for key, value in vars(fn).items():
        if isinstance(value, Tensor):
            vars(result)[key] = value.detach()
        elif isinstance(value, Distribution) and (inner := _frozen(value)) is not None:
            vars(result)[key] = inner
        elif not isinstance(value, torch.Size | int | float | None):
            return None
    return result


def are_conditional(draws: Iterable[Tensor]) -> bool:
    """Whether any of the draws is a differentiable function of another."""
    nodes = {draw.grad_fn for draw in draws} - {None}
    pending = list(nodes) if len(nodes) > 1 else []
    seen = set()
    while pending:
        for node, _ in pending.pop().next_functions:  # type: ignore[union-attr]
            if node in nodes:
                return True
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return False
