"""Tunes the chains in windows, then samples until they have mixed or their budget is spent."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.mcmc.hamiltonian import Hamiltonian, Outcome
from pyro_devguide.mcmc.jumps import Modes
from pyro_devguide.mcmc.metric import Metric, fit_metric, widest_spread
from pyro_devguide.mcmc.mixing import Mixing, sd_errors, suspects
from pyro_devguide.mcmc.target import Target
from pyro_devguide.model.handlers import Values
from pyro_devguide.posterior.vectorized import rounding_noise
from pyro_devguide.rng import Streams
from pyro_devguide.thresholds import THRESHOLDS

CHAINS = 8

_WINDOWS = (20, 20, 30, 50, 20)  # Transitions. Each but the last ends with a new metric.
_TUNING_BLOCK, _SAMPLING_BLOCK = 5, 25
_FIRST_LOOK, _AMPLE_DRAWS, _MOST_DRAWS = 150, 400, 4000  # for each chain
_MOST_STORED = 2**24  # numbers
_MOST_STEPS = 512  # in a trajectory
_WORK = 2**31  # Leapfrog steps, times the numbers that a run of the model holds.
_LEAST_BUDGET, _LARGEST_BUDGET = 10_000, 400_000
_MOST_RESTARTS = 4
_MOST_NOTED = 64  # points of each kind at which something went wrong
_HALF_TURN = 2.5  # A trajectory's longest time, in sds of the widest direction.
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass
class Plan:
    """The tuning, and how far the chains have come. Blocks depend on nothing else."""

    budget: int
    """The most leapfrog steps that each chain may take."""
    steps: int = 0
    transitions: int = 0
    step_size: float = 0.3
    duration: float = _HALF_TURN
    rejection: float = 0.12
    """The share of rejected proposals that tuning aims for."""
    windows: list[int] = field(default_factory=lambda: list(_WINDOWS))
    """The tuning that is still to come."""
    next_look: int = _FIRST_LOOK
    thinning: int = 1
    restarts: int = 0
    dropped_divergences: int = 0
    """Those among the draws that restarts have thrown away."""
    overflowed: bool = False
    """Whether a trajectory has met a density that is NaN by overflow."""
    finished: bool = False


class Verdict(NamedTuple):
    """The columns of the chains' values that have mixed worst, and their figures."""

    columns: np.ndarray
    mixing: Mixing
    sd_errors: np.ndarray
    sd_limits: np.ndarray


class Chains:
    """Chains that `start` or `load_state_dict` puts in place.

    Attributes:
        modes: Those between which the chains jump, if any.
        dropped: Some of the draws that diverged and were thrown away.
        strays: Some of the points at which trajectories were lost.
    """

    def __init__(self, target: Target, streams: Streams) -> None:
        self.target, self.density, self._streams = target, target.density, streams
        self.plan = Plan(budget=0)
        self.modes: Modes | None = None
        place = {"device": self.density.device, "dtype": self.density.dtype}
        self.dropped = self.strays = torch.zeros(0, self.density.size, **place)  # type: ignore[call-overload]
        self._points: list[Tensor] = []  # Blocks, each of shape (draws, chains, size).
        self._forces: list[Tensor] = []
        self._outcomes: list[Outcome] = []
        self._sites: Values | None = None
        self._verdict: Verdict | None = None

    def start(self, points: Tensor, gradients: Tensor, modes: Modes | None = None) -> None:
        """Take the first metric from some points with a density, and start at the first few."""
        self.plan.budget, self.modes = self._budget(), modes
        spread, slopes = self._within_modes(points.cpu().double()), gradients.cpu().double()
        self._metric = fit_metric(spread, slopes).to(points)
        self._position = points[torch.arange(CHAINS, device=points.device) % len(points)]

    @property
    def count(self) -> int:
        """How many draws each chain has made since it was tuned."""
        return 0 if self.plan.windows else sum(map(len, self._points))

    def points(self) -> Tensor:
        """The draws, of shape ``(chains, draws, size)``."""
        return torch.cat(self._points).transpose(0, 1)

    def outcomes(self) -> Outcome:
        """What each draw's transition showed, of shape ``(chains, draws)``."""
        return Outcome._make(torch.cat(each).T for each in zip(*self._outcomes, strict=True))

    def sites(self) -> Values:
        """Each site's draws, of shape ``(chains, draws, *site shape)``."""
        if self._sites is None:
            found = self.target.sites(self.points().flatten(0, 1))
            self._sites = {name: each.unflatten(0, (CHAINS, -1)) for name, each in found.items()}
        return self._sites

    def values(self) -> Tensor:
        """The same as one tensor, of shape ``(chains, draws, columns)``."""
        place = self.density.device, self.density.dtype
        return torch.cat(
            [v.reshape(*v.shape[:2], -1).to(*place) for v in self.sites().values()], -1
        )

    def verdict(self) -> Verdict:
        if self._verdict is None:
            values, limits = self.values(), self.target.sd_limits()
            columns = suspects(values, limits.isfinite().to(values.device))
            draws = values[..., columns.to(values.device)].cpu().double().numpy()
            figures = Mixing.of(draws), sd_errors(draws), limits[columns].numpy()
            self._verdict = Verdict(columns.numpy(), *figures)
        return self._verdict

    def renew(self) -> None:
        """Let chains that ran out of steps before they had mixed take as many again."""
        plan = self.plan
        if plan.finished and self.verdict().mixing.shortfall().max() > 1:
            plan.budget, plan.finished = plan.steps + self._budget(), False

    @torch.no_grad()
    def advance(self) -> None:
        """Take one block of transitions. The host waits for the device only at its end."""
        plan, kernel = self.plan, self._kernel
        with self._streams("chains", plan.transitions, torch_only=True):
            kernel.place(self._position, self._metric)
            points, forces, outcomes, ends = [], [], [], []
            for _ in range(_TUNING_BLOCK if plan.windows else _SAMPLING_BLOCK):
                outcomes.append(self._draw())
                points.append(kernel.position)
                if plan.windows:
                    forces.append(kernel.force)
                else:
                    ends.append(kernel.ends)
        outcome = Outcome._make(map(torch.stack, zip(*outcomes, strict=True)))
        self._position, self._sites, self._verdict = kernel.position, None, None
        self._points.append(torch.stack(points))
        if plan.windows:
            self._forces.append(torch.stack(forces))
            self._tune(outcome)
        else:
            self._outcomes.append(self._examined(outcome, torch.stack(ends)))
            self._review(self._outcomes[-1])

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": dataclasses.asdict(self.plan),
            "coordinates": self.target.state_dict(),
            "metric": list(self._metric),
            "position": self._position,
            "points": self._points,
            "forces": self._forces,
            "outcomes": [outcome._asdict() for outcome in self._outcomes],
            "modes": self.modes and list(self.modes),
            "dropped": self.dropped,
            "strays": self.strays,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device, dtype = self.density.device, self.density.dtype
        self.plan = Plan(**state["plan"])
        self.target.load_state_dict(state["coordinates"])
        self._position = state["position"].to(device, dtype)
        self._metric = Metric(*state["metric"]).to(self._position)
        self._points = [block.to(device, dtype) for block in state["points"]]
        self._forces = [block.to(device, dtype) for block in state["forces"]]
        self._outcomes = [
            Outcome(**{name: each.to(device) for name, each in block.items()})
            for block in state["outcomes"]
        ]
        self.modes = Modes(*state["modes"]).to(self._position) if state.get("modes") else None
        self.dropped = state.get("dropped", self.dropped).to(device, dtype)  # Not in format 2.
        self.strays = state.get("strays", self.strays).to(device, dtype)

    def fit_the_density(self) -> bool:
        """Whether the density at some of the draws is still what it was when they were made."""
        if not self.count:
            return True
        points, then = self.points()[:, -1], self.outcomes().lp[:, -1]
        gaps = (self.density(points) - then).abs().cpu()
        return bool((gaps <= THRESHOLDS.changed_density + 4 * self._noise(points).max()).all())

    @cached_property
    def _kernel(self) -> Hamiltonian:
        return Hamiltonian(self.target, self._position)

    def _budget(self) -> int:
        return min(max(_WORK // self.density._elements, _LEAST_BUDGET), _LARGEST_BUDGET)

    def _draw(self) -> Outcome:
        """One stored draw. It diverges if any of the transitions that thinning drops did."""
        plan, diverged = self.plan, []
        for _ in range(1 if plan.windows else plan.thinning):
            # Lengths that are spread evenly, so that no direction comes back to where it began.
            time = plan.duration * (0.25 + 0.75 * (plan.transitions * _GOLDEN % 1))
            steps = math.ceil(min(time / (0.75 * plan.step_size), self._longest()))
            if self.modes is not None:
                self._kernel.jump(self.modes)
            outcome = self._kernel.transition(plan.step_size, steps)
            diverged.append(outcome.diverging)
            plan.transitions, plan.steps = plan.transitions + 1, plan.steps + steps
        return outcome._replace(diverging=reduce(torch.logical_or, diverged))

    def _longest(self) -> int:
        """Trajectories start short, while the metric is poor, and always leave room for draws."""
        plan = self.plan
        return min(16 + 2 * plan.transitions, _MOST_STEPS, plan.budget // 400)

    def _tune(self, outcome: Outcome) -> None:
        plan = self.plan
        rates = torch.stack([outcome.acceptance_rate, outcome.left_support.to(outcome.lp)])
        figures = torch.cat([rates.mean((1, 2)), _stuck(outcome).sum()[None].to(rates)])
        accepted, left, stuck = figures.tolist()
        if stuck and self._rescue(outcome):
            return
        # Rejections grow about as the square of the step size, until nearly all are rejected.
        gain = 0.2 if len(plan.windows) == 1 and len(self._points) > 1 else 0.4
        plan.step_size *= min((plan.rejection / max(1 - accepted, 1e-6)) ** gain, 2.0)
        plan.step_size *= 0.3 if accepted < 0.1 else 1.0
        plan.duration *= 0.7 if left > 0.4 else 1.0
        plan.step_size = max(min(plan.step_size, plan.duration / 2), 1e-12)
        if sum(map(len, self._points)) >= plan.windows[0]:
            if len(plan.windows) > 1:
                self._refit()
            plan.windows, self._points, self._forces = plan.windows[1:], [], []

    def _refit(self) -> None:
        points, forces = (torch.cat(each).cpu().double() for each in (self._points, self._forces))
        skipped = len(points) // 5
        gradients = self._metric.to(points).gradient(forces[skipped:])
        points = self._within_modes(points[skipped:])
        metric = fit_metric(points.flatten(0, 1), gradients.flatten(0, 1))
        self._metric = metric.to(self._position)
        self.plan.duration = _duration(metric, points)

    def _within_modes(self, points: Tensor) -> Tensor:
        """A trajectory stays in its mode, so the metric must not span the gaps between them."""
        return points if self.modes is None else self.modes.to(points).deviations(points)

    def _examined(self, outcome: Outcome, ends: Tensor) -> Outcome:
        """Count trajectories that met no density as divergent, if overflow was the cause."""
        left = outcome.left_support
        if not (lost := left | outcome.diverging).any():
            return outcome
        self.strays = torch.cat([self.strays, ends[lost][:CHAINS]])[-_MOST_NOTED:]
        # It takes a run of the model in Python, so one point speaks for the block.
        if not (left.any() and self.target.overflows(ends[left][0])):
            return outcome
        self.plan.overflowed = True
        return outcome._replace(diverging=lost, left_support=torch.zeros_like(left))

    def _rescue(self, outcome: Outcome) -> bool:
        """Move any chains that are stuck on a peak of rounding noise to where another chain is."""
        is_noise = _stuck(outcome).cpu() & (self._noise(self._position) > THRESHOLDS.rounding_noise)
        if not is_noise.any() or is_noise.all():
            return False
        donors = torch.arange(CHAINS, device="cpu").where(~is_noise, is_noise.int().argmin())
        donors = donors.to(self._position.device)
        self._position = self._position[donors]
        self._points = [block[:, donors] for block in self._points]
        self._forces = [block[:, donors] for block in self._forces]
        return True

    def _noise(self, points: Tensor) -> Tensor:
        return rounding_noise(lambda: [self.density(points)])[0]

    def _review(self, outcome: Outcome) -> None:
        """Decide whether to go on, to stop, or to tune again and start afresh."""
        plan, count = self.plan, self.count
        may_restart = plan.restarts < _MOST_RESTARTS and plan.steps < plan.budget / 2
        if may_restart and _stuck(outcome).any() and self._rescue(outcome):
            return self._restart()
        if may_restart and outcome.diverging.any():
            plan.rejection, plan.step_size = plan.rejection / 3, plan.step_size / 2
            return self._restart()
        plan.finished = plan.steps >= plan.budget
        at_leisure = plan.steps < plan.budget / 16
        if count >= max(plan.next_look, _AMPLE_DRAWS * (plan.steps < plan.budget / 10)):
            _, mixing, errors, limits = self.verdict()
            shortfall = float(mixing.shortfall().max())
            if shortfall > 2 and may_restart:  # The first windows can miss a long ridge.
                points = self._within_modes(torch.cat(self._points).cpu().double())
                if (duration := _duration(self._metric.to(points), points)) > 2 * plan.duration:
                    plan.duration = duration
                    return self._restart()
            # An sd that rests on rare draws is worth some more steps, though it may never settle.
            aims = limits * (2 / 3 if at_leisure else 1)
            if plan.steps < plan.budget / 2:
                shortfall = max(shortfall, float((errors / aims).max()) ** 2)
            plan.finished |= shortfall <= 1
            plan.next_look = int(count * min(max(1.1 * shortfall, 1.2), 2.5))
        most = max(2 * _FIRST_LOOK, min(_MOST_DRAWS, _MOST_STORED // (CHAINS * self.density.size)))
        if count >= most and not plan.finished:
            self._thin()

    def _thin(self) -> None:
        """Keep every other draw, from now on too."""
        outcomes, pairs = Outcome._make(each.T for each in self.outcomes()), self.count // 2
        diverging = outcomes.diverging[-2 * pairs :].unflatten(0, (pairs, 2)).any(1)
        kept = slice(self.count % 2 + 1, None, 2)
        self._outcomes = [Outcome._make(t[kept] for t in outcomes)._replace(diverging=diverging)]
        self._points, self._sites, self._verdict = [torch.cat(self._points)[kept]], None, None
        self.plan.thinning, self.plan.next_look = 2 * self.plan.thinning, self.plan.next_look // 2

    def _restart(self) -> None:
        plan = self.plan
        plan.windows, plan.next_look, plan.thinning = list(_WINDOWS[-2:]), _FIRST_LOOK, 1
        diverged = self.points()[self.outcomes().diverging]
        plan.restarts, plan.dropped_divergences = (
            plan.restarts + 1,
            plan.dropped_divergences + len(diverged),
        )
        self.dropped = torch.cat([self.dropped, diverged])[-_MOST_NOTED:]
        self._points, self._outcomes = [], []


def _duration(metric: Metric, points: Tensor) -> float:
    return _HALF_TURN * max(widest_spread(metric.whiten(points)), 0.1)


def _stuck(outcome: Outcome) -> Tensor:
    """Which chains had next to no chance to move in a whole block."""
    return outcome.acceptance_rate.amax(0) < 1e-3
