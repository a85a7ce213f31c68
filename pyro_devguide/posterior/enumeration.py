"""Sums out enumerated sites: in the default ELBO of `fit` and `LogDensity`, and for each row."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from opt_einsum import get_symbol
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
    """Pyro's log ring, with contractions that can be recorded."""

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
        sums = contract_tensor_tree(factors, summed, ring=_Ring(dim_to_size=sizes))
        terms += [scale * factor.sum() for group in sums.values() for factor in group]
    return sum(terms[1:], terms[0])


class Factor(NamedTuple):
    """Log densities of shape ``(draws, *variables, *plates)``, for some enumerated variables."""

    values: Tensor
    variables: tuple[int, ...]
    plates: tuple[Hashable, ...]

    def over(self, variables: Sequence[int]) -> Tensor:
        """The values with a dimension for each of more variables. Both lists are sorted."""
        sizes = dict(zip(self.variables, self.values.shape[1:], strict=False))
        rest = self.values.shape[1 + len(self.variables) :]
        return self.values.reshape(len(self.values), *(sizes.get(v, 1) for v in variables), *rest)


@torch.enable_grad()
def marginals(factors: Sequence[Factor], wanted: Sequence[int]) -> tuple[Tensor, ...]:
    """The posterior probabilities of the variables of some factors, given all the factors.

    They are the gradient of the log of the sum.
    """
    leaves = [factor.values.detach().requires_grad_() for factor in factors]
    letters: dict[Hashable, str] = defaultdict(lambda: get_symbol(len(letters)))
    tree: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    sizes, summed = dict[str, int](), set[str]()
    for leaf, (_, variables, plates) in zip(leaves, factors, strict=True):
        inner = "".join(letters[variable] for variable in variables)
        outer = letters[None] + "".join(letters["plate", plate] for plate in plates)
        dims = outer[0] + inner + outer[1:]
        tree.setdefault(frozenset(outer), []).append(_pyro.pack(leaf.view_as(leaf), dims))
        sizes.update(zip(dims, leaf.shape, strict=True))
        summed.update(inner)
    sums = contract_tensor_tree(tree, summed, ring=_Ring(dim_to_size=sizes))
    totals = [term.sum() for terms in sums.values() for term in terms]
    return torch.autograd.grad(totals, [leaves[index] for index in wanted])
