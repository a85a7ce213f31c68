"""What the driver asks of a kernel, which moves all the chains and keeps nothing of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyro_devguide.mcmc.metric import Metric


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


class Block(NamedTuple):
    """Some transitions of all the chains. Each tensor begins with ``(transitions, chains)``."""

    points: Tensor
    gradients: Tensor
    ends: Tensor
    """Where a trajectory diverged or left the support. Other entries mean nothing."""
    outcome: Outcome


class Trajectory(NamedTuple):
    """How a kernel is to integrate."""

    metric: Metric
    step_sizes: np.ndarray
    most_steps: int
    duration: float
    ends_at_a_turn: bool
    """Whether a U-turn takes the place of ``duration``, if the kernel can look for one."""
    is_jittered: bool
    """Whether lengths vary up to ``duration``, so that no direction comes back to its start."""


class TransitionKernel(ABC):
    """A Markov transition for all the chains, which knows nothing of tuning or storage."""

    description: str  # It completes "The chains run ...".
    shortest_block = 1  # Transitions, for which it is worth waiting for the results.

    @abstractmethod
    def run(self, position: Tensor, trajectory: Trajectory, first: int, count: int) -> Block:
        """Take ``count`` transitions. Their random numbers follow from the number of the first."""
