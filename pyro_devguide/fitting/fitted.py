"""What a result holds, and the blocks within which it is as it was at the end of its fit."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from pyro_devguide.capture.guards.memento import Change, undone
from pyro_devguide.errors import listed
from pyro_devguide.fitting.as_fitted import AsFitted, outside
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.ownership import Snapshot
from pyro_devguide.fitting.refine import Posterior
from pyro_devguide.fitting.validation.loo import Loo, Scored
from pyro_devguide.fitting.validation.refits import Refitter
from pyro_devguide.fitting.validation.validator import Validator
from pyro_devguide.model.structure import Numbered
from pyro_devguide.posterior.observations import Observations
from pyro_devguide.posterior.stored import ChainSampler
from pyro_devguide.prediction.coupling import Coupling
from pyro_devguide.prediction.prediction import Prediction, Query
from pyro_devguide.shapes import plain_broadcasting
from pyro_devguide.threads import exclusively


class Fitted:
    """A fit's sampler, with the parameters, data and random streams that go with it."""

    def __init__(self, run: Run, posterior: Posterior, refitter: Refitter) -> None:
        self.sampler, self.data, self.refitter = posterior.sampler, posterior.sampler.data, refitter
        self.can_sample = posterior.can_sample
        self.parameters = Snapshot(run.trainer.tensors())
        self.as_fitted = AsFitted(self.sampler, run.fingerprint)
        self.coupling = Coupling(self.data)
        self.trained = list(run.trainer.model_parameters())
        """The model's own parameters, which the fit chose to suit its data."""
        self._streams, self._calls = run.streams, 0

    @contextmanager
    def drawing(
        self, count: int | None, seed: int | None, runs_model: bool = True
    ) -> Iterator[None]:
        """With no ``seed``, each call takes the next of a sequence that the fit's seed sets."""
        with self._held(count, seed, runs_model) as changes, undone(changes):
            yield

    @contextmanager
    def predicting(self, query: Query, count: int, seed: int | None) -> Iterator[Prediction]:
        """A change within the new arguments is meant, and stays."""
        with self._held(count, seed, True) as changes:
            others = outside(changes, query.call) if changes else []
            spared = [each for each in changes if not any(each is other for other in others)]
            with undone(others):
                yield Prediction(self.sampler, self.coupling, query, partial(undone, spared))

    @contextmanager
    def validating(
        self, sites: Sequence[str] | None, draws: int | None, progress: bool | None
    ) -> Iterator[Validator]:
        with self.drawing(draws, 0):
            observed = self.observations(sites, "it cannot leave out each row")
            yield Validator(self.sampler, observed, self.refitter, draws, progress)

    def loo(
        self,
        draws: int | None,
        sites: Sequence[str] | None,
        max_refits: int,
        reliable: bool,
        progress: bool | None,
        spell: Callable[[str, int], str] | None = None,
    ) -> tuple[Loo, list[str]]:
        """An estimate, and what is wrong with it. ``spell`` names a site's row."""
        way_on = "" if self.refitter.obstacle else " Use kfold(), which refits."
        if fixed := self.point_estimates():
            raise ValueError(
                f"The fit has a point estimate of {listed(fixed)}, so no loo().{way_on}"
            )
        with self.validating(sites, draws, progress) as validator:
            loo = validator.loo(reliable, max_refits)
        notes, observed = validator.notes, validator.observed
        remedy = "Look at those rows for errors, or try a likelihood with heavier tails."
        is_guide = not isinstance(self.sampler, ChainSampler)
        if is_guide and self.can_sample and 2 * loo.doubtful.sum() > len(observed):
            remedy = "With so many, the guide may be the cause: fit with refine=True."
        notes += filter(
            None, [loo.doubt(spell or observed.spelled, remedy + way_on * (len(observed) > 1))]
        )
        if self.trained:
            notes.append(
                f"The estimate is too high: {listed(self.trained)} were trained on every row, also "
                f"on the one that is predicted.{way_on}"
            )
        return loo, notes

    def scored(self, sites: Sequence[str] | None) -> Scored:
        with self.validating(sites, None, False) as validator:
            return validator.scored()

    def observations(self, sites: Sequence[str] | None, consequence: str) -> Observations:
        self.check_rows(consequence)
        known = self.data.structure.names("observed", "factor")
        return Observations(self.data, None if sites is None else chosen(sites, known))

    def check_rows(self, consequence: str) -> None:
        if self.data.reported("observed", "factor") != self.data.survey.names("observed", "factor"):
            raise ValueError(f"The fit saw only batches, so {consequence}.")

    def point_estimates(self) -> list[str]:
        """The continuous latent sites to which the guide gives no spread."""
        names = self.data.reported("continuous")
        with self.drawing(2, 0, self.sampler.runs_model(names)):
            draws = self.sampler.draws(8, names)
        return [name for name, each in draws.items() if each.numel() and (each == each[0]).all()]

    @contextmanager
    def _held(
        self, count: int | None, seed: int | None, runs_model: bool
    ) -> Iterator[list[Change]]:
        """Gives the changes that a run of the model must not see."""
        if count is not None:
            check_count("The number of draws", count, 1)
        with exclusively(), plain_broadcasting(), self.parameters.values(), torch.no_grad():
            position = ("call", self._calls) if seed is None else ("seed", seed)
            self._calls += seed is None
            changes = self.as_fitted.material_changes() if runs_model else []
            with self._streams("draws", *position):
                yield changes


def check_count(name: str, count: int, least: int) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")


def chosen(wanted: Sequence[str] | None, known: list[str]) -> list[str]:
    """Some of the ``known`` sites, or all. A stem ``x`` stands for ``x_0``, ``x_1``, ..."""
    if wanted is None:
        return known
    members = {name: [name] for name in known}
    for name in known:
        if (stem := Numbered.of(name).stem) not in members or members[stem][0] != stem:
            members.setdefault(stem, []).append(name)
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if unknown := set(wanted) - members.keys():
        raise ValueError(
            f"There is no such site as {min(unknown)!r}; the first few are {known[:10]}."
        )
    return list(dict.fromkeys(member for name in wanted for member in members[name]))
