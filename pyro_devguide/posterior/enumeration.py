"""The default ELBO of `fit` and `LogDensity`, which sums out enumerated sites in a graph."""

from __future__ import annotations

from typing import Any

from pyro.ops.contract import contract_tensor_tree
from pyro.ops.rings import LogRing
from pyro.poutine import Trace
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Program
from pyro_devguide.elbo import SurrogateELBO, TraceEnum_ELBO
from pyro_devguide.model.survey import Survey
from pyro_devguide.posterior import log_einsum


def default_elbo(survey: Survey, particles: int = 1) -> Any:
    if survey.names("enumerated"):
        return _Enumerating(num_particles=particles, max_plate_nesting=survey.plate_nesting)
    # A score function's gradient does rely on the plates.
    return (SurrogateELBO if survey.names("discrete") else _Summing)(num_particles=particles)


class _Summing(SurrogateELBO):
    """Like Pyro's NUTS, it sums a site's terms whether or not plates declare their dimensions."""

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"plates_optional": True}


class _Enumerating(TraceEnum_ELBO):
    """``TraceEnum_ELBO`` in a form that can be recorded, and evaluated with no gradient."""

    def differentiable_loss(
        self, model: Program, guide: Program, *args: Any, **kwargs: Any
    ) -> Tensor:
        elbos = [_elbo(*traces) for traces in self._get_traces(model, guide, args, kwargs)]
        return -sum(elbos[1:], elbos[0]) / self.num_particles


class _Ring(LogRing):
    _backend = log_einsum.__name__


def _elbo(model_trace: Trace, guide_trace: Trace) -> Tensor:
    drawn: list[Any] = [site for _, site in guide_trace.iter_stochastic_nodes()]
    if not all(site["fn"].has_rsample and not site["infer"].get("enumerate") for site in drawn):
        return _pyro.dice_elbo(model_trace, guide_trace)
    costs, factors, _, summed, scale = _pyro.model_factors(model_trace, guide_trace)
    terms = [cost.sum() for group in costs.values() for cost in group]
    terms += [-site["log_prob"].sum() for site in drawn]
    if factors:
        everything = (factor for group in factors.values() for factor in group)
        sizes = {
            d: n for f in everything for d, n in zip(_pyro.packed_dims(f), f.shape, strict=True)
        }
        marginals = contract_tensor_tree(factors, summed, ring=_Ring(dim_to_size=sizes))
        terms += [scale * factor.sum() for group in marginals.values() for factor in group]
    return sum(terms[1:], terms[0])
