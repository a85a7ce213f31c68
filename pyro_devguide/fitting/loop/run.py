"""The training loop: blocks of steps, a check after each round, and a state that resumes it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide.errors import INVALID
from pyro_devguide.fitting.loop import checkpoint
from pyro_devguide.fitting.loop.monitor import Monitor
from pyro_devguide.fitting.loop.optimiser import Optimiser
from pyro_devguide.fitting.loop.schedule import BLOCKS, Schedule, Trend
from pyro_devguide.fitting.loop.trainer import Trainer
from pyro_devguide.mcmc import SupervisedChains
from pyro_devguide.model.handlers import Values
from pyro_devguide.posterior.fingerprint import Fingerprint, fingerprint_draws
from pyro_devguide.rng import Streams
from pyro_devguide.svi import BlockSVI
from pyro_devguide.thresholds import THRESHOLDS

_LONGEST_BLOCK = 200
_STEEP = 20.0  # nats gained in half a round
_MOST_FAILURES = 4  # rounds in a row
_PATIENCE = 300  # steps


class Run:
    """A fit in progress. Callbacks may use ``step``, ``loss``, ``stop`` and ``state_dict``.

    Where blocks and rounds end depends only on the state, so stopping does not change the path.
    """

    def __init__(self, trainer: Trainer, optimizer: PyroOptim | None, streams: Streams) -> None:
        self.trainer, self.streams, data = trainer, streams, trainer.data
        self.optimiser = Optimiser(trainer.parameters, trainer.rates(), optimizer)
        self.monitor = Monitor(trainer, self.optimiser.networks, streams)
        self.svi = BlockSVI(data.model, trainer.training_guide, self.optimiser.optim, trainer.loss)
        self.team = data.team
        if data.sharding is not None:
            self.svi.divide(data.sharding, trainer.parameters, data.call)
        weights = sum(trainer.parameters[name].numel() for name in self.optimiser.networks)
        # A flow's few weights do settle, but too slowly for half a round to show its gain.
        own = trainer.model_parameters().keys() & self.optimiser.networks.keys()
        self._is_flow = bool(weights) and not own and not data.noisy
        tolerance = THRESHOLDS.settled_in_batches if data.noisy else THRESHOLDS.settled
        self._first_schedule = Schedule(
            tolerance=THRESHOLDS.settled_with_network if weights else tolerance,
            negligible_gain=0.01 + 0.002 * weights * (not self._is_flow),
            least_halvings=4 if weights else 2,
            may_retreat=self.optimiser.adaptive,
            stride=20 if data.noisy else 5,
        )
        self.schedule = dataclasses.replace(self._first_schedule, converged=not trainer.parameters)
        self.step = 0
        """The number of steps taken so far."""
        self.checked_loss = math.nan
        """The mean loss of the last whole round."""
        self.backend: str | None = None
        """What ran the latest step."""
        self.stopped = self.failed = False
        self.may_abandon = False
        """Whether chains will take over from a guide that cannot pass its checks."""
        self.abandoned = False
        self.chains: SupervisedChains | None = None
        """The chains, once training is over and they run."""
        self.saved_chains: Mapping[str, Any] | None = None
        self._trained: dict[str, Any] | None = None
        self._draws: Values = {}  # For the fingerprint.
        self.is_recognised = False
        """Whether a loaded state has a fingerprint, as formats 1 and 2 have not."""
        self._round_start = 0
        self._good_losses = torch.zeros(0, dtype=torch.float64, device="cpu")
        self._past_losses: list[Tensor] = []
        self._round_losses: list[Tensor] = []

    @property
    def loss(self) -> float:
        """The mean loss of the latest block. Reading it makes the host wait for the device."""
        blocks = self._round_losses or self._past_losses
        return float(blocks[-1].nanmean()) if blocks else math.nan

    def stop(self) -> None:
        """End the fit after this block."""
        self.stopped = True

    def losses(self) -> Tensor:
        blocks = [block.cpu().double() for block in self._past_losses + self._round_losses]
        return torch.cat(blocks) if blocks else torch.zeros(0, dtype=torch.float64, device="cpu")

    def begin(self) -> None:
        with self.streams("start"):
            self.trainer.begin()
        self.monitor.begin_round()

    def train(
        self, limit: int, until_converged: bool, callbacks: Sequence[Callable[[Run], object]]
    ) -> None:
        """Take steps until there have been ``limit``."""
        schedule, data = self.schedule, self.trainer.data
        while not self._stopping() and self.step < limit and self.trainer.parameters:
            if until_converged and (schedule.converged or (self.abandoned and self.may_abandon)):
                break
            next_snapshot = self._round_start + (len(self.monitor.snapshots) + 1) * schedule.stride
            count = min(next_snapshot - self.step, limit - self.step, _LONGEST_BLOCK)
            with self.streams("steps", self.step, torch_only=data.recordable):
                self._round_losses.append(data.take(self.svi, self.step, count))
            self.step, self.backend = self.step + count, self.svi.backend
            if self.step == next_snapshot:
                self.monitor.snapshot()
                if len(self.monitor.snapshots) >= BLOCKS:
                    self._end_round()
            with self.team.together():
                for callback in callbacks:
                    callback(self)

    def sample(
        self, callbacks: Sequence[Callable[[Run], object]], chains: SupervisedChains
    ) -> None:
        """Advance the chains until they have finished."""
        self.chains = chains
        while not (self.stopped or chains.plan.finished):
            chains.advance()
            for callback in callbacks:
                callback(self)

    def finish(self) -> None:
        """Move to the best estimate so far. The state stays where training can go on from."""
        self._trained = checkpoint.copied(self._training_state())
        recent = self.losses()[-BLOCKS * self.schedule.stride :]
        if len(recent) >= 5 and recent.isnan().all() and not self.abandoned:
            self.fail()
        if self.trainer.unbatched.recordable:
            self._some_draws()
        # The state has the model's parameters as they are before the averaging.
        if self.trainer.model_parameters() and (fingerprint := self.fingerprint()):
            self._trained["fingerprint"] = fingerprint._asdict()
        if self.schedule.stationary:
            self.monitor.move_to(self.monitor.average_so_far())
            with self.streams("refinement"):
                self.trainer.refine()

    def state_dict(self, fingerprint: Fingerprint | None = None) -> dict[str, Any]:
        """A copy of all that ``fit(resume=...)`` needs, made of CPU tensors and plain Python."""
        chains = self.saved_chains if self.chains is None else self.chains.state_dict()
        state = (self._trained or self._training_state()) | ({"chains": chains} if chains else {})
        if "fingerprint" not in state and (fingerprint := fingerprint or self.fingerprint()):
            state["fingerprint"] = fingerprint._asdict()
        if promotion := self.trainer.data.promotion:
            state["promoted_from"] = str(promotion.dtype).removeprefix("torch.")
        return checkpoint.pack(state)

    def fingerprint(self) -> Fingerprint | None:
        """That of the model as it is now. None if no two runs of it need be alike."""
        if not (data := self.trainer.unbatched).recordable:
            return None
        with self.trainer.buffers_kept():
            return Fingerprint.of(data, self._draws or self._some_draws())

    def _some_draws(self) -> Values:
        with self.streams("fingerprint"), self.trainer.buffers_kept():
            self._draws = self.trainer.publish().few_draws(
                fingerprint_draws(self.trainer.unbatched)
            )
        return self._draws

    def _training_state(self) -> dict[str, Any]:
        return dict(  # noqa: C408
            seed=self.streams.seed,
            abandoned=self.abandoned,
            step=self.step,
            backend=self.backend,
            round_start=self._round_start,
            losses=self.losses(),
            good_losses=self._good_losses,
            schedule=dataclasses.asdict(self.schedule),
            trainer=self.trainer.state_dict(),
            optimiser=self.optimiser.state_dict(),
            monitor=self.monitor.state_dict(),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.monitor.load_state_dict(state["monitor"])
        self.schedule = Schedule(**state["schedule"])
        self.step, self._round_start = state["step"], state["round_start"]
        self.backend = state.get("backend")  # Release 0.1 did not store it.
        self.abandoned, self.saved_chains = state.get("abandoned", False), state.get("chains")
        self._good_losses, self.is_recognised = state["good_losses"], "fingerprint" in state
        self._past_losses = [state["losses"][: self._round_start]]
        self._round_losses = [state["losses"][self._round_start :]]

    def changed_sites(self, state: Mapping[str, Any]) -> list[str]:
        """The sites whose density is not what it was when ``state``, now loaded, was saved."""
        if not self.is_recognised:
            return []
        with self.trainer.buffers_kept():
            return Fingerprint(**state["fingerprint"]).changed_sites(self.trainer.unbatched, True)

    def start_over(self) -> None:
        """Keep the trained values as a start, and drop all that was concluded from them."""
        self.schedule = dataclasses.replace(
            self._first_schedule, converged=not self.monitor.tensors
        )
        self.abandoned, self.saved_chains = False, None
        self._past_losses, self._round_losses = [self.losses()], []
        self._good_losses, self._round_start = self._good_losses[:0], self.step
        self.monitor.last = []
        self.optimiser.restart()

    def _stopping(self) -> bool:
        """If one rank was asked to stop, all do."""
        asked = bool(self.team.largest(int(self.stopped)))
        if asked:
            self.stop()
        return asked

    def _end_round(self) -> None:
        """The one place where training looks at its own numbers."""
        monitor, schedule = self.monitor, self.schedule
        losses = torch.cat([block.cpu().double() for block in self._round_losses])
        evidence = monitor.review(losses, self._good_losses, self._is_flow)
        evidence, speeds = self.team.gather((evidence, monitor.speeds(schedule.stride)))[0]
        verdict = schedule.judge(evidence)
        failed = verdict == "failing" and schedule.setbacks >= _MOST_FAILURES
        if failed and not self.may_abandon:
            self.fail()
        self.abandoned = failed or (self.may_abandon and self._is_hopeless(verdict))

        went_wrong = verdict in ("failing", "rising")
        if went_wrong:
            monitor.retreat()
        else:
            self._good_losses = losses
            if verdict != "stationary":  # The average lags behind iterates that are on their way.
                monitor.move_to(monitor.snapshots[-1])
        self.trainer.settle()
        if verdict == "failing":
            self.trainer.shrink()
        if went_wrong or (verdict == "falling" and evidence.gain > _STEEP):
            self.optimiser.forget()
        self.optimiser.adapt(schedule.rate, speeds if verdict in ("falling", "drifting") else {})
        schedule.converged &= not self.optimiser.boosted
        monitor.begin_round()
        self.checked_loss = float(losses.nanmean())
        self._past_losses.append(losses)
        self._round_losses, self._round_start = [], self.step

    def _is_hopeless(self, verdict: Trend) -> bool:
        """Whether the guide has had its chance, and its importance weights are still far apart."""
        patience = _PATIENCE * (4 if verdict in ("falling", "rising") else 1)
        if self.step < patience or self.schedule.converged:
            return False
        with self.streams("hope", self.step):
            # The longer it has trained, the nearer to exact it must be to deserve more.
            return not self.trainer.weigh(64)[0].var() < _PATIENCE / self.step

    def fail(self) -> NoReturn:
        """Raise an error that names the site at fault."""
        self.failed = True
        advice = (
            f"fit stopped at step {self.step}, as its loss or gradient keeps being invalid or not "
            "finite. Look for missing values in the data, and for priors that allow values which "
            "the model cannot use."
        )
        try:
            with self.streams("fault"):
                self.trainer.raise_fault()
        except INVALID as error:
            error.add_note(advice)
            raise
        raise FloatingPointError(advice)
