"""Goes on from a guide with chains: whether to, from where, and what they leave in the result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Literal, NamedTuple

import torch
from pyro.infer.autoguide import init_to_median
from torch import Tensor

from pyro_devguide.data.sources import Data
from pyro_devguide.fitting.as_fitted import ChangedError
from pyro_devguide.fitting.checks.chains import chain_problems
from pyro_devguide.fitting.checks.guide import Diagnosis, diagnose
from pyro_devguide.fitting.checks.modes import Landscape
from pyro_devguide.fitting.gaussian import centring, coupling
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.families import Gaussian
from pyro_devguide.fitting.gaussian.modes import Findings, explore, weigh_peaks
from pyro_devguide.fitting.gaussian.start import Search
from pyro_devguide.fitting.gaussian.whitened import WhitenedTrainer
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.precision import Precision
from pyro_devguide.mcmc import SupervisedChains, Target
from pyro_devguide.mcmc.jumps import Modes
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.stored import ChainSampler
from pyro_devguide.posterior.watched import thinned, watched_owners

Refine = bool | Literal["auto"]

_LARGEST_UNASKED = 2**20  # numbers in a run of the model
_FIRST_POINTS = 128
_UNSAMPLED = "The fit was stopped before its chains had any draws. Resume it to finish."


class Steering(NamedTuple):
    """What the user has asked of the chains. Any of it is also a call for them."""

    chains: int | None = None
    draws: int | None = None
    target_accept: float | None = None


class Posterior(NamedTuple):
    """Where a result's draws come from, and what is known of them."""

    sampler: Sampler
    elbo: float
    pareto_k: float
    problems: tuple[str, ...]
    converged: bool
    can_sample: bool
    """Whether ``refine=True`` is known to work."""
    divergences: int = 0
    dropped_divergences: int = 0


class Refinement:
    """What ``refine`` means for one run. Make it before training, which it may cut short.

    Args:
        own: those of the options ``guide``, ``elbo`` and ``steps`` that the user gave.
    """

    def __init__(
        self,
        run: Run,
        refine: Refine,
        steering: Steering,
        own: Collection[str],
        precision: Precision,
    ) -> None:
        self.run, self.trainer, self.forced = run, run.trainer, refine is True or any(steering)
        self.precision, self.steering = precision, steering
        saved = run.saved_chains
        # Chains of `MCMC` may be in the model's own coordinates.
        self._is_centred = saved is not None and not saved["coordinates"]
        if saved is not None and steering.chains not in (None, len(saved["position"])):
            raise ValueError(
                f"chains={steering.chains}, but the fit to resume has {len(saved['position'])}."
            )
        if refine is False:
            run.saved_chains = None
        self._first_step = run.step
        self._landscapes: dict[int, Landscape] = {}  # By the identity of their findings.
        self._searched: tuple[Gaussian, Findings] | None = None
        modest = self.trainer.elements <= _LARGEST_UNASKED and not run.optimiser.networks
        unfinished = run.saved_chains is not None and "steps" not in own
        asked = self.forced or unfinished or (refine == "auto" and modest and not own)
        self._may_search = modest and _obstacle(self.trainer.data) is None
        if self.forced and self.obstacle is not None:
            option = next((k for k, x in steering._asdict().items() if x), "refine=True")
            raise ValueError(f"{option} cannot work here: {self.obstacle}.")
        self.may_sample = asked and self.obstacle is None
        # Chains take the model's own parameters as they are, so those must converge.
        run.may_abandon = self.may_sample and not own and not self.trainer.model_parameters()

    @cached_property
    def obstacle(self) -> str | None:
        """Why chains cannot run. Finding out may take a recording."""
        return _obstacle(self.trainer.data) or Target(self.density).obstacle()

    def remedy(self) -> str:
        if self.obstacle is None:
            return "Pass refine=True to go on with MCMC."
        return f"MCMC would mend that, but {self.obstacle}."

    @cached_property
    def density(self) -> TrainingDensity:
        if self._shares_density:
            return self.trainer.density  # type: ignore[attr-defined]
        data = copy.copy(self.trainer.data)
        with self.run.streams("density"):
            data.model = data.user_model
            return TrainingDensity(data, Request(), init_to_median, not self._is_centred)

    @property
    def _shares_density(self) -> bool:
        trainer = self.trainer
        suits = isinstance(trainer, WhitenedTrainer) and trainer.may_noncentre
        return suits and not (self._is_centred and trainer.is_noncentred)  # type: ignore[attr-defined]

    def conclude(
        self, callbacks: Sequence[Callable[[Run], object]], stoppable: AbstractContextManager
    ) -> Posterior:
        """Check the trained guide and, if chains are due, run them within ``stoppable``."""
        run, sampler = self.run, self.trainer.publish()
        if run.step > self._first_step and self.trainer.model_parameters():
            run.saved_chains = None  # They were for other values of the parameters.
        saved, precision = run.saved_chains, self.precision
        precision.check_guide(sampler)
        diagnosis = diagnose(run, self.remedy, self.may_sample or saved is not None)
        problems = self._guide_problems(sampler, diagnosis)
        failed = (problems or diagnosis.doubtful) and not diagnosis.cut
        due = self.may_sample and (self.forced or failed or saved is not None)
        can_sample = "obstacle" in vars(self) and self.obstacle is None
        of_guide = Posterior(sampler, *diagnosis[:2], (), run.schedule.converged, can_sample)
        if saved is None and (not due or run.stopped):
            return of_guide._replace(problems=self._explained(sampler, problems))

        landscape = self._landscape(sampler, diagnosis, for_chains=True)
        chains = SupervisedChains(Target(self.density), run.streams, self.steering.chains)
        if saved is not None:
            chains.load_state_dict(saved)
            if not (run.is_recognised or chains.fit_the_density()):
                raise ChangedError(
                    "The saved chains are not for this model and data: the density at their draws "
                    "has changed. Pass the arguments of the original call, or fit again."
                )
        with stoppable:
            if saved is None:
                with run.streams("first points"):
                    self._start(chains, sampler, landscape and landscape.jumps(diagnosis.draws))  # type: ignore[arg-type]
            if due:
                if self.steering.target_accept:
                    chains.aim_at(self.steering.target_accept)
                chains.ask_for(self.steering.draws) if self.steering.draws else chains.renew()
                run.sample(callbacks, chains)
        if not chains.count:
            return of_guide._replace(problems=(_UNSAMPLED,), converged=False)
        precision.check_chains(self.density, chains.points().flatten(0, 1), chains.strays)
        problems = chain_problems(chains)
        if diagnosis.cut and problems:
            problems.insert(0, diagnosis.problems[0])
        draws = thinned(chains.values().flatten(0, 1).T).T.cpu().double()
        problems += landscape.problems(draws, of_guide=False) if landscape else []
        problems += self._spacing_problems(draws)
        values = {name: sampler.data.demoted(each) for name, each in chains.sites().items()}
        sampler = ChainSampler(sampler, values, chains.outcomes()._asdict())
        return of_guide._replace(
            sampler=sampler,
            problems=self._explained(sampler, problems),
            converged=bool(chains.verdict().mixing.shortfall().max() <= 1),
            divergences=int(chains.outcomes().diverging.sum()),
            dropped_divergences=chains.plan.dropped_divergences,
        )

    def _guide_problems(self, sampler: Sampler, diagnosis: Diagnosis) -> list[str]:
        trainer, draws = self.trainer, diagnosis.draws
        problems = [*filter(None, [trainer.data.doubt]), *diagnosis.problems]
        if draws is None or not draws.shape[1] or diagnosis.cut:
            return problems
        if landscape := self._landscape(sampler, diagnosis, for_chains=False):
            problems += landscape.problems(draws, of_guide=True)
        coarse = self._spacing_problems(draws)
        if isinstance(trainer, WhitenedTrainer) and not coarse:  # The guide's own parameters.
            moments = trainer.moments(self.run.streams)
            coarse = self.precision.spacing_problems(*moments, trainer.moment_sites())
        return problems + coarse

    def _spacing_problems(self, draws: Tensor) -> list[str]:
        owners = watched_owners(self.trainer.data)
        return self.precision.spacing_problems(draws.mean(0), draws.std(0), owners)

    def _explained(self, sampler: Sampler, problems: Sequence[str]) -> tuple[str, ...]:
        """With rounding first, if that may be behind the others."""
        return *self.precision.problems(sampler, problems), *problems

    def _landscape(
        self, sampler: Sampler, diagnosis: Diagnosis, for_chains: bool
    ) -> Landscape | None:
        """The modes that matter: in the chains' coordinates, if it is ``for_chains``."""
        trainer, draws = self.trainer, diagnosis.draws
        if draws is None or not draws.shape[1]:
            return None
        if isinstance(trainer, WhitenedTrainer) and (self._shares_density or not for_chains):
            findings, weigh = trainer.findings, trainer.peaks
        elif for_chains or (self._may_search and not diagnosis.problems):
            # Any other guide could be content at a poor mode, so it gets a search before it passes.
            findings = self._search(sampler)[1]
            weigh = partial(weigh_peaks, self.density, findings.modes)
        else:
            return None
        if id(findings) not in self._landscapes:
            with self.run.streams("modes"):
                found = weigh(), findings.is_settled, draws, diagnosis.evidence
            self._landscapes[id(findings)] = Landscape.of(*found, watched_owners(trainer.data))
        return self._landscapes[id(findings)]

    def _start(self, chains: SupervisedChains, sampler: Sampler, modes: Modes | None) -> None:
        density = self.density
        gaussian = self.trainer.gaussian if self._shares_density else self._search(sampler)[0]  # type: ignore[attr-defined]
        with torch.no_grad():
            points = gaussian.draw(gaussian.noise(_FIRST_POINTS))[0]
        # Collinear coefficients make modes of their own, which coupling joins up.
        may_couple = modes is not None and density.coordinates is not None
        if may_couple and any(coupling.in_need(density, points.mean(0), points.std(0))):
            modes = None
        if modes is not None:  # Chains start in each, so that R-hat can object if jumps fail.
            points = modes.draw(_FIRST_POINTS)
        elif density.coordinates is not None:
            points = centring.recentre(density, points)
        values, gradients = density.value_and_grad(points)
        usable = values.isfinite() & gradients.isfinite().all(1)
        if usable.sum() < 2:
            self.run.fail()
        if modes is None:  # A guide's outliers would mislead the metric, and take long to leave.
            usable &= values >= values[usable].quantile(0.2, interpolation="lower")
        chains.start_from(points[usable], gradients[usable], modes)

    def _search(self, sampler: Sampler) -> tuple[Gaussian, Findings]:
        """A Gaussian in the chains' coordinates, searched for from a draw of another guide."""
        if self._searched is None:
            density = self.density
            with self.run.streams("search"):
                guess = density.centred(
                    density.unpacker.unconstrain(sampler.few_draws(1), density.data.call)
                )
                guess = guess.nan_to_num(0.0, 0.0, 0.0)
                search = Search.from_guess(density, guess[0])
                if density.coordinates is not None:
                    guess = centring.choose_coordinates(density, search, guess)[None]
                findings = explore(search, torch.cat([guess, density.guesses[1:]]))
                self._searched = search.gaussian, findings
        return self._searched


def _obstacle(data: Data) -> str | None:
    if discrete := data.survey.names("discrete"):
        return f"site {discrete[0]!r} is discrete. {data.survey.way_to_sum_out(discrete[0])}"
    if not data.survey.names("continuous"):
        return "the model has no continuous latent site"
    if data.noisy or not data.fixed_call:
        return "chains need all the data at each step. Fit without minibatches"
    if data.sharding is not None:
        return "chains run in one process. Fit without shard="
    return None
