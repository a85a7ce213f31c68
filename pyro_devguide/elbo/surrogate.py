"""The surrogate ELBO: a flat sum of costs whose gradient estimates that of their expectation."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyro.infer
import torch
from pyro import poutine
from pyro.infer.enum import get_importance_trace
from pyro.infer.util import is_validation_enabled
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from pyro_devguide.elbo import faults
from pyro_devguide.elbo.accumulator import total
from pyro_devguide.elbo.baselines import baseline_options, leave_one_out_across
from pyro_devguide.elbo.capturable import Capturable
from pyro_devguide.elbo.densities import Densities
from pyro_devguide.elbo.estimators import check_options
from pyro_devguide.elbo.gradients import PendingGradients
from pyro_devguide.elbo.particle import Particle, ParticleLoss, running
from pyro_devguide.elbo.run import Task, plates_of
from pyro_devguide.placement import placed_pair

_PARTICLES = "num_particles_vectorized"  # Pyro's name for the plate.
_PARTICLES_PER_READ = 32
_OPTIONS = (
    "num_particles", "vectorize_particles", "estimator", "temperature", "straight_through",
    "baseline", "sticking_the_landing", "analytic_kl",
)  # fmt: skip


@dataclass(frozen=True)
class Nesting:
    """How deep the plates of one model and guide were found to be, the particles' included."""

    model: Any
    guide: Any
    depth: int

    def is_of(self, model: Any, guide: Any) -> bool:
        return (self.model, self.guide) == (model, guide)  # Bound methods are only ever equal.


def _in_batches(outcomes: Iterator[ParticleLoss]) -> Iterator[list[ParticleLoss]]:
    """Outcomes are kept until their sum is read, so very many particles take several reads."""
    while batch := list(islice(outcomes, _PARTICLES_PER_READ)):
        yield batch


def _no_guide(*args: Any, **kwargs: Any) -> None:
    pass


class SurrogateELBO(Capturable, pyro.infer.ELBO):
    """Minus the ELBO, ``E_q[log q(z) - log p(x, z)]``, plus any added costs.

    It takes the arguments of Pyro's ``ELBO``, and these by keyword. A guide site's ``infer`` dict
    overrides the first four.

    Args:
        estimator: For sites that are not reparameterised: ``"score_function"``, ``"disarm"`` or
            the biased ``"gumbel_softmax"``. Sites that it cannot serve use the score function.
        temperature: Of the Gumbel-softmax relaxation; a number or a tensor.
        straight_through: Whether relaxed sites take discrete values in the forward pass.
        baseline: ``"leave_one_out"``, or a dict of Pyro's baseline options.
        sticking_the_landing: Whether to drop the part of the entropy's gradient whose mean is zero.
        analytic_kl: Whether to use closed-form KL divergences where they exist and are valid.

    Examples:
        >>> elbo = dg.SurrogateELBO(num_particles=4, baseline="leave_one_out")
        >>> elbo.differentiable_loss(model, dg.AutoNormal(model), y).backward()
    """

    def __init__(
        self,
        *args: Any,
        estimator: str = "score_function",
        temperature: float | Tensor = 0.5,
        straight_through: bool = False,
        baseline: str | Mapping[str, Any] | None = None,
        sticking_the_landing: bool = False,
        analytic_kl: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.estimator, self.baseline = estimator, baseline
        self.temperature, self.straight_through = temperature, straight_through
        self.sticking_the_landing, self.analytic_kl = sticking_the_landing, analytic_kl
        self._nesting: Nesting | None = None
        if not (self.num_particles >= 1 and self.num_particles == int(self.num_particles)):
            raise ValueError(f"num_particles must be a positive integer, not {self.num_particles}.")
        where = f"for {type(self).__name__}"
        check_options(self._options(), where)
        if baseline_options(baseline, where)["leave_one_out"] and self.num_particles < 2:
            raise ValueError("The leave-one-out baseline needs 2 or more particles.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_nesting": None}  # The model may not be picklable.

    def loss(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss. If it is not finite, a warning names the site."""
        loss = 0.0
        particles = self._particles(model, guide, args, kwargs, gradients=False)
        for outcomes in _in_batches(particle.outcome for particle in particles):
            share = self._mean([outcome.loss for outcome in outcomes]).item()
            loss += share
            if not math.isfinite(share):
                warnings.warn(faults.describe_loss(share, outcomes), RuntimeWarning, stacklevel=2)
        return loss

    def _eager_loss(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        return self._surrogate(model, guide, args, kwargs)

    def surrogate_loss(self, program: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        """Like the function ``surrogate_loss``, with this object's particles and estimators."""
        return self._surrogate(None, program, args, kwargs)

    def loss_and_grads(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss and add its gradient to each parameter's ``.grad``.

        Raises:
            FloatingPointError: If the loss is NaN or a parameter's gradient is not finite. It
                names the site, and the parameters' ``.grad`` are left as they were.
        """

        def backward(particle: Particle) -> ParticleLoss:
            surrogate = self._mean([particle.outcome.loss, *particle.corrections()])
            pending.watch(particle.params)
            if surrogate.requires_grad:
                surrogate.backward(retain_graph=self.retain_graph)
            return particle.outcome

        loss = 0.0
        with PendingGradients() as pending:
            for outcomes in _in_batches(map(backward, self._particles(model, guide, args, kwargs))):
                share = self._mean([outcome.loss.detach() for outcome in outcomes])
                value = total([share, pending.checksum()]).item()
                if not math.isfinite(value):
                    value = share.item()
                    faults.check_step(value, pending.named(), outcomes)
                loss += value
        return loss

    def _surrogate(
        self, model: Callable | None, guide: Callable, args: Sequence, kwargs: Mapping
    ) -> Tensor:
        particles = list(self._particles(model, guide, args, kwargs, torch.is_grad_enabled()))
        corrections = [term for particle in particles for term in particle.corrections()]
        outcomes = [particle.outcome for particle in particles]
        loss = self._mean([x.loss for x in outcomes] + [c - c.detach() for c in corrections])
        if is_validation_enabled():
            faults.require_finite(loss, outcomes)
        return loss

    def _mean(self, losses: list[Tensor]) -> Tensor:
        return total(losses) / self.num_particles if self.num_particles > 1 else total(losses)

    def _particles(
        self,
        model: Callable | None,
        guide: Callable,
        args: Sequence,
        kwargs: Mapping,
        gradients: bool = True,
    ) -> Iterator[Particle]:
        """Particles come one by one, so that each graph can be freed before the next is built."""
        program = self._program(model, guide, args, kwargs)
        if self.vectorize_particles:
            yield self._vectorised(program, model, guide, gradients)
            return
        waiting = []
        for _ in range(int(self.num_particles)):
            particle = Particle(program, gradients)
            if any(term.needs_other_particles for term in particle.terms):
                waiting.append(particle)
            else:
                yield particle
        leave_one_out_across(term for particle in waiting for term in particle.terms)
        yield from waiting

    def _program(
        self, model: Callable | None, guide: Callable, args: Sequence, kwargs: Mapping
    ) -> Task:
        rest = args, kwargs, self._options(), self.max_plate_nesting
        if model is None:  # placed() would give some programs a trial run, with its side effects.
            return Task(placed_pair(guide, _no_guide)[0], None, *rest)
        placed_model, placed_guide = placed_pair(model, guide)
        inner = poutine.unwrap(guide)
        messenger = inner if isinstance(inner, GuideMessenger) else None
        return Task(placed_guide, placed_model, *rest, messenger)

    def _vectorised(self, program: Task, model: Any, guide: Any, gradients: bool) -> Particle:
        if math.isfinite(self.max_plate_nesting):
            return Particle(self._in_particle_plate(program, self.max_plate_nesting), gradients)
        known = self._nesting
        if known is None or not known.is_of(model, guide):
            self._nesting = known = Nesting(model, guide, self._probe_depth(program))
        try:
            return Particle(self._in_particle_plate(program, known.depth), gradients)
        except (ValueError, RuntimeError, IndexError):
            # Other arguments may lead the same model into deeper plates.
            if (depth := self._probe_depth(program)) <= known.depth:
                raise
        self._nesting = Nesting(model, guide, depth)
        return Particle(self._in_particle_plate(program, depth), gradients)

    def _probe_depth(self, program: Task) -> int:
        with poutine.block(), running(program, scored=()) as run:
            run.execute()
            if is_validation_enabled():
                Densities(run)  # Shape checks are strictest before there is a particle dim.
        sites = [*run.guide_trace.nodes.values(), *run.model_trace.nodes.values()]
        dims = [dim for site in sites if site["type"] == "sample" for _, dim in plates_of(site)]
        return -min(dims, default=0) + (self.num_particles > 1)

    def _in_particle_plate(self, program: Task, depth: int) -> Task:
        if self.num_particles == 1:
            return program._replace(max_plate_nesting=depth)

        def in_plate(fn: Callable) -> Callable:
            return pyro.plate(_PARTICLES, int(self.num_particles), dim=-depth)(fn)

        return program._replace(
            guide=in_plate(program.guide),
            model=None if program.model is None else in_plate(program.model),
            max_plate_nesting=depth,
            particles=(_PARTICLES, -depth),
        )

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def _get_trace(self, model: Callable, guide: Callable, args: Any, kwargs: Any) -> Any:
        """Pyro's scored pair of traces, for tools that ask any ``ELBO`` for them."""
        model, guide = placed_pair(model, guide)
        return get_importance_trace("flat", self.max_plate_nesting, model, guide, args, kwargs)


def surrogate_loss(program: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run ``program(*args, **kwargs)``, which samples and calls `add_cost`.

    For particles and other options, use ``SurrogateELBO(...).surrogate_loss``.

    Returns:
        The total cost ``c``, with a gradient that estimates that of ``E[c]``.

    Examples:
        >>> p = torch.tensor(0.5, requires_grad=True)
        >>> def program():
        ...     dg.add_cost("heads", pyro.sample("coin", dist.Bernoulli(p)))
        >>> dg.surrogate_loss(program).backward()
    """
    return SurrogateELBO().surrogate_loss(program, *args, **kwargs)
