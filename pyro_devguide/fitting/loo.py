"""Leave-one-out cross-validation by Pareto-smoothed importance sampling.

See Vehtari, Gelman and Gabry (2017), and for draws from a guide, Magnusson et al. (2019).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyro_devguide.fitting.checks.weights import largest_k, smooth
from pyro_devguide.model.handlers import Values
from pyro_devguide.posterior.observations import Observed
from pyro_devguide.posterior.spill import Spill

_SLIGHT = 0.05  # Nats. A row whose log-likelihood varies less leaves the weights' tail as it is.


@dataclass(frozen=True, eq=False)
class Loo:
    """An estimate of how well a fit would predict each observation, had it not seen it.

    Attributes:
        elpd: The sum of the log predictive densities. Higher is better.
        se: Its standard error.
        pareto_k: For each observation, the tail shape of its importance weights. Above
            ``largest_k``, its estimate is in doubt, as it is for one that sways the fit.
        pointwise: Each observation's term of ``elpd``.
        largest_k: 0.7, or less if there were few draws.
        rows: By site, the flat positions of its observations, in the order of ``pointwise``.
    """

    elpd: float
    se: float
    largest_k: float
    pareto_k: Tensor = field(repr=False)
    pointwise: Tensor = field(repr=False)
    rows: dict[str, Tensor] = field(repr=False)

    def influential(self) -> list[tuple[str, int, float]]:
        """The site, position and k of each observation whose k is too high, the worst first."""
        found = []
        for (site, rows), ks in zip(
            self.rows.items(), self.pareto_k.split(list(map(len, self.rows.values()))), strict=True
        ):
            high = ks > self.largest_k
            found += [
                (site, *pair) for pair in zip(rows[high].tolist(), ks[high].tolist(), strict=True)
            ]
        return sorted(found, key=lambda each: -each[2])

    def doubt(self, method: str) -> str | None:
        """What to tell the user of a fit whose draws come from ``method``, if anything."""
        if not (found := self.influential()):
            return None
        worst = ", ".join(f"{site}[{row}] (k = {k:.2f})" for site, row, k in found[:5])
        remedy = "Look at those rows for errors, or try a likelihood with heavier tails."
        if method == "variational" and 2 * len(found) > len(self.pareto_k):
            remedy = "With so many, the guide is the likely cause: fit with refine=True."
        return (
            f"{len(found):,} of {len(self.pareto_k):,} observations have a Pareto k above "
            f"{self.largest_k:.2f}, so the estimate may be too high: {worst}. {remedy}"
        )


def leave_one_out(
    batches: Iterable[tuple[Values, Tensor]], observed: Mapping[str, Observed], reliable: bool
) -> Loo:
    """Estimate from batches of log-likelihoods and log weights, in bounded memory.

    If the fit is ``reliable``, the tail of its own weights has been judged already. A row's k is
    then too high only if it also is without them.
    """
    rows = {name: each.seen.flatten().nonzero()[:, 0].cpu() for name, each in observed.items()}
    if not any(map(len, rows.values())):
        raise ValueError("Every observation is masked, so there is none to leave out.")
    weights: list[float] = []  # Small tensors between the large ones would fragment the heap.
    with Spill() as spill:
        for values, log_weights in batches:
            flat = {name: values[name].reshape(len(log_weights), -1) for name in rows}
            table = torch.cat([_selected(flat[name].cpu().float(), rows[name]) for name in rows], 1)
            usable = log_weights.isfinite() & ~table.amax(1).isnan()
            spill.append(table if usable.all() else table[usable])
            weights += log_weights[usable].tolist()
        log_weights = torch.tensor(weights, dtype=torch.float64, device="cpu")
        if len(log_weights) < 2:
            raise ValueError("The model has no density at the fit's draws. See result.problems.")
        log_weights -= log_weights.max()
        common, limit = smooth(log_weights), largest_k(len(log_weights))
        rejudged = limit if reliable else math.inf
        found = spill.map_columns(lambda b: _estimate(b.double(), log_weights, common, rejudged))
    pointwise, pareto_k = found["density"], found["k"]
    elpd = float(pointwise.sum())
    return Loo(elpd, standard_error(pointwise), limit, pareto_k, pointwise, rows)


def standard_error(terms: Tensor) -> float:
    """The standard error of the sum of ``terms``."""
    return math.sqrt(len(terms) * float(terms.var(correction=0)))


def _selected(table: Tensor, columns: Tensor) -> Tensor:
    return table if len(columns) == table.shape[1] else table[:, columns]


def _estimate(
    log_likelihood: Tensor, log_weights: Tensor, common: tuple[Tensor, float], rejudged: float
) -> dict[str, Tensor]:
    """Each column's log predictive density and Pareto k; above ``rejudged``, its own k."""
    lowest, highest = log_likelihood.aminmax(dim=0)
    densities = lowest - (common[0] @ (lowest - log_likelihood).exp()).log()
    shapes = torch.full_like(densities, 0.0 if common[1] > rejudged else common[1])
    for column in (~(highest - lowest < _SLIGHT)).nonzero()[:, 0].tolist():
        own = log_likelihood[:, column]
        weights, k = smooth(log_weights - own)
        shapes[column] = min(k, smooth(-own)[1]) if k > rejudged else k
        densities[column] = (weights.log() + own).logsumexp(0)
    return {"density": densities, "k": shapes}
