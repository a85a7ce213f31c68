"""Wraps a loss, model and guide as one function for the recorder, and logs its parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyro.infer
from pyro import poutine
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_devguide.capture import Uncapturable
from pyro_devguide.elbo import SurrogateELBO, TraceEnum_ELBO
from pyro_devguide.placement.wrappers import SelfPlaced


class Objective(NamedTuple):
    """``loss(model, guide, *args, **kwargs)``. ``owner`` is whatever holds the three."""

    loss: Callable[..., Tensor]
    model: Callable
    guide: Callable
    owner: object

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.loss(self.model, self.guide, *args, **kwargs)

    def set_up(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Create our guide's parameters now, which spares a whole recording."""
        if isinstance(self.guide, SelfPlaced) and hasattr(self.guide, "initialize"):
            with poutine.block():
                self.guide.initialize(*args, **kwargs)


def differentiable(loss_and_grads: Any) -> Callable[..., Tensor]:
    """The function whose value and gradient are those of an ELBO's ``loss_and_grads``."""
    elbo: Any = getattr(loss_and_grads, "__self__", None)
    method = getattr(loss_and_grads, "__func__", None)
    for kind in (SurrogateELBO, TraceEnum_ELBO, pyro.infer.TraceEnum_ELBO):
        if method is kind.loss_and_grads:
            return partial(kind.differentiable_loss, elbo)
    if type(elbo) is pyro.infer.Trace_ELBO and method is pyro.infer.Trace_ELBO.loss_and_grads:
        twin = SurrogateELBO()  # The same estimate, without reading each site back to Python.
        vars(twin).update(vars(elbo))
        return twin.differentiable_loss
    name = "loss_and_grads" if elbo is None else f"{type(elbo).__module__}.{type(elbo).__name__}"
    raise Uncapturable(f"{name} runs its own backward pass, unlike pyro_devguide's ELBOs")


class ParamLog(TraceMessenger):
    """Collects the parameters of a run that is being recorded."""

    def __init__(self) -> None:
        super().__init__(param_only=True)


def parameters_of(sites: Mapping[str, Any]) -> list[Tensor]:
    return list(dict.fromkeys(site["value"].unconstrained() for site in sites.values()))


class Unwatched:
    """Guards do not look inside such an object, whose state changes no loss."""
