"""The kernel for accelerators: Hamiltonian Monte Carlo for all chains as one tensor program.

The chains take the same number of leapfrog steps, so a trajectory is one captured step repeated,
with no wait for the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.mcmc.kernel import Block, Outcome, Trajectory, TransitionKernel
from pyro_devguide.mcmc.metric import Metric
from pyro_devguide.mcmc.target import Target
from pyro_devguide.rng import Streams
from pyro_devguide.thresholds import THRESHOLDS

_GOLDEN = (math.sqrt(5) - 1) / 2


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


def leapfrog(value_and_grad: Callable, state: Sequence[Tensor]) -> Sequence[Tensor]:
    """Take one step. ``state`` holds a `Phase` and a `Metric`; the fields that change return."""
    old, metric = Phase(*state[: len(Phase._fields)]), Metric(*state[len(Phase._fields) :])
    step = old.step_size[:, None]
    momentum = old.momentum + step / 2 * old.force
    position = old.position + step * metric.velocity(momentum)
    log_density, gradient = value_and_grad(position)
    log_density = log_density.to(position)
    force = metric.force(gradient)
    momentum = momentum + step / 2 * force
    error = momentum.square().sum(-1) / 2 - log_density - old.first_energy
    is_sound = (error < THRESHOLDS.divergence) & (error > -torch.inf)
    lost, outside = old.lost | ~is_sound, ~(log_density > -torch.inf)
    # Where there is a density and no gradient, the chains miss a part of the posterior.
    error = torch.where(old.lost | outside, old.error, error.where(is_sound, torch.inf))
    position = torch.where(old.lost[:, None], old.position, position)  # It shows what went wrong.
    return position, momentum, force, log_density, error, lost


class LockStepKernel(TransitionKernel):
    """Hamiltonian Monte Carlo in which all the chains take the same number of steps.

    ``points`` and ``metric`` show the shapes that all later ones have.
    """

    shortest_block = 5

    def __init__(self, target: Target, points: Tensor, metric: Metric, streams: Streams) -> None:
        rows, column = torch.zeros_like(points), torch.zeros_like(points[:, 0])
        fields = points, rows, rows, column, column, column > 0, column, column
        self._phase = Phase(*(field.clone() for field in fields))
        self._metric, self._streams = Metric(*(each.clone() for each in metric)), streams
        self._leapfrog = target.iteration(leapfrog, [*self._phase, *self._metric])
        self.description = f"in lock step, as one tensor program on {points.device}"
        if why := target.why_eager():
            self.description += f", and call Python for each gradient, because {why}"

    def run(self, position: Tensor, trajectory: Trajectory, first: int, count: int) -> Block:
        phase = self._phase
        for mine, new in zip(self._metric, trajectory.metric, strict=True):
            mine.copy_(new)
        for field in phase:
            field.zero_()
        phase.position.copy_(position)
        self._leapfrog(1)  # A step of size zero finds the density and the force.
        current = [position, phase.force.clone(), phase.log_density.clone()]
        sizes = torch.from_numpy(trajectory.step_sizes).to(position, non_blocking=True)
        typical, found = math.exp(sum(map(math.log, trajectory.step_sizes)) / len(sizes)), []
        with self._streams("chains", first, torch_only=True):
            for number in range(first, first + count):
                steps = trajectory.duration / typical + 1e-9
                phase.step_size.copy_(sizes)
                if trajectory.is_jittered:
                    steps = 1 + steps * (0.25 + 0.75 * (number * _GOLDEN % 1)) / 0.875
                    # A smaller step now and then frees a chain from a narrow place.
                    phase.step_size.mul_(torch.empty_like(sizes).uniform_(0.75, 1))
                outcome = self._transition(current, int(max(1, min(steps, trajectory.most_steps))))
                found.append((*current[:2], phase.position.clone(), *outcome))
        points, forces, ends, *figures = map(torch.stack, zip(*found, strict=True))
        return Block(points, self._metric.gradient(forces), ends, Outcome(*figures))

    def _transition(self, current: list[Tensor], steps: int) -> Outcome:
        """Replace the position, force and log density in ``current``."""
        phase, (position, force, log_density) = self._phase, current
        phase.position.copy_(position)
        phase.force.copy_(force)
        energy = phase.momentum.normal_().square().sum(-1) / 2 - log_density
        phase.first_energy.copy_(energy)
        phase.error.zero_()
        phase.lost.zero_()
        lost = ~self._leapfrog(steps) | phase.lost

        diverging = phase.error >= THRESHOLDS.divergence
        chance = phase.error.neg().exp().clamp(max=1)
        accepted = (torch.rand_like(chance) < chance) & ~lost
        current[0] = torch.where(accepted[:, None], phase.position, position)
        current[1] = torch.where(accepted[:, None], phase.force, force)
        current[2] = torch.where(accepted, phase.log_density, log_density)
        return Outcome(
            lp=current[2],
            energy=torch.where(accepted, energy + phase.error, energy),
            acceptance_rate=chance,
            diverging=diverging,
            left_support=lost & ~diverging,
            step_size=phase.step_size.clone(),
            n_steps=torch.full_like(chance, steps, dtype=torch.long),
        )
