"""One transition of Hamiltonian Monte Carlo for all chains at once.

The chains take the same number of leapfrog steps, so a trajectory is one captured step repeated:
a loop in C on the CPU, and on any device no wait for the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.mcmc.jumps import Modes
from pyro_devguide.mcmc.metric import Metric
from pyro_devguide.mcmc.target import Target
from pyro_devguide.thresholds import THRESHOLDS


class Phase(NamedTuple):
    """Where the chains are on their trajectories. Each field has a row for each chain."""

    position: Tensor
    momentum: Tensor
    force: Tensor
    """The gradient, whitened like the momentum."""
    log_density: Tensor
    error: Tensor
    """The change in energy, up to the last point that had a density."""
    lost: Tensor
    """Whether the trajectory has diverged, or left the points that have a density."""
    first_energy: Tensor
    step_size: Tensor


class Outcome(NamedTuple):
    """What a transition shows of each chain. The names are ArviZ's, where it has one."""

    lp: Tensor
    energy: Tensor
    acceptance_rate: Tensor
    """As if the trajectory had ended before it left the support, which no step size prevents."""
    diverging: Tensor
    left_support: Tensor
    step_size: Tensor
    n_steps: Tensor


def leapfrog(value_and_grad: Callable, state: Sequence[Tensor]) -> Sequence[Tensor]:
    """Take one step. ``state`` holds a `Phase` and a `Metric`; the fields that change return."""
    old, metric = Phase(*state[: len(Phase._fields)]), Metric(*state[len(Phase._fields) :])
    step = old.step_size[:, None]
    momentum = old.momentum + step / 2 * old.force
    position = old.position + step * metric.velocity(momentum)
    log_density, gradient = value_and_grad(position)
    force = metric.force(gradient)
    momentum = momentum + step / 2 * force
    error = momentum.square().sum(-1) / 2 - log_density - old.first_energy
    lost, outside = old.lost | ~(error.abs() < THRESHOLDS.divergence), ~(log_density > -torch.inf)
    # Where there is a density and no gradient, the chains miss a part of the posterior.
    error = torch.where(old.lost | outside, old.error, error.where(~error.isnan(), torch.inf))
    position = torch.where(old.lost[:, None], old.position, position)  # It shows what went wrong.
    return position, momentum, force, log_density, error, lost


class Hamiltonian:
    """The chains' current points, and the means to move them."""

    def __init__(self, target: Target, points: Tensor) -> None:
        rows, column = torch.zeros_like(points), torch.zeros_like(points[:, 0])
        fields = points, rows, rows, column, column, column > 0, column, column
        self._phase = Phase(*(field.clone() for field in fields))
        self.metric, self._density = Metric.identity(points[0]), target.density
        self._leapfrog = target.iteration(leapfrog, [*self._phase, *self.metric])
        self.place(points, self.metric)

    def place(self, points: Tensor, metric: Metric) -> None:
        """Put the chains at ``points``, under a new metric."""
        for mine, new in zip(self.metric, metric, strict=True):
            mine.copy_(new)
        phase = self._phase
        for field in phase:
            field.zero_()
        phase.position.copy_(points)
        self._leapfrog.advance(1)  # A step of size zero finds the density and the force.
        self.position, self.force = points.clone(), phase.force.clone()
        self.log_density = phase.log_density.clone()

    @property
    def ends(self) -> Tensor:
        """Where the last trajectories ended, or where they were lost."""
        return self._phase.position.clone()

    def jump(self, modes: Modes) -> None:
        """Offer each chain a move to another mode."""
        points, log_jacobian = modes.propose(self.position)
        log_density, gradient = self._density.value_and_grad(points)
        gain = log_density.to(points) - self.log_density + log_jacobian
        accepted = (torch.rand_like(gain).log() < gain) & gradient.isfinite().all(1)
        self._accept(accepted, points, self.metric.force(gradient), log_density.to(points))

    def transition(self, step_size: float, steps: int) -> Outcome:
        phase = self._phase
        phase.position.copy_(self.position)
        phase.force.copy_(self.force)
        energy = phase.momentum.normal_().square().sum(-1) / 2 - self.log_density
        phase.first_energy.copy_(energy)
        phase.error.zero_()
        phase.lost.zero_()
        # A smaller step now and then frees a chain from a narrow place.
        phase.step_size.uniform_(step_size / 2, step_size)
        lost = ~self._leapfrog.advance(steps) | phase.lost

        diverging = phase.error.abs() >= THRESHOLDS.divergence
        chance = phase.error.neg().exp().clamp(max=1) * ~diverging
        accepted = (torch.rand_like(chance) < chance) & ~lost
        self._accept(accepted, phase.position, phase.force, phase.log_density)
        return Outcome(
            lp=self.log_density,
            energy=torch.where(accepted, energy + phase.error, energy),
            acceptance_rate=chance,
            diverging=diverging,
            left_support=lost & ~diverging,
            step_size=phase.step_size.clone(),
            n_steps=torch.full_like(chance, steps, dtype=torch.long),
        )

    def _accept(self, rows: Tensor, position: Tensor, force: Tensor, log_density: Tensor) -> None:
        self.position = torch.where(rows[:, None], position, self.position)
        self.force = torch.where(rows[:, None], force, self.force)
        self.log_density = torch.where(rows, log_density, self.log_density)
