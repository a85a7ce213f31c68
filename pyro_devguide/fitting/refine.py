"""Goes on from a guide with chains: whether to, from where, and what they leave in the result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from pyro.infer.autoguide import init_to_median

from pyro_devguide.data.sources import Data
from pyro_devguide.fitting.checks.chains import chain_problems
from pyro_devguide.fitting.checks.guide import Diagnosis, diagnose
from pyro_devguide.fitting.gaussian import centring
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.families import Gaussian
from pyro_devguide.fitting.gaussian.start import Search
from pyro_devguide.fitting.gaussian.whitened import WhitenedTrainer
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.mcmc import Chains, Target
from pyro_devguide.parallel import ALONE
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.padding import padded
from pyro_devguide.posterior.stored import ChainSampler

Refine = bool | Literal["auto"]

_LARGEST_UNASKED = 2**20  # numbers in a run of the model
_FIRST_POINTS = 128
_UNSAMPLED = "The fit was stopped before its chains had any draws. Resume it to finish."


class Posterior(NamedTuple):
    """Where a result's draws come from, and what is known of them."""

    sampler: Sampler
    diagnosis: Diagnosis
    converged: bool


class Refinement:
    """What ``refine`` means for one run. Make it before training, which it may cut short.

    Args:
        own: those of the options ``guide``, ``elbo`` and ``steps`` that the user gave.
    """

    def __init__(self, run: Run, refine: Refine, own: Collection[str]) -> None:
        self.run, self.trainer, self.forced = run, run.trainer, refine is True
        if refine is False:
            run.saved_chains = None
        self._first_step = run.step
        modest = self.trainer.elements <= _LARGEST_UNASKED and not run.optimiser.networks
        unfinished = run.saved_chains is not None and "steps" not in own
        asked = self.forced or unfinished or (refine == "auto" and modest and not own)
        obstacle = _obstacle(self.trainer.data)
        if obstacle is None and (asked or self._shares_density):
            obstacle = Target(self.density).obstacle()
        if self.forced and obstacle is not None:
            raise ValueError(f"refine=True cannot work here: {obstacle}.")
        self.may_sample = asked and obstacle is None
        self.remedy = "Pass refine=True to go on with MCMC."
        if obstacle is not None:
            self.remedy = f"MCMC would mend that, but {obstacle}."
        # Chains take the model's own parameters as they are, so those must converge.
        run.may_abandon = self.may_sample and not own and not self.trainer.model_parameters()

    @cached_property
    def density(self) -> TrainingDensity:
        if self._shares_density:
            return self.trainer.density  # type: ignore[attr-defined]
        data = copy.copy(self.trainer.data)
        with self.run.streams("density"):
            data.model = data.user_model
            data.model = padded(data)
            return TrainingDensity(data, Request(), init_to_median, noncentre=True)

    @property
    def _shares_density(self) -> bool:
        return isinstance(self.trainer, WhitenedTrainer) and self.trainer.may_noncentre

    def conclude(
        self, callbacks: Sequence[Callable[[Run], object]], stoppable: AbstractContextManager
    ) -> Posterior:
        """Check the trained guide and, if chains are due, run them within ``stoppable``."""
        run, sampler = self.run, self.trainer.publish()
        if run.step > self._first_step and self.trainer.model_parameters():
            run.saved_chains = None  # They were for other values of the parameters.
        saved = run.saved_chains
        diagnosis = diagnose(run, self.remedy, self.may_sample or saved is not None)
        if doubt := self.trainer.data.doubt:
            diagnosis = diagnosis._replace(problems=(doubt, *diagnosis.problems))
        failed = (diagnosis.problems or diagnosis.doubtful) and not diagnosis.cut
        due = self.may_sample and (self.forced or failed or saved is not None)
        if saved is None and (not due or run.stopped):
            return Posterior(sampler, diagnosis, run.schedule.converged)

        chains = Chains(Target(self.density), run.streams)
        if saved is not None:
            chains.load_state_dict(saved)
        with stoppable:
            if saved is None:
                with run.streams("first points"):
                    self._start(chains, sampler)
            if due:
                chains.renew()
                run.sample(callbacks, chains)
        if not chains.count:
            return Posterior(sampler, diagnosis._replace(problems=(_UNSAMPLED,)), False)
        problems = chain_problems(chains, diagnosis.rival)
        if diagnosis.cut and problems:
            problems.insert(0, diagnosis.problems[0])
        sampler = ChainSampler(sampler, chains.sites(), chains.outcomes()._asdict())
        mixed = bool(chains.verdict().mixing.shortfall().max() <= 1)
        return Posterior(sampler, diagnosis._replace(problems=tuple(problems)), mixed)

    def _start(self, chains: Chains, sampler: Sampler) -> None:
        density = self.density
        gaussian = self.trainer.gaussian if self._shares_density else self._near(sampler)  # type: ignore[attr-defined]
        with torch.no_grad():
            points = gaussian.draw(gaussian.noise(_FIRST_POINTS))[0]
        if density.coordinates is not None:
            points = centring.recentre(density, points)
        values, gradients = density.value_and_grad(points)
        usable = values.isfinite() & gradients.isfinite().all(1)
        if usable.sum() < 2:
            self.run.fail()
        # A guide's outliers would mislead the metric, and take a chain long to leave.
        usable &= values >= values[usable].quantile(0.2, interpolation="lower")
        chains.start(points[usable], gradients[usable])

    def _near(self, sampler: Sampler) -> Gaussian:
        """A Gaussian in the chains' coordinates, searched for from a draw of another guide."""
        density, data = self.density, self.density.data
        with torch.no_grad():
            drawn = sampler.draws(1, data.survey.names("continuous"))
        guess = density.centred(density.unpacker.unconstrain(drawn, data.call))
        gaussian = Gaussian(guess[0])
        gaussian.move_to(gaussian.approximate(guess[0], torch.full_like(guess[0], 0.1)))
        search = Search(density, gaussian, ALONE, 16)
        if density.coordinates is not None:
            guess = centring.choose_coordinates(density, search, guess)[None]
        search.run(guess)
        return gaussian


def _obstacle(data: Data) -> str | None:
    if discrete := data.survey.names("discrete"):
        return (
            f"site {discrete[0]!r} is discrete. Add infer={{'enumerate': 'parallel'}} to its "
            "pyro.sample to sum it out"
        )
    if not data.survey.names("continuous"):
        return "the model has no continuous latent site"
    if data.noisy or not data.fixed_call:
        return "chains need all the data at each step. Fit without minibatches"
    if data.sharding is not None:
        return "chains run in one process. Fit without shard="
    return None
