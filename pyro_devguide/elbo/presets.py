"""Our ELBOs under the names that Pyro gives its own, and as subclasses of those."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, ClassVar

import torch
from pyro.infer import trace_elbo, trace_mean_field_elbo, traceenum_elbo, tracegraph_elbo
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.elbo.capturable import Capturable
from pyro_devguide.elbo.surrogate import Nesting, SurrogateELBO
from pyro_devguide.placement import placed_pair

_OUR_OPTIONS = {"estimator": "score_function", "baseline": None, "sticking_the_landing": False}


class Preset(SurrogateELBO):
    """Our estimator calls no hook of ``_stock``, so a subclass that overrides one gets Pyro's."""

    _stock: ClassVar[Any]

    def loss(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss."""
        return self._implementation().loss(self, model, guide, *args, **kwargs)

    def loss_and_grads(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss and add its gradient to each parameter's ``.grad``."""
        return self._implementation().loss_and_grads(self, model, guide, *args, **kwargs)

    def _eager_loss(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._implementation() is SurrogateELBO:
            return super()._eager_loss(model, guide, *args, **kwargs)
        return self._stock_loss(model, guide, args, kwargs)

    def _stock_loss(self, model: Callable, guide: Callable, args: tuple, kwargs: dict) -> Tensor:
        return self._stock.differentiable_loss(self, model, guide, *args, **kwargs)

    def _implementation(self) -> Any:
        hooks, overridden = _hooks(type(self), self._stock)
        if not (overridden := overridden | (hooks & vars(self).keys())):
            return SurrogateELBO
        for option, default in _OUR_OPTIONS.items():
            if getattr(self, option) != default:
                raise ValueError(
                    f"{type(self).__name__} overrides Pyro's hook {min(overridden)}, so it runs "
                    f"Pyro's estimator, which has no option {option!r}. Leave the option out, or "
                    "add the term with add_cost in place of the hook."
                )
        return self._stock

    def _get_trace(self, model: Callable, guide: Callable, args: Any, kwargs: Any) -> Any:
        return self._stock._get_trace(self, model, guide, args, kwargs)

    def _get_traces(self, model: Callable, guide: Callable, args: Any, kwargs: Any) -> Iterator:
        return super()._get_traces(*placed_pair(model, guide), args, kwargs)


@lru_cache(maxsize=64)
def _hooks(kind: type, stock: type) -> tuple[set[str], set[str]]:
    """The private methods of ``stock``, and those among them that ``kind`` overrides."""
    hooks = {name for name in dir(stock) if name[0] == "_" and name[1] != "_"}
    hooks = {name for name in hooks if callable(getattr(stock, name))}
    known = {*stock.__mro__, *Preset.__mro__}
    return hooks, {name for base in set(kind.__mro__) - known for name in hooks & vars(base).keys()}


class Trace_ELBO(Preset, trace_elbo.Trace_ELBO):
    """``SurrogateELBO`` as it is. Discrete sites get the lower variance of ``TraceGraph_ELBO``.

    Examples:
        >>> dg.Trace_ELBO().loss(model, dg.AutoNormal(model), y) > 0
        True
    """

    _stock = trace_elbo.Trace_ELBO


class TraceGraph_ELBO(Preset, tracegraph_elbo.TraceGraph_ELBO):
    """``SurrogateELBO`` as it is: it always weights a site by its downstream costs alone.

    Examples:
        >>> dg.TraceGraph_ELBO().loss(model, dg.AutoNormal(model), y) > 0
        True
    """

    _stock = tracegraph_elbo.TraceGraph_ELBO

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Pyro's makes one backward pass, so particles may share a graph built before the step.
        if self.retain_graph is None and self.num_particles > 1 and not self.vectorize_particles:
            self.retain_graph = True

    def _stock_loss(self, model: Callable, guide: Callable, args: tuple, kwargs: dict) -> Tensor:
        elbo, surrogate = map(
            torch.as_tensor, self._loss_and_surrogate_loss(model, guide, args, kwargs)
        )
        return surrogate - surrogate.detach() - elbo.detach()


class TraceMeanField_ELBO(Trace_ELBO, trace_mean_field_elbo.TraceMeanField_ELBO):
    """``SurrogateELBO`` with ``analytic_kl=True``.

    Examples:
        >>> dg.TraceMeanField_ELBO().loss(model, dg.AutoNormal(model), y) > 0
        True
    """

    _stock = trace_mean_field_elbo.TraceMeanField_ELBO

    def __init__(self, *args: Any, analytic_kl: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, analytic_kl=analytic_kl, **kwargs)


class TraceEnum_ELBO(Capturable, traceenum_elbo.TraceEnum_ELBO):
    """Pyro's ``TraceEnum_ELBO``, with model and guide run on their data's device and dtype.

    The arguments are Pyro's.

    Examples:
        >>> def blend():
        ...     side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        ...     pyro.sample("y", dist.Normal(2 * side - 1, 1.0), obs=torch.tensor(0.0))
        >>> round(dg.TraceEnum_ELBO().loss(blend, lambda: None), 3)
        1.419
    """

    _nesting: Nesting | None = None
    _eager_loss = traceenum_elbo.TraceEnum_ELBO.differentiable_loss

    def __getstate__(self) -> dict[str, Any]:
        guessed = {"max_plate_nesting": math.inf} if self._nesting else {}
        return {**vars(self), **guessed, "_nesting": None}  # The model may not be picklable.

    def _get_traces(self, model: Callable, guide: Callable, args: Any, kwargs: Any) -> Iterator:
        placed_model, placed_guide = placed_pair(model, guide)
        known = self._nesting
        if math.isinf(self.max_plate_nesting) or (known and not known.is_of(model, guide)):
            self._guess_max_plate_nesting(placed_model, placed_guide, args, kwargs)
            self._nesting = Nesting(model, guide, self.max_plate_nesting)
        return super()._get_traces(placed_model, placed_guide, args, kwargs)

    def sample_posterior(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> Any:
        """Sample the sites that the model enumerates from their joint posterior."""
        return super().sample_posterior(*placed_pair(model, guide), *args, **kwargs)


def enumerated_loss(elbo: Any, model: Any, guide: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The ``differentiable_loss`` of a ``TraceEnum_ELBO``, also where there is nothing to learn."""
    particles = (_pyro.dice_elbo(*pair) for pair in elbo._get_traces(model, guide, args, kwargs))
    return -torch.as_tensor(sum(particles)) / elbo.num_particles
