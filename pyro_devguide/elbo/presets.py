"""Our ELBOs under the names that Pyro gives its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import pyro.infer

from pyro_devguide.elbo.surrogate import Nesting, SurrogateELBO
from pyro_devguide.placement import placed_pair


class Trace_ELBO(SurrogateELBO):
    """``SurrogateELBO`` as it is. Discrete sites get the lower variance of ``TraceGraph_ELBO``.

    Examples:
        >>> dg.Trace_ELBO().loss(model, dg.AutoNormal(model), y) > 0
        True
    """


class TraceGraph_ELBO(SurrogateELBO):
    """``SurrogateELBO`` as it is: it always weights a site by its downstream costs alone.

    Examples:
        >>> dg.TraceGraph_ELBO().loss(model, dg.AutoNormal(model), y) > 0
        True
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Pyro's makes one backward pass, so particles may share a graph built before the step.
        if self.retain_graph is None and self.num_particles > 1 and not self.vectorize_particles:
            self.retain_graph = True


class TraceMeanField_ELBO(SurrogateELBO):
    """``SurrogateELBO`` with ``analytic_kl=True``.

    Examples:
        >>> dg.TraceMeanField_ELBO().loss(model, dg.AutoNormal(model), y) > 0
        True
    """

    def __init__(self, *args: Any, analytic_kl: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, analytic_kl=analytic_kl, **kwargs)


class TraceEnum_ELBO(pyro.infer.TraceEnum_ELBO):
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
