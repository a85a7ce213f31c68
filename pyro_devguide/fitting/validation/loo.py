"""An estimate of how well a fit predicts observations that it has not seen."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

MAX_REFITS = 10
"""Past so many, ten folds cost less than a refit for each row."""


class Scored(NamedTuple):
    """What tells the observations of one estimate from another's."""

    values: Tensor
    """Those that were observed, row after row. A factor has none."""
    counts: Tensor
    """How many of them each observation has."""
    arrays: frozenset[bytes]
    """Digests of the arguments that the observations come from."""
    unscored: tuple[str, ...]
    """The factors that depend on data, and are left out."""


@dataclass(frozen=True, eq=False)
class Loo:
    """An estimate of how well a fit would predict each observation, had it not seen it.

    Attributes:
        elpd: The sum of the log predictive densities. Higher is better.
        se: Its standard error.
        p_loo: How much better the fit does on the data that it saw: its effective number of
            parameters. Many more than it has is a sign of a wrong model.
        max_k: The highest of ``pareto_k``.
        k_threshold: The k above which importance sampling fails: 0.7, or less with few draws.
        pareto_k: For each observation, the tail shape of its importance weights. It is high for
            one that sways the fit, and NaN from `FitResult.kfold`.
        pointwise: Each observation's term of ``elpd``.
        refitted: Whether each term comes from a fit without its observation.
        rows: The flat positions of the observations, in the order of ``pointwise``, under the name
            of the first observed site in their plate.
    """

    elpd: float = field(init=False)
    se: float = field(init=False)
    p_loo: float = field(init=False)
    max_k: float = field(init=False)
    k_threshold: float
    pareto_k: Tensor = field(repr=False)
    pointwise: Tensor = field(repr=False)
    refitted: Tensor = field(repr=False)
    rows: dict[str, Tensor] = field(repr=False)
    _in_sample: float = field(repr=False)
    _scored: Scored | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        elpd, se = float(self.pointwise.sum()), standard_error(self.pointwise)
        max_k = float(self.pareto_k.max())
        vars(self).update(elpd=elpd, se=se, p_loo=self._in_sample - elpd, max_k=max_k)

    @property
    def largest_k(self) -> float:
        """Another name for ``k_threshold``."""
        return self.k_threshold

    @property
    def doubtful(self) -> Tensor:
        """For each observation, whether its k is too high and it has not been refitted."""
        return (self.pareto_k > self.k_threshold) & ~self.refitted

    def influential(self) -> list[tuple[str, int, float]]:
        """The site, position and k of each observation whose k is too high, the worst first."""
        return self._located(self.pareto_k > self.k_threshold)

    def doubt(self, name: Callable[[str, int], str], remedy: str) -> str | None:
        """What to tell the user, if anything. ``name`` spells a site and a position."""
        if not (found := self._located(self.doubtful)):
            return None
        worst = ", ".join(f"{name(site, row)} (k = {k:.2f})" for site, row, k in found[:5])
        return (
            f"{len(found):,} of {len(self.pareto_k):,} observations have a Pareto k above "
            f"{self.k_threshold:.2f}, so the estimate may be too high: {worst}. {remedy}"
        )

    def _located(self, chosen: Tensor) -> list[tuple[str, int, float]]:
        sites = [site for site, rows in self.rows.items() for _ in range(len(rows))]
        positions, indices = torch.cat(list(self.rows.values())), chosen.nonzero()[:, 0].tolist()
        found = [(sites[i], int(positions[i]), float(self.pareto_k[i])) for i in indices]
        return sorted(found, key=lambda each: -each[2])


def standard_error(terms: Tensor) -> float:
    """The standard error of the sum of ``terms``."""
    return math.sqrt(len(terms) * float(terms.var(correction=0)))
