"""One run of chains on a model, from a cold start and for a set number of transitions."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.autoguide import init_to_median, init_to_sample
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions.transforms import Transform, identity_transform

from pyro_devguide import _pyro
from pyro_devguide.calls import Call, Program
from pyro_devguide.capture.guards.watch import Guards
from pyro_devguide.capture.record import frames
from pyro_devguide.data.sources import Data
from pyro_devguide.errors import INVALID, CaptureWarning
from pyro_devguide.fitting.gaussian import centring
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.start import Search
from pyro_devguide.fitting.precision import differs_in_float64, place_for_float64
from pyro_devguide.mcmc import Chains, Target
from pyro_devguide.mcmc.adaptation import Tuning, rejection_for, windows_for
from pyro_devguide.mcmc.kernel import Block
from pyro_devguide.mcmc.metric import Metric, fit_metric
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.probes import init_to_origin
from pyro_devguide.model.supports import bijection
from pyro_devguide.model.survey import Survey
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.promotion import InFloat64
from pyro_devguide.rng import Streams
from pyro_devguide.sampling import starts
from pyro_devguide.sampling.options import Options, columns_of
from pyro_devguide.sampling.potentials import Potential
from pyro_devguide.shapes import plain_broadcasting
from pyro_devguide.threads import exclusively

_WORK_IN_A_BLOCK = 2**27  # Python sees Ctrl-C only between blocks.
_EAGER_WORK = 2**19  # What a run of a model in Python counts for.
_SETTLED = 0.12  # The share of warm-up after which the chains are taken to have arrived.
_LEAST_WARMUP = 50  # For non-centring, and twice that for choosing the coordinates again.


class NothingToSample(Exception):
    """The model has no continuous latent site."""


class Session:
    """Sets the chains up. `advance` takes them through warm-up and then sampling.

    Args:
        initial: Unconstrained values by site, each with a row for every chain.
        validates: Whether the points at which a distribution's checks fail have no density.

    Attributes:
        model: The user's, with its discrete sites summed out.
        divergences: For each chain, the numbers of the draws that diverged.
        moves: For each chain, how many of its draws differ from the one before.
    """

    _guards: Guards

    def __init__(
        self,
        model: Program,
        call: Call,
        options: Options,
        warmup: int,
        chains: int,
        initial: Mapping[str, Tensor] | None,
        validates: bool,
    ) -> None:
        self.model: Program = _NoDensityOnHandledErrors()(model)
        self.is_potential = isinstance(model, Potential)
        self.call, self.options, self.warmup = call, options, warmup
        self.divergences: list[list[int]] = [[] for _ in range(chains)]
        self.moves, self.acceptance = np.zeros(chains), np.zeros(chains)
        self._validates, self._has_arrived, self._pace = validates, False, 8.0
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        self._may_noncentre = warmup >= _LEAST_WARMUP and not options.fix_the_coordinates
        with self._alone():
            try:
                self._begin(None, chains, initial)
            except INVALID as fault:  # A Cholesky factor, say, may fail everywhere in float32.
                if (place := place_for_float64(model, call)) is None:
                    raise
                try:
                    self._begin(place.dtype, chains, initial)
                except INVALID:
                    raise fault from None
        self._warn_if_eager()

    @property
    def density(self) -> TrainingDensity:
        return self.chains.density  # type: ignore[return-value]

    @cached_property
    def transforms(self) -> dict[str, Transform]:
        """As Pyro's, to the unconstrained values. None serves a site whose bounds move."""
        unpacker = self.density.unpacker
        sites = unpacker._layout.sites
        moving = unpacker._moving(sites, *self.call)
        return {
            name: identity_transform if name in moving else bijection(site.support).inv
            for name, site in sites.items()
        }

    def advance(self, most: int) -> None:
        """Take a block of at most so many transitions."""
        with self._alone():
            chains, windows = self.chains, len(self.chains.tuning.windows)
            work = max(self.density.elements, _EAGER_WORK * (not self.density.recordable))
            affordable = _WORK_IN_A_BLOCK / (work * self._pace * len(self.moves))
            before, first, steps = chains.position, chains.transitions, chains.steps
            block = chains.take(int(max(1, min(most, affordable))))
            self._pace = (chains.steps - steps) / len(block.points)
            self._tally(before, block, first)
            if len(chains.tuning.windows) not in (0, windows):
                self._review()

    def params(self) -> Values:
        """Each site's unconstrained value, with a row for each chain, for the user's code."""
        with self._alone():
            values = self._demoted(self.chains.target.sites(self.chains.position))
            if self.density.recordable and self._guards.broken():  # By a run of our own.
                self._guards = self._watch(self.density)[0]
        return {name: self.transforms[name](values[name]) for name in sorted(values)}

    def move_to(self, params: Mapping[str, Tensor]) -> None:
        """It undoes `params`."""
        with self._alone():
            values = {name: self.transforms[name].inv(x) for name, x in params.items()}
            self.chains.position = starts.at_values(self.density, values)

    def samples(self) -> Values:
        with self._alone():
            return self._demoted(self.chains.sites())

    def diagnostics(self, chain: int) -> dict[str, Any]:
        """As Pyro's kernels give them."""
        rate = float(self.moves[chain]) / max(self.chains.transitions - self.warmup, 1)
        return {"divergences": list(self.divergences[chain]), "acceptance rate": rate}

    def follow_changes(self) -> None:
        """After the user's code has run: a model that it keeps changing is run in Python."""
        if self.density.recordable and (name := self._guards.broken()):
            self.density.give_up(f"{name} changed between two transitions")
            self._renew(self.density)
            self._warn_if_eager()

    def inverse_mass_matrix(self) -> dict[tuple[str, ...], Tensor]:
        """By blocks, as Pyro has it."""
        unpacker, metric = self.density.unpacker, self.chains.metric
        dense = self.options.dense_blocks([*unpacker._layout.sites])
        rest = tuple(sorted(unpacker._layout.sites.keys() - {n for each in dense for n in each}))
        return {
            names: metric.covariance(columns_of(unpacker, names).to(self.density.device), is_dense)
            for names, is_dense in [*((each, True) for each in dense), (rest, False)]
            if names
        }

    def explain(self) -> str:
        density, lines = self.density, [f"The chains run {self.chains.kernel.description}."]
        if density.coordinates is not None and density.coordinates.scaled:
            lines.append(f"Non-centred: {', '.join(sorted(density.coordinates.scaled))}.")
        if density.data.promotion:
            lines.append("The density is computed in float64, since rounding would matter.")
        if not (self._validates or self.is_potential):
            lines.append("Validation is off, since the model fails it at every start.")
        return "\n".join(lines)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with (
            exclusively(),
            poutine.block(),
            plain_broadcasting(),
            pyro.validation_enabled(self._validates),
            torch.enable_grad(),
        ):
            yield

    def _begin(self, narrow: torch.dtype | None, count: int, initial: Any) -> None:
        density = self._density(narrow)
        self._streams = Streams(self.seed, density.data.survey.devices)
        settings = self.options.settings(count, density.unpacker)
        try:
            with self._streams("starts"):
                position = self._starts(density, count, initial)
        except starts.NotInTheseCoordinates:
            self._may_noncentre = False
            return self._begin(narrow, count, initial)
        scale = torch.ones_like(position[0])
        if len(windows := windows_for(self.warmup)) > 1 and settings.adapts_metric:
            scale = density.value_and_grad(position)[1].abs().mean(0).clamp(min=1).rsqrt()
        sizes = [float(self.options.step_size)] * count
        tuning = Tuning(windows, sizes, rejection_for(float(self.options.target_accept_prob)))
        self.chains = Chains(Target(density), self._streams, settings)
        self.chains.start(position, Metric.diagonal(scale, settings.dense_blocks), tuning)
        if settings.adapts_step_size:
            self.chains.find_step_sizes()
        return None

    def _density(self, narrow: torch.dtype | None) -> TrainingDensity:
        """In float64 if the dtype of its draws is given as ``narrow``."""
        promoted = InFloat64(narrow) if narrow else lambda model: model
        # A potential may be defined only near its start, which is what its sites draw.
        inits = [init_to_sample] * 2 if self.is_potential else [init_to_origin, init_to_median]
        with Streams(self.seed)("density"):
            survey = Survey.of(promoted(self.model), *self.call, centre=inits[0])
            if survey.names("discrete"):
                self.model = config_enumerate(self.model)
                survey = Survey.of(promoted(self.model), *self.call)
            _check_sites(survey)
            data = Data(promoted(self.model), self.call, survey)
            density = TrainingDensity(data, Request(), inits[1], self._may_noncentre)
            self._guards, effect = self._watch(density)
        if effect:
            density.give_up(effect)
        density.compile()
        return density

    def _watch(self, density: TrainingDensity) -> tuple[Guards, str | None]:
        return density.watch(self.model, density.validate)

    def _starts(self, density: TrainingDensity, count: int, initial: Any) -> Tensor:
        if density.coordinates is not None:
            search = Search.from_guess(density, density.guesses[0])
            centring.choose_coordinates(density, search, density.guesses[:2])
        if initial:
            return starts.at_values(density, _constrained(density, initial))
        if strategy := self.options.init_strategy:
            return starts.by_strategy(density, count, strategy)
        return starts.dispersed(density, count)

    def _tally(self, before: Tensor, block: Block, first: int) -> None:
        """Warm-up and sampling have separate means."""
        done = first if first < self.warmup else first - self.warmup
        has_moved = (block.points != torch.cat([before[None], block.points[:-1]])).any(-1)
        outcome = self.chains.latest
        figures = torch.stack([outcome.acceptance_rate, has_moved, outcome.diverging])
        rates, moves, diverging = figures.cpu().double().numpy()
        self.acceptance = (done * self.acceptance + rates.sum(0)) / (done + len(rates))
        if first >= self.warmup:
            self.moves += moves.sum(0)
            for draw, chain in np.argwhere(diverging).tolist():
                self.divergences[chain].append(done + draw)

    def _review(self) -> None:
        """Once the chains have arrived, and again before the last window, see what they need."""
        chains, density = self.chains, self.density
        left, points = len(chains.tuning.windows), chains.last_window.flatten(0, 1)
        arrives = not self._has_arrived and chains.transitions >= _SETTLED * self.warmup
        if not (arrives or left == 1):
            return
        self._has_arrived = True
        with self._streams("review", left):
            density.confirm(chains.position[0])
            can_promote = density.data.can_be_promoted and density.recordable
            if can_promote and differs_in_float64(density, points, points[:0]):
                density = self._density(density.dtype)
            if density is not self.density or density.native_slopes() is None:
                self._renew(density)
            if arrives and left > 2 and density.coordinates and self.warmup >= 2 * _LEAST_WARMUP:
                self._recentre(points.to(density.dtype))

    def _recentre(self, points: Tensor) -> None:
        density, count = self.density, len(self.moves)
        points = centring.recentre(density, points)
        values, gradients = density.value_and_grad(points)
        usable = values.isfinite() & gradients.isfinite().all(1)
        self._renew(density)
        if usable.sum() < 2:
            self.chains.position = starts.dispersed(density, count)
            return
        self.chains.position = points[-count:].where(usable[-count:, None], points[usable][0])
        spread, slopes = (each[usable].cpu().double() for each in (points, gradients))
        self.chains.metric = fit_metric(spread, slopes).to(points)

    def _renew(self, density: TrainingDensity) -> None:
        """The same chains, with a new kernel for a density that has changed."""
        state = self.chains.state_dict()
        if density is self.density:
            state["coordinates"] = {}
        old, self.chains = self.chains, Chains(Target(density), self._streams, self.chains.settings)
        self.chains.load_state_dict(state)
        self.chains.latest = old.latest

    def _demoted(self, values: Values) -> Values:
        return {name: self.density.data.demoted(each) for name, each in values.items()}

    def _warn_if_eager(self) -> None:
        if not self.density.recordable:
            message = f"The model is run for each gradient, because {self.density.runs.obstacle}."
            warnings.warn(message, CaptureWarning, stacklevel=frames.user_level())


class _NoDensityOnHandledErrors(Messenger):
    """Libraries tell Pyro which of their errors only mean that a point is impossible."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        is_other = isinstance(error, Exception) and not isinstance(error, INVALID)
        if is_other and _pyro.is_handled_by_samplers(error):
            raise ValueError(str(error)) from error


def _check_sites(survey: Survey) -> None:
    if plates := survey.subsampled():
        raise NotImplementedError(
            f"Plate {min(plates)!r} is subsampled, but chains need all the data at each step."
        )
    if discrete := survey.names("discrete"):
        raise ValueError(f"Site {discrete[0]!r} is discrete. {survey.way_to_sum_out(discrete[0])}.")
    if not survey.names("continuous"):
        raise NothingToSample


def _constrained(density: TrainingDensity, initial: Mapping[str, Tensor]) -> Values:
    sites, values = density.unpacker._layout.sites, {}
    for name in sorted(initial.keys() ^ sites.keys()):
        fault = "is not a continuous latent site" if name in initial else "has no value"
        raise ValueError(f"In initial_params, {name!r} {fault}.")
    for name, site in sites.items():
        if (shape := initial[name].shape[1:]).numel() != site.initial.numel():
            raise ValueError(
                f"In initial_params, {name!r} needs the unconstrained shape "
                f"{tuple(site.initial.shape)} for each chain, not {tuple(shape)}."
            )
        free = site.place.working.move(initial[name].detach()).reshape(-1, *site.initial.shape)
        values[name] = bijection(site.support)(free)
    return values
