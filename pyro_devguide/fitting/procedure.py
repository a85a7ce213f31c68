"""The steps of a ``fit``: set up, train, check and perhaps sample; again in float64 if need be."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim

from pyro_devguide.calls import Call, Key, Program
from pyro_devguide.data.minibatch import source
from pyro_devguide.errors import INVALID, listed
from pyro_devguide.fitting.as_fitted import ChangedError
from pyro_devguide.fitting.choice import trainer_for
from pyro_devguide.fitting.loop.callbacks import Callbacks, ModelChanged
from pyro_devguide.fitting.loop.progress import progress_bar
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.loop.trainer import Trainer
from pyro_devguide.fitting.ownership import Snapshot
from pyro_devguide.fitting.precision import NeedsFloat64, Precision, place_for_float64
from pyro_devguide.fitting.refine import Posterior, Refine, Refinement, Steering
from pyro_devguide.interrupts import deferring_ctrl_c
from pyro_devguide.parallel import ALONE, Sharding
from pyro_devguide.placement.promotion import InFloat64
from pyro_devguide.posterior.labels import check_labels
from pyro_devguide.posterior.tables import Labels
from pyro_devguide.rng import Streams

MAX_STEPS = 50_000
ONLY_OPEN = "only_open"
"""The key with which `load_fit` marks a state. It holds the options that opening overrides."""

Callback = Callable[[Run], object]


class FinishedFit(NamedTuple):
    """A finished run, what it gave, and its parameters as they were before any training."""

    run: Run
    posterior: Posterior
    untrained: Snapshot


class Sampled(NamedTuple):
    """The state of finished chains, and the dtype of their draws if they ran in float64."""

    chains: Mapping[str, Any]
    promoted_from: torch.dtype | None


@dataclass(frozen=True, kw_only=True)
class Procedure:
    """The arguments of a `fit`, once they have been checked.

    ``state`` is what it resumes, and ``sampled`` has chains that ran elsewhere, to be checked only.
    """

    model: Program
    call: Call
    seed: int
    guide: Any = None
    elbo: Any = None
    optimizer: PyroOptim | None = None
    particles: int | None = None
    steps: int | None = None
    max_steps: int | None = None
    refine: Refine = "auto"
    steering: Steering = field(default_factory=Steering)
    init: Mapping[str, Any] | None = None
    batch_size: int | None = None
    plate: str | None = None
    row_args: Collection[Key] | None = None
    sharding: Sharding | None = None
    callbacks: Sequence[Callback] = ()
    state: Mapping[str, Any] | None = None
    sampled: Sampled | None = None
    progress: bool | None = False
    coords: Labels = field(default_factory=dict)

    def afresh(self) -> Procedure:
        """The same fit from its start, in silence and in one process."""
        given = (self.state or {}).get(ONLY_OPEN, {})
        quiet = replace(self, sharding=None, callbacks=(), progress=False)
        return replace(quiet, state=None, sampled=None, **given)

    def carry_out(self) -> FinishedFit:
        procedure = self
        while True:
            try:
                return procedure._in_enough_precision()
            except ModelChanged as change:
                procedure = replace(self, state=change.state)

    def _in_enough_precision(self) -> FinishedFit:
        state = self.state
        if self.sampled is not None:
            return self._attempt(None, self.sampled.promoted_from)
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
        return self.sampled is not None or ONLY_OPEN in (self.state or ())

    def _attempt(
        self, state: Mapping[str, Any] | None, promoted_from: torch.dtype | None
    ) -> FinishedFit:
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
                return FinishedFit(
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
            options = self.guide, self.elbo, self.particles, noncentre, self.init
            return trainer_for(data, *options), streams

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
        limit = next(
            count for count in (self.steps, self.max_steps, MAX_STEPS) if count is not None
        )
        if self.sampled is not None:  # The guide only searches for modes, and trains no parameter.
            own, limit, run.abandoned, run.saved_chains = ["steps"], 0, True, self.sampled.chains
            is_new = not run.trainer.model_parameters()
        refinement = Refinement(run, self.refine, self.steering, own, precision)
        with progress_bar(self.progress if run.team.leads else False, run.step, self.steps) as show:
            callbacks = [show, *([Callbacks(self.callbacks)] if self.callbacks else ())]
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
            place = place_for_float64(self.model, self.call)
            if is_due() and place and self.sharding is None:  # Ranks may fail differently.
                raise NeedsFloat64(place.dtype, fault) from None
            raise


def _stopping_on_ctrl_c(run: Run) -> AbstractContextManager:
    """After a second Ctrl-C, ranks would be out of step."""
    return deferring_ctrl_c(run.stop, raises=run.team.size > 1)
