"""Chains that look after themselves: they tune again if need be, and stop once they have mixed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.mcmc.adaptation import HALF_TURN, Settings, Tuning, rejection_for
from pyro_devguide.mcmc.chains import MOST_NOTED, Chains
from pyro_devguide.mcmc.jumps import Modes
from pyro_devguide.mcmc.kernel import Block, Outcome
from pyro_devguide.mcmc.metric import fit_metric
from pyro_devguide.mcmc.target import Target
from pyro_devguide.model.vectorized import rounding_noise
from pyro_devguide.rng import Streams
from pyro_devguide.thresholds import THRESHOLDS

_WINDOWS = (20, 20, 30, 50, 20)  # Transitions of each of eight chains, from a guide's draws.
_TUNING_BLOCK, _SAMPLING_BLOCK = 5, 25
_FIRST_LOOK, _AMPLE_DRAWS, _MOST_DRAWS = 1200, 3200, 32_000  # in all
_MOST_STORED = 2**24  # numbers
_WORK = 2**34  # Leapfrog steps of all chains, times the numbers that a run of the model holds.
_LEAST_BUDGET, _LARGEST_BUDGET = 10_000, 400_000
_MOST_RESTARTS = 4
_REJECTION = 0.12


@dataclass
class StoppingPlan:
    """When the chains are to stop. Blocks depend on nothing else but the tuning."""

    budget: float = 0
    """The most leapfrog steps that each chain may take."""
    draws: int | None = None
    """For each chain, if that is not left to the checks and the budget."""
    next_look: int = 0
    thinning: int = 1
    restarts: int = 0
    dropped_divergences: int = 0
    """Those among the draws that restarts have thrown away."""
    finished: bool = False


class SupervisedChains(Chains):
    """Chains that tune again after divergences, and stop once they have mixed.

    ``dropped`` has some of the draws that diverged and were thrown away.
    """

    share_a_mode = True

    def __init__(self, target: Target, streams: Streams, chains: int | None = None) -> None:
        super().__init__(target, streams, Settings(chains) if chains else Settings())
        self.plan, self.dropped = StoppingPlan(), self.strays

    def start_from(self, points: Tensor, gradients: Tensor, modes: Modes | None = None) -> None:
        """Take the first metric from some points with a density, and start at the first few."""
        self.modes, chains = modes, self.settings.chains
        metric = fit_metric(self._deviations(points), gradients.cpu().double())
        position = points[torch.arange(chains, device=points.device) % len(points)]
        self.start(position, metric, Tuning(self._windows(), [0.3] * chains, _REJECTION))
        self.plan = StoppingPlan(self._budget(), next_look=self._each(_FIRST_LOOK))

    def aim_at(self, target_accept: float) -> None:
        """The user's choice stands, so no restart will overrule it."""
        if (rejection := rejection_for(target_accept)) != self.tuning.rejection:
            if self.count:
                self._restart()
            self.tuning.rejection, self.plan.finished = rejection, False
        self.plan.restarts = _MOST_RESTARTS

    def ask_for(self, draws: int) -> None:
        """Sample until there are so many in all. The draws of a finished run are never dropped."""
        plan = self.plan
        plan.restarts = _MOST_RESTARTS if plan.finished else plan.restarts
        plan.draws = self._each(draws)
        plan.finished = self.count >= plan.draws

    def renew(self) -> None:
        """Let chains that stopped before they had mixed take as many steps again."""
        plan = self.plan
        if plan.finished and self.verdict().mixing.shortfall().max() > 1:
            plan.budget, plan.draws, plan.finished = self.steps + self._budget(), None, False

    @torch.no_grad()
    def advance(self) -> None:
        """Take one block of transitions, and decide what follows."""
        plan, tuning = self.plan, self.tuning
        if tuning.windows:
            self.take(_TUNING_BLOCK)
            if tuning.taken >= 2 * _TUNING_BLOCK:
                logs = np.log(tuning.step_sizes)
                self._rescue(logs < np.median(logs) - 2)
        else:
            most = max(_SAMPLING_BLOCK, self.count // 8)
            most = most if plan.draws is None else min(most, plan.draws - self.count)
            self.take(most)
            self._review(self._outcomes[-1])

    def state_dict(self) -> dict[str, Any]:
        own = {"plan": dataclasses.asdict(self.plan), "dropped": self.dropped}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """That of plain `Chains` becomes a finished run."""
        state = _from_format_2(state) if "tuning" not in state else state
        super().load_state_dict(state)
        ended = StoppingPlan(draws=self.count, restarts=_MOST_RESTARTS, finished=True)
        self.plan = StoppingPlan(**state["plan"]) if "plan" in state else ended
        self.dropped = state.get("dropped", self.dropped).to(self.position)

    def fit_the_density(self) -> bool:
        """Whether the density at some of the draws is still what it was when they were made."""
        if not self.count:
            return True
        points, then = self.points()[:, -1], self.outcomes().lp[:, -1]
        gaps = (self.density(points) - then).abs().cpu()
        return bool((gaps <= THRESHOLDS.changed_density + 4 * self._noise(points).max()).all())

    def _each(self, draws: int) -> int:
        return -(-draws // self.settings.chains)

    def _windows(self) -> list[int]:
        """Fewer chains need longer ones."""
        return [length * max(1, 8 // self.settings.chains) for length in _WINDOWS]

    def _budget(self) -> int:
        total = min(max(_WORK // self.density.elements, 8 * _LEAST_BUDGET), 8 * _LARGEST_BUDGET)
        return total // min(self.settings.chains, 8)

    def _shortest_batch(self) -> int:
        return _TUNING_BLOCK

    def _ends_at_a_turn(self) -> bool:
        """Along a ridge that the metric misses, plain HMC gets further for the same steps."""
        return super()._ends_at_a_turn() and self.tuning.duration < 2 * HALF_TURN

    def _most_steps(self) -> int:
        """Trajectories always leave room for draws."""
        room = int(self.plan.budget // 400) if self.plan.draws is None else 2**30
        return min(super()._most_steps(), max(room, 3))

    def _run(self, count: int) -> Block:
        """A stored draw diverges if any of the transitions that thinning drops did."""
        if (every := self.plan.thinning) == 1:
            return super()._run(count)
        *vectors, outcome = super()._run(count * every)
        kept = slice(every - 1, None, every)
        diverging = outcome.diverging.unflatten(0, (count, every)).any(1)
        steps = outcome.n_steps.unflatten(0, (count, every)).sum(1)
        outcome = Outcome._make(each[kept] for each in outcome)
        outcome = outcome._replace(diverging=diverging, n_steps=steps)
        return Block(*(each[kept].clone() for each in vectors), outcome)  # type: ignore[call-arg, arg-type]

    def _rescue(self, is_stuck: np.ndarray) -> bool:
        """Move any chains that are stuck on a peak of rounding noise to where another chain is."""
        if not is_stuck.any():
            return False
        is_noise = is_stuck & (self._noise(self.position) > THRESHOLDS.rounding_noise).numpy()
        if not is_noise.any() or is_noise.all():
            return False
        donors = np.where(is_noise, is_noise.argmin(), np.arange(len(is_noise))).tolist()
        self.tuning.step_sizes = [self.tuning.step_sizes[each] for each in donors]
        self.position = self.position[donors]
        self._points = [block[:, donors] for block in self._points]
        self._gradients = [block[:, donors] for block in self._gradients]
        return True

    def _noise(self, points: Tensor) -> Tensor:
        return rounding_noise(lambda: [self.density(points)])[0]

    def _review(self, outcome: Outcome) -> None:
        """Decide whether to go on, to stop, or to tune again and start afresh."""
        plan, tuning, count = self.plan, self.tuning, self.count
        may_restart = plan.restarts < _MOST_RESTARTS and self.steps < plan.budget / 2
        if may_restart and self._rescue((outcome.acceptance_rate.amax(0) < 1e-3).cpu().numpy()):
            return self._restart()
        if may_restart and outcome.diverging.any():
            tuning.rejection /= 3
            tuning.step_sizes = [size / 2 for size in tuning.step_sizes]
            return self._restart()
        if plan.draws is not None:
            plan.finished = count >= plan.draws
            return None
        plan.finished = self.steps >= plan.budget
        at_leisure = self.steps < plan.budget / 16
        if count >= max(plan.next_look, self._each(_AMPLE_DRAWS) * (self.steps < plan.budget / 10)):
            _, mixing, errors, limits = self.verdict()
            shortfall = float(mixing.shortfall().max())
            if shortfall > 2 and may_restart:  # The first windows can miss a long ridge.
                duration = self._duration(self._deviations(self.points().flatten(0, 1))[:, None])
                if duration > 2 * tuning.duration:
                    tuning.duration = duration
                    return self._restart()
            # An sd that rests on rare draws is worth some more steps, though it may never settle.
            aims = limits * (2 / 3 if at_leisure else 1)
            if self.steps < plan.budget / 2:
                shortfall = max(shortfall, float((errors / aims).max()) ** 2)
            plan.finished |= shortfall <= 1
            plan.next_look = int(count * min(max(1.1 * shortfall, 1.2), 2.5))
        most = max(2 * _FIRST_LOOK, min(_MOST_DRAWS, _MOST_STORED // self.density.size))
        if count >= self._each(most) and not plan.finished:
            self._thin()
        return None

    def _thin(self) -> None:
        """Keep every other draw, from now on too."""
        outcomes, pairs = Outcome._make(each.T for each in self.outcomes()), self.count // 2
        diverging = outcomes.diverging[-2 * pairs :].unflatten(0, (pairs, 2)).any(1)
        kept = slice(self.count % 2 + 1, None, 2)
        self._outcomes = [Outcome._make(t[kept] for t in outcomes)._replace(diverging=diverging)]
        self._points, self._sites, self._verdict = [torch.cat(self._points)[kept]], None, None
        self.plan.thinning, self.plan.next_look = 2 * self.plan.thinning, self.plan.next_look // 2

    def _restart(self) -> None:
        plan, diverged = self.plan, self.points()[self.outcomes().diverging]
        self.tuning.restart(self._windows()[-2:])
        plan.next_look, plan.thinning = self._each(_FIRST_LOOK), 1
        plan.restarts += 1
        plan.dropped_divergences += len(diverged)
        self.dropped = torch.cat([self.dropped, diverged])[-MOST_NOTED:]
        self._points, self._outcomes = [], []


def _from_format_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Its chains shared one step size, jittered downwards. A window that had begun starts again."""
    old, chains = state["plan"], len(state["position"])
    tuning = {name: old[name] for name in ("windows", "rejection", "duration")}
    kept = "budget", "next_look", "thinning", "restarts", "finished"
    return dict(state) | {
        "plan": {name: old[name] for name in kept},
        "tuning": tuning | {"step_sizes": [0.75 * old["step_size"]] * chains},
        "settings": {"chains": chains},
        "progress": [old["transitions"], old["steps"], False],
        "points": [] if old["windows"] else state["points"],
        "gradients": [],
        "modes": None,
        "strays": state["position"][:0],
    }
