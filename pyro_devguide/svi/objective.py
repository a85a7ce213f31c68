"""Wraps a loss, model and guide as one function for the recorder, and logs its parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyro
from pyro import poutine
from pyro.infer.trace_elbo import Trace_ELBO
from pyro.infer.traceenum_elbo import TraceEnum_ELBO
from pyro.optim.dct_adam import DCTAdam
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.elbo import SurrogateELBO
from pyro_devguide.elbo.presets import Preset, enumerated_loss
from pyro_devguide.placement.evidence import SelfPlaced
from pyro_devguide.svi.backward import OwnBackward


class Objective(NamedTuple):
    """A loss with its model and guide, as a function of their arguments.

    ``loss(model, guide, *args, **kwargs)``. ``owner`` is whatever holds the three.
    """

    loss: Callable[..., Tensor]
    model: Callable
    guide: Callable
    owner: object

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.loss(self.model, self.guide, *args, **kwargs)

    def roots(self) -> dict[str, Any]:
        """Where the state begins that a step may read or write."""
        store = pyro.get_param_store()
        roots = {**self._asdict(), "the param store": store}
        if getattr(getattr(self.owner, "optim", None), "pt_optim_constructor", None) is DCTAdam:
            roots["subsamples"] = [_pyro.subsamples(p) for _, p in store.named_parameters()]
        return roots

    def result(self, loss: float) -> Any:
        """What a step returns whose run had this value."""
        return self.loss.result(loss) if isinstance(self.loss, OwnBackward) else loss

    def set_up(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Create our guide's parameters now, which spares a whole recording."""
        if isinstance(self.guide, SelfPlaced) and hasattr(self.guide, "initialize"):
            with poutine.block():
                self.guide.initialize(*args, **kwargs)


def differentiable(loss_and_grads: Any) -> Callable[..., Tensor]:
    """The function whose value and gradient are those of ``loss_and_grads``."""
    elbo: Any = getattr(loss_and_grads, "__self__", None)
    method = getattr(loss_and_grads, "__func__", None)
    if method is Preset.loss_and_grads and elbo._implementation() is SurrogateELBO:
        method = SurrogateELBO.loss_and_grads
    if method is SurrogateELBO.loss_and_grads:
        return partial(SurrogateELBO._eager_loss, elbo)
    if method is TraceEnum_ELBO.loss_and_grads:
        return partial(enumerated_loss, elbo)
    if type(elbo) is Trace_ELBO and method is Trace_ELBO.loss_and_grads:
        twin = SurrogateELBO()  # The same estimate, without reading each site back to Python.
        vars(twin).update(vars(elbo))
        return twin._eager_loss
    return OwnBackward(loss_and_grads)


class ParamLog(TraceMessenger):
    """Collects the parameters of a run that is being recorded."""

    def __init__(self) -> None:
        super().__init__(param_only=True)


def parameters_of(sites: Mapping[str, Any]) -> list[Tensor]:
    return list(dict.fromkeys(site["value"].unconstrained() for site in sites.values()))


class Unwatched:
    """The base of objects that guards leave alone.

    Guards do not look inside such an object, whose state changes no loss.
    """
