"""The terms of a loss, and ``add_cost``, with which a program adds its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.distributions.score_parts import ScoreParts
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyro_devguide.elbo.accumulator import summed, total, widened
from pyro_devguide.elbo.ancestry import Ancestry

PlateDim = tuple[str, int]  # The name and dim of a vectorised plate.


class Cost(NamedTuple):
    """A term of the loss: ``-value`` if ``negated``, as a model's log density is.

    It belongs to one site, or to several with a row of ``value`` for each.
    """

    kind: str
    sites: Sequence[str]
    value: Tensor
    negated: bool
    plates: frozenset[PlateDim] = frozenset()
    ancestry: Ancestry | None = None

    def by_site(self) -> Iterator[tuple[str, Tensor]]:
        rows = self.value.unbind() if len(self.sites) > 1 else [self.value]
        return zip((f"{self.kind} {site!r}" for site in self.sites), rows, strict=True)

    def reduced(self) -> Cost:
        """The same term, holding as little as will still tell its sites apart."""
        value = self.value if len(self.sites) > 1 else summed(self.value)
        return Cost(self.kind, self.sites, value, self.negated)


def total_cost(costs: list[Cost]) -> Tensor:
    return total((c.value for c in costs if not c.negated), (c.value for c in costs if c.negated))


class AddedCost(TorchDistribution):
    """The distribution of a site that ``add_cost`` made; its value is empty, like a factor's.

    Pyro's own ELBOs subtract a model's ``log_prob`` and add a guide's ``score_parts``, so with
    these signs they too count the cost rightly in either.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, cost: Tensor) -> None:
        self.cost = cost
        super().__init__(cost.shape, torch.Size([0]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> AddedCost:
        return AddedCost(self.cost.expand(batch_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.cost.new_empty((*sample_shape, *self.cost.shape, 0))

    def log_prob(self, value: Tensor) -> Tensor:
        return -self.cost

    def score_parts(self, value: Tensor) -> ScoreParts:
        return ScoreParts(self.cost, 0, self.cost)  # type: ignore[arg-type]


def add_cost(name: str, tensor: Tensor | float) -> None:
    """Add the sum of ``tensor`` to the loss, from a model, a guide or a cost program.

    The cost is a site: its name must be unique, plates broadcast and scale it, and masks apply.
    Outside inference it does nothing.

    Args:
        name: The cost's site name.
        tensor: Its terms.

    Examples:
        >>> dg.surrogate_loss(lambda: dg.add_cost("penalty", y.square()))
        tensor(21.)
    """
    if isinstance(tensor, int | float):
        tensor = torch.tensor(float(tensor))
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"Cost {name!r} must be a real tensor or a number, not {got}.")
    if am_i_wrapped():
        fn = AddedCost(widened(tensor))
        pyro.sample(name, fn, obs=fn.rsample(), infer={"is_auxiliary": True})
