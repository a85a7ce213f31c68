"""A mean-field guide for discrete sites, enumerated in parallel."""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter
from typing import Any

import pyro
import pyro.distributions as dist
from pyro.infer import autoguide
from pyro.nn import PyroParam
from pyro.ops.tensor_utils import periodic_repeat

from pyro_devguide.guides.base import AutoGuide
from pyro_devguide.guides.machinery.names import Keys, assign
from pyro_devguide.guides.machinery.plates import visited_sites, within
from pyro_devguide.model.handlers import Values
from pyro_devguide.placement.place import Place

_FAMILIES = (dist.Bernoulli, dist.Categorical, dist.OneHotCategorical)


class AutoDiscreteParallel(autoguide.AutoDiscreteParallel, AutoGuide):
    """Learns the probabilities of each Bernoulli or categorical site, for ``TraceEnum_ELBO``.

    The arguments are those of `AutoGuide`.

    Examples:
        >>> def toss():
        ...     pyro.sample("coin", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        >>> list(dg.AutoDiscreteParallel(toss)())
        ['coin']
    """

    _omits_enumerated = False

    def _set_up(self, args: Any, kwargs: Any) -> None:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)

    def _keys(self, names: Collection[str]) -> Keys:
        return Keys(reserved={*dir(self), "plates"}, suffix="_probs")

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        AutoGuide._setup_prototype(self, *args, **kwargs)
        for name, site in self._layout.sites.items():
            prior = self.prototype_trace.nodes[name]["fn"]
            if type(prior) not in _FAMILIES:
                self.prototype_trace = None
                raise NotImplementedError(
                    f"AutoDiscreteParallel serves Bernoulli and categorical sites, but {name!r} is "
                    f"a {type(prior).__name__}. Hide it with poutine.block."
                )
            probs = Place.of(prior.probs).working.move(prior.probs)
            event_dim = probs.dim() - len(prior.batch_shape)
            for plate in site.plates:
                if plate.size is not None:
                    probs = periodic_repeat(probs, plate.size, plate.dim - event_dim)
            constraint = prior.arg_constraints["probs"]
            assign(
                self,
                site.key,
                PyroParam(probs.clone().contiguous(), constraint, site.declared(event_dim)),
            )

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw or enumerate every site, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates, values = self._create_plates(*args, **kwargs), {}
        for name, site in visited_sites(self._layout, plates).items():
            family = type(self.prototype_trace.nodes[name]["fn"])
            with within(site, plates):
                event_dim = 0 if family is dist.Bernoulli else 1
                probs = site.take_rows(attrgetter(site.key)(self), plates, event_dim, True)
                if site.place.dtype.is_floating_point:  # These draws take the dtype of ``probs``.
                    probs = site.place.move(probs)
                posterior = family(probs, validate_args=False)
                values[name] = pyro.sample(name, posterior, infer={"enumerate": "parallel"})
        return values
