"""One particle's loss, and the terms that make its gradient an estimate of the expectation's."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_devguide.capture.record.interpose import interposer
from pyro_devguide.elbo import path_derivative
from pyro_devguide.elbo.accumulator import beside, total
from pyro_devguide.elbo.baselines import (
    ScoreTerm,
    baseline_options,
    leave_one_out_along,
    subtract_baselines,
)
from pyro_devguide.elbo.costs import Cost, total_cost
from pyro_devguide.elbo.densities import Densities, sample_sites
from pyro_devguide.elbo.downstream import downstream_costs
from pyro_devguide.elbo.estimators import Draw
from pyro_devguide.elbo.run import Latent, Task, TrackedRun, plates_of
from pyro_devguide.elbo.tracker import Tracker


@contextmanager
def running(
    program: Task, scored: Collection[str] | None = None, given: Mapping[str, Draw] | None = None
) -> Iterator[TrackedRun]:
    """A run, not yet executed, whose tracker may watch until the block ends."""
    with interposer() as start:
        yield TrackedRun(program, Tracker(start), scored, given)


class ParticleLoss(NamedTuple):
    """A particle's loss, with what it takes to explain a fault in it or in its gradient."""

    loss: Tensor
    costs: list[Cost]
    program: Task
    draws: Mapping[str, Draw]


class Particle:
    """One run of a program. With vectorised particles, one run holds them all.

    With ``corrections()`` added, the gradient of ``outcome.loss`` is the estimate.
    """

    def __init__(self, program: Task, gradients: bool = True) -> None:
        with running(program, scored=None if gradients else ()) as run:
            run.execute()
            stick = gradients and program.options["sticking_the_landing"]
            densities = Densities(run, _at_fixed_parents(run) if stick else None)
        costs = [cost.reduced() for cost in densities.costs]
        if not gradients:  # No backward pass will free the graph.
            costs = [cost._replace(value=cost.value.detach()) for cost in costs]
        self.outcome = ParticleLoss(
            total_cost(costs), costs, program, run.draws() if gradients else {}
        )
        self.params = run.params
        self.terms: list[ScoreTerm] = []
        self._fixed_draws = densities.fixed_draws
        self._baseline_losses: list[Tensor] = []
        if run.score_plates:
            self._add_score_terms(run, densities)

    def corrections(self) -> list[Tensor]:
        added = [term.score * term.weight for term in self.terms] + self._baseline_losses
        return [total(added, self._fixed_draws)] if added or self._fixed_draws else []

    def _add_score_terms(self, run: TrackedRun, densities: Densities) -> None:
        weights, opposite_weights = _weights(run, densities), _opposite_weights(run)
        for name, score in densities.scores.items():
            latent = run.latents[name]
            if latent.draw.score is not None and name in opposite_weights:
                score = latent.draw.score
            if not score.requires_grad:
                continue
            # A site with no costs after it in this run still owes its baseline's term.
            weight = beside(weights[name], score) if name in weights else score.new_zeros(())
            term = ScoreTerm(name, score, weight)
            if name not in opposite_weights:
                self._subtract_baselines(term, latent, run.program)
            elif (opposite := opposite_weights[name]) is not None:
                term.weight = weight - beside(opposite, score)
            self.terms.append(term)

    def _subtract_baselines(self, term: ScoreTerm, latent: Latent, program: Task) -> None:
        given = latent.site["infer"].get("baseline", program.options["baseline"])
        if not given:
            return
        options = baseline_options(given, f"at site {term.name!r}")
        dims = [dim for _, dim in plates_of(latent.site) if -dim <= term.score.dim()]
        shape = [term.score.shape[d] if d in dims else 1 for d in range(min(dims, default=0), 0)]
        weight = term.weight.to(term.score.device)
        term.weight = weight.expand(torch.broadcast_shapes(weight.shape, shape))
        loss = subtract_baselines(term, options, sign=1 if program.model is None else -1)
        if loss is not None:
            self._baseline_losses.append(loss)
        if not options["leave_one_out"]:
            return
        if program.options["num_particles"] < 2:
            raise ValueError(
                f"The leave-one-out baseline at site {term.name!r} needs 2 or more particles."
            )
        if program.particles is None:
            term.needs_other_particles = True
        else:
            term.weight = leave_one_out_along(term.weight, program.particles[1])


def _weights(run: TrackedRun, densities: Densities) -> dict[str, Tensor]:
    crossings = [(x.parents, plates_of(x.site)) for x in run.latents.values() if x.parents]
    if run.escaped is not None:
        particles = run.program.particles
        crossings.append((run.escaped, frozenset([particles] if particles else [])))
    sums = downstream_costs(densities.costs, run.score_plates, crossings)
    return {name: sums[x.number] for name, x in run.latents.items() if x.number in sums}


def _opposite_weights(run: TrackedRun) -> dict[str, Tensor | None]:
    """The downstream cost of each site that has an opposite value, had it taken that value.

    Sites that do not depend on each other change together, so each layer takes one more run.
    What lies before the layer keeps its value, and what depends on it is drawn afresh.
    """
    layers: dict[int, dict[str, Draw]] = {}
    for name, latent in run.latents.items():
        if latent.draw.opposite is not None:
            layers.setdefault(latent.layer, {})[name] = Draw(latent.draw.opposite)
    weights: dict[str, Tensor | None] = {}
    draws = run.draws() if layers else {}
    for layer, opposites in layers.items():
        kept = {
            name: draw.detached()
            for name, draw in draws.items()
            if run.latents[name].layer <= layer
        }
        with torch.no_grad(), running(run.program, opposites, kept | opposites) as other:
            other.tracker.start()
            other.execute()
            densities = Densities(other)
        if other.has_stray_noise:
            warnings.warn(
                f"Site {next(iter(opposites))!r} uses 'score_function' in place of 'disarm', "
                "which must repeat the guide's random numbers. Draw them all with pyro.sample.",
                stacklevel=2,
            )
            return {}
        found = _weights(other, densities)
        weights |= {name: found.get(name) for name in opposites}
    return weights


def _at_fixed_parents(run: TrackedRun) -> dict[str, Any]:
    """Each site's distribution given detached draws of the others, where that differs.

    Detaching a conditional's parameters would also cut the path through its parents' draws.
    """
    sites = [site for site in sample_sites(run.guide_trace) if path_derivative.applies(site)]
    if not path_derivative.are_conditional(site["value"] for site in sites):
        return {}
    fixed = {name: draw.detached() for name, draw in run.draws().items()}
    with running(run.program, (), fixed) as other:
        other.tracker.start()
        other.execute(guide_only=True)
    if other.has_stray_noise:
        return {}
    return {site["name"]: site["fn"] for site in sample_sites(other.guide_trace)}
