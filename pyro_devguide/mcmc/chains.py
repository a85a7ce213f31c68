"""The driver: runs a kernel in blocks, tunes it through warm-up, and keeps the draws."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.runtime.base import Unavailable
from pyro_devguide.capture.runtime.compiler import BuildError
from pyro_devguide.capture.strict import excuse
from pyro_devguide.mcmc.adaptation import HALF_TURN, Settings, Tuning
from pyro_devguide.mcmc.jumps import Modes
from pyro_devguide.mcmc.kernel import Block, Outcome, Trajectory, TransitionKernel
from pyro_devguide.mcmc.lockstep import LockStepKernel
from pyro_devguide.mcmc.metric import Metric, fit_metric, widest_spread
from pyro_devguide.mcmc.mixing import Mixing, sd_errors, suspects
from pyro_devguide.mcmc.native import NativeKernel
from pyro_devguide.mcmc.target import Target
from pyro_devguide.model.handlers import Values
from pyro_devguide.rng import Streams

MOST_NOTED = 64
"""Points of each kind at which something went wrong."""

_LARGEST_BLOCK = 2**22  # Numbers.
_MOST_TRIALS = 60


class Verdict(NamedTuple):
    """The columns of the chains' values that have mixed worst, and their figures."""

    columns: np.ndarray
    mixing: Mixing
    sd_errors: np.ndarray
    sd_limits: np.ndarray


class Chains:
    """Chains that `start` or `load_state_dict` puts in place.

    Attributes:
        share_a_mode: Whether that is known, so that their distances tell of its width.
        position: A row for each chain.
        transitions: How many each chain has taken, and ``steps`` its leapfrog steps on average.
        modes: Those between which the chains jump, if any.
        strays: Some of the points at which trajectories were lost.
        overflowed: Whether a trajectory has met a density that is NaN by overflow.
        last_window: The points of the window of tuning that ended last.
        latest: The `Outcome` of the last block, once there is one.
    """

    share_a_mode = False
    position: Tensor
    metric: Metric
    tuning: Tuning
    last_window: Tensor
    latest: Any = None

    def __init__(self, target: Target, streams: Streams, settings: Settings) -> None:
        self.target, self.density, self.settings = target, target.density, settings
        self.transitions, self.steps, self.overflowed = 0, 0.0, False
        self.modes: Modes | None = None
        self.strays = self.density.start.new_zeros(0, self.density.size)
        self._streams = streams
        self._points: list[Tensor] = []  # Blocks, each of shape (draws, chains, size).
        self._gradients: list[Tensor] = []
        self._outcomes: list[Outcome] = []
        self._sites: Values | None = None
        self._verdict: Verdict | None = None

    def start(self, position: Tensor, metric: Metric, tuning: Tuning) -> None:
        self.position, self.metric, self.tuning = position, metric.to(position), tuning

    @cached_property
    def kernel(self) -> TransitionKernel:
        if self.position.is_cpu:
            try:
                return NativeKernel(self.target, self.position, self._streams)
            except Unavailable:
                pass
            except BuildError as error:
                excuse(error)
        return LockStepKernel(self.target, self.position, self.metric, self._streams)

    @property
    def count(self) -> int:
        """How many draws each chain has made since it was tuned."""
        return 0 if self.tuning.windows else sum(map(len, self._points))

    def points(self) -> Tensor:
        """The draws, of shape ``(chains, draws, size)``."""
        return torch.cat(self._points).transpose(0, 1)

    def outcomes(self) -> Outcome:
        """What each draw's transition showed, of shape ``(chains, draws)``."""
        return Outcome._make(torch.cat(each).T for each in zip(*self._outcomes, strict=True))

    def sites(self) -> Values:
        """Each site's draws, of shape ``(chains, draws, *site shape)``."""
        if self._sites is None:
            points = self.points()
            found = self.target.sites(points.flatten(0, 1))
            self._sites = {n: each.unflatten(0, points.shape[:2]) for n, each in found.items()}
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

    @torch.no_grad()
    def find_step_sizes(self) -> None:
        """Halve or double each until one step is accepted about half the time. No chain moves."""
        sizes, ways = np.array(self.tuning.step_sizes), None
        for trial in range(_MOST_TRIALS):
            one_step = Trajectory(self.metric, sizes, 1, 1.0, False, False)
            rates = self.kernel.run(self.position, one_step, -1 - trial, 1).outcome.acceptance_rate
            signs = np.where(rates[0].cpu().double().numpy() > 0.6, 1, -1)
            ways = signs if ways is None else ways * (ways == signs)
            if not ways.any():
                break
            sizes = (sizes * 2.0**ways).clip(*self.settings.step_limits)
        self.tuning.step_sizes = sizes.tolist()

    @torch.no_grad()
    def take(self, most: int) -> Block:
        """Take a block of at most so many transitions. The host waits only at its end."""
        tuning, shortest = self.tuning, self._shortest_batch()
        most = min(most, max(1, _LARGEST_BLOCK // self.position.numel()))
        block = self._run(min(most, tuning.due(shortest)) if tuning.windows else most)
        self.latest = outcome = block.outcome
        self.position, self._sites, self._verdict = block.points[-1], None, None
        self._points.append(block.points)
        figures = [
            outcome.acceptance_rate,
            outcome.n_steps,
            outcome.left_support,
            outcome.diverging,
        ]
        rates, steps, left, diverged = torch.stack(figures).cpu().double().numpy()
        self.steps += float(steps.sum()) / len(self.position)
        if not tuning.windows:
            self._outcomes.append(outcome)
            if (left + diverged).any():
                self.latest = self._outcomes[-1] = self._examined(block)
            return block
        self._gradients.append(block.gradients)
        tuning.note(rates, float(left.sum()), shortest, self.settings)
        if tuning.taken >= tuning.windows[0]:
            self._end_window()
        return block

    def drop_draws(self) -> None:
        """For a caller that keeps them itself."""
        if not self.tuning.windows:
            self._points, self._outcomes = [], []

    def state_dict(self) -> dict[str, Any]:
        return {
            "tuning": dataclasses.asdict(self.tuning),
            "settings": self.settings._asdict(),
            "progress": [self.transitions, self.steps, self.overflowed],
            "coordinates": self.target.state_dict(),
            "metric": list(self.metric),
            "position": self.position,
            "points": self._points,
            "gradients": self._gradients,
            "outcomes": [outcome._asdict() for outcome in self._outcomes],
            "modes": self.modes and list(self.modes),
            "strays": self.strays,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device, dtype = self.density.device, self.density.dtype
        self.target.load_state_dict(state["coordinates"])
        position = state["position"].to(device, dtype)
        self.start(position, Metric(*state["metric"]), Tuning(**state["tuning"]))
        self.settings = Settings(**state["settings"])
        self.transitions, self.steps, self.overflowed = state["progress"]
        self._points = [block.to(device, dtype) for block in state["points"]]
        self._gradients = [block.to(device, dtype) for block in state["gradients"]]
        self._outcomes = [
            Outcome(**{name: each.to(device) for name, each in block.items()})
            for block in state["outcomes"]
        ]
        self.modes = Modes(*state["modes"]).to(position) if state["modes"] else None
        self.strays = state["strays"].to(device, dtype)

    def _shortest_batch(self) -> int:
        return self.kernel.shortest_block

    def _ends_at_a_turn(self) -> bool:
        return self.settings.ends_at_a_turn

    def _most_steps(self) -> int:
        """Trajectories start short, while the metric is poor."""
        settings = self.settings
        is_early = len(self.tuning.windows) > 1 and settings.duration is None
        # The limit changes only between batches, so that cutting one in two changes no draw.
        done = self.transitions - len(self.tuning.batch)
        return min(settings.most_steps, 31 + 4 * done if is_early else 2**30)

    def _run(self, count: int) -> Block:
        settings, tuning, first = self.settings, self.tuning, self.transitions
        trajectory = Trajectory(
            self.metric,
            np.array(tuning.step_sizes),
            self._most_steps(),
            settings.duration or tuning.duration,
            self._ends_at_a_turn(),
            is_jittered=settings.duration is None,
        )
        if self.modes is None:
            block = self.kernel.run(self.position, trajectory, first, count)
            self.transitions += count
            return block
        position, blocks = self.position, []
        for number in range(first, first + count):
            with self._streams("jumps", number, torch_only=True):
                position = self.modes.jump(position, self.density.value_and_grad)
            blocks.append(self.kernel.run(position, trajectory, number, 1))
            position = blocks[-1].points[0]
        self.transitions += count
        *vectors, outcomes = zip(*blocks, strict=True)
        outcome = Outcome._make(map(torch.cat, zip(*outcomes, strict=True)))
        return Block(*map(torch.cat, vectors), outcome)  # type: ignore[call-arg, arg-type]

    def _end_window(self) -> None:
        skipped = self.tuning.taken // 5
        points, gradients = (torch.cat(each)[skipped:] for each in (self._points, self._gradients))
        if len(self.tuning.windows) > 1:
            spread, slopes = self._deviations(points), gradients.cpu().double()
            if self.settings.adapts_metric:
                slopes = slopes if self.share_a_mode else slopes - slopes.mean(0)
                found = spread.flatten(0, 1), slopes.flatten(0, 1), self.settings.dense_blocks
                self.metric = fit_metric(*found, previous=self.metric).to(self.position)
            self.tuning.duration = self._duration(spread)
        self.tuning.next_window()
        self.last_window, self._points, self._gradients = points, [], []

    def _deviations(self, points: Tensor) -> Tensor:
        """A trajectory stays in its mode, so the metric must not span the gaps between them."""
        points = points.cpu().double()
        if self.modes is not None:
            return self.modes.to(points).deviations(points)
        return points if self.share_a_mode else points - points.mean(0)

    def _duration(self, deviations: Tensor) -> float:
        whitened = self.metric.to(deviations).whiten(deviations)
        return HALF_TURN * max(widest_spread(whitened), 0.1)

    def _examined(self, block: Block) -> Outcome:
        """Count trajectories that met no density as divergent, if overflow was the cause."""
        outcome, ends = block.outcome, block.ends
        left = outcome.left_support
        lost = left | outcome.diverging
        self.strays = torch.cat([self.strays, ends[lost][: MOST_NOTED // 8]])[-MOST_NOTED:]
        # It takes a run of the model in Python, so one point speaks for the block.
        if not (left.any() and self.target.overflows(ends[left][0])):
            return outcome
        self.overflowed = True
        return outcome._replace(diverging=lost, left_support=torch.zeros_like(left))
