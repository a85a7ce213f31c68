"""The steps of a ``fit``: set up, train, check and perhaps sample; again in float64 if need be."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim

from pyro_devguide.calls import Call, Key, Program
from pyro_devguide.data.minibatch import source
from pyro_devguide.errors import INVALID, listed
from pyro_devguide.fitting.as_fitted import ChangedError
from pyro_devguide.fitting.choice import trainer_for
from pyro_devguide.fitting.loop.progress import progress_bar
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.loop.trainer import Trainer
from pyro_devguide.fitting.ownership import Snapshot
from pyro_devguide.fitting.precision import NeedsFloat64, Precision
from pyro_devguide.fitting.refine import Posterior, Refine, Refinement
from pyro_devguide.parallel import ALONE, Sharding
from pyro_devguide.placement.choice import Request, gather, nominate
from pyro_devguide.placement.place import is_half
from pyro_devguide.placement.promotion import InFloat64, has_float64
from pyro_devguide.posterior.labels import check_labels
from pyro_devguide.posterior.tables import Labels
from pyro_devguide.rng import Streams

MAX_STEPS = 50_000
ONLY_OPEN = "only_open"
"""The key with which `load_fit` marks a state. It holds the options that opening overrides."""

Callback = Callable[[Run], object]


class Outcome(NamedTuple):
    """A finished run, what it gave, and its parameters as they were before any training."""

    run: Run
    posterior: Posterior
    untrained: Snapshot


@dataclass(frozen=True, kw_only=True)
class Procedure:
    """The arguments of a `fit`, once they have been checked. ``state`` is what it resumes."""

    model: Program
    call: Call
    guide: Any
    elbo: Any
    optimizer: PyroOptim | None
    particles: int | None
    steps: int | None
    max_steps: int | None
    refine: Refine
    batch_size: int | None
    plate: str | None
    row_args: Collection[Key] | None
    sharding: Sharding | None
    callbacks: Sequence[Callback]
    state: Mapping[str, Any] | None
    seed: int
    progress: bool | None
    coords: Labels

    def afresh(self) -> Procedure:
        """The same fit from its start, in silence and in one process."""
        given = (self.state or {}).get(ONLY_OPEN, {})
        return replace(self, state=None, sharding=None, callbacks=(), progress=False, **given)

    def carry_out(self) -> Outcome:
        state = self.state
        if state is not None and "promoted_from" in state:
            return self._attempt(state, getattr(torch, state["promoted_from"]))
        try:
            return self._attempt(state, None)
        except NeedsFloat64 as need:
            dtype, fault = need.dtype, need.fault
        try:
            return self._attempt(None, dtype)
        except INVALID as error:
            raise fault or error from None  # If float64 is no help, float32 was not the cause.

    @property
    def _only_opens(self) -> bool:
        """Whether a saved fit is to be shown as it is, and so cannot start again."""
        return self.state is not None and ONLY_OPEN in self.state

    def _attempt(
        self, state: Mapping[str, Any] | None, promoted_from: torch.dtype | None
    ) -> Outcome:
        model = self.model if promoted_from is None else InFloat64(promoted_from)(self.model)
        may_promote = promoted_from is None and not self._only_opens
        with self._promoting_on_faults(lambda: may_promote and state is None):
            trainer, streams = self._set_up(model, state)
        try:
            trainer.agree()
            if not (trainer.parameters or trainer.data.survey.names("enumerated")):
                raise ValueError("There is nothing to fit: no latent site or parameter.")
            check_labels(self.coords, trainer.data.survey)
            untrained, run = Snapshot(trainer.tensors()), Run(trainer, self.optimizer, streams)
            is_new = state is None or self._resume(run, state)
            with self._promoting_on_faults(lambda: may_promote and run.failed):
                return Outcome(
                    run, self._complete(run, is_new, Precision(run, may_promote)), untrained
                )
        finally:
            trainer.close()

    def _set_up(self, model: Program, state: Mapping[str, Any] | None) -> tuple[Trainer, Streams]:
        streams = Streams(self.seed)
        with streams("data"):
            data = source(model, self.call, self.batch_size, self.plate, self.row_args, streams)
        streams = Streams(self.seed, data.survey.devices)
        if self.sharding is not None:
            data.sharding = self.sharding
            self.sharding.check_same(data.call)
        # A fit that release 0.1 began goes on in the model's own coordinates.
        noncentre = state is None or state["trainer"].get("noncentre", False)
        with streams("guide"), (self.sharding.team if self.sharding else ALONE).together():
            return trainer_for(data, self.guide, self.elbo, self.particles, noncentre), streams

    def _resume(self, run: Run, state: Mapping[str, Any]) -> bool:
        """Load a state. Returns whether the model or data have changed, so it is only a start."""
        run.load_state_dict(state)
        if not (changed := run.changed_sites(state)):
            return False
        if self._only_opens:
            raise ChangedError(
                f"The saved fit is not for this model and data: the density of {listed(changed)} "
                "has changed. Pass the arguments of the original call, or fit again."
            )
        run.start_over()
        return True

    def _complete(self, run: Run, is_new: bool, precision: Precision) -> Posterior:
        own = [name for name in ("guide", "elbo", "steps") if getattr(self, name) is not None]
        refinement = Refinement(run, self.refine, own, precision)
        limit = next(
            count for count in (self.steps, self.max_steps, MAX_STEPS) if count is not None
        )
        with progress_bar(self.progress if run.team.leads else False, run.step, self.steps) as show:
            callbacks = [show, *self.callbacks]
            with _stopping_on_ctrl_c(run):
                if is_new and run.trainer.parameters:
                    run.begin()
                    precision.check_start()
                run.train(limit, self.steps is None, callbacks)
            run.finish()
            return refinement.conclude(callbacks, _stopping_on_ctrl_c(run))

    @contextmanager
    def _promoting_on_faults(self, is_due: Callable[[], bool]) -> Iterator[None]:
        """A model may have no density at all in float32, as when a Cholesky factor fails."""
        try:
            yield
        except INVALID as fault:
            place = nominate(gather(self.model, *self.call), Request()).candidates[0].place
            is_possible = has_float64(place.device) and not is_half(place.dtype)
            if is_due() and is_possible and self.sharding is None:  # Ranks may fail differently.
                raise NeedsFloat64(place.dtype, fault) from None
            raise


@contextmanager
def _stopping_on_ctrl_c(run: Run) -> Iterator[None]:
    """Ctrl-C ends the run after its block, where the state is whole; a second one, at once."""

    def handle(number: int, frame: object) -> None:
        if run.stopped:
            raise KeyboardInterrupt
        run.stop()

    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours:
        signal.signal(signal.SIGINT, handle)
    try:
        yield
    except KeyboardInterrupt:
        if run.team.size > 1:  # The ranks are now out of step.
            raise
        run.stop()
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
