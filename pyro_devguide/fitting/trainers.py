"""The two ways to train: a Gaussian in whitened coordinates, or any guide in its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.optim import SGD
from torch import Tensor

from pyro_devguide import guides
from pyro_devguide.elbo import SurrogateELBO, TraceEnum_ELBO
from pyro_devguide.fitting.data import Data
from pyro_devguide.fitting.density import Density, default_elbo, whitened_loss
from pyro_devguide.fitting.gaussian import Anchor, FullRank, Gaussian, LowRank
from pyro_devguide.fitting.parameters import network_rates, stored
from pyro_devguide.fitting.sampler import Sampler
from pyro_devguide.fitting.seeding import Streams
from pyro_devguide.fitting.start import DENSE_LIMIT, Search
from pyro_devguide.fitting.survey import Program
from pyro_devguide.fitting.vectorized import elements_saved
from pyro_devguide.placement.choice import Request
from pyro_devguide.svi import SVI

_STEP_ELEMENTS = 2**17  # Up to this much arithmetic, a step's time is mostly overhead.
SHIFT, STRETCH = "dg.fit.shift", "dg.fit.stretch"


class Trainer:
    """Trains any guide in its own parameters.

    Attributes:
        loss, training_guide: what ``SVI`` is given.
        parameters: the unconstrained tensors to train, by their names in the param store.
        unmeasured: those whose movement ``moments`` does not show.
    """

    def __init__(self, data: Data, guide: Program, elbo: Any, particles: int | None) -> None:
        self.data, self.guide, self.training_guide = data, guide, guide
        args, kwargs = data.call
        with poutine.block(), pyro.validation_enabled(False):
            getattr(guide, "initialize", guide)(*args, **kwargs)
        self.elbo = elbo or default_elbo(data.survey)
        with poutine.block(), poutine.trace(param_only=True) as used:
            single = default_elbo(data.survey).differentiable_loss
            self.elements = elements_saved(lambda: single(data.model, guide, *args, **kwargs))
        self.parameters = stored([*used.trace.nodes, *data.survey.parameters])
        self.unmeasured = [name for name in data.survey.parameters if name in self.parameters]
        if elbo is None:
            # Sequential particles are recorded one by one, so many sites leave room for few.
            affordable = min(_STEP_ELEMENTS // self.elements, 200 // len(data.survey.sites), 8)
            count = particles or (1 if data.noisy else max(affordable, 1))
            self.elbo = default_elbo(data.survey, count)
        self.loss = _choosing_rows(data, self.elbo)
        self.sampler = Sampler(data, guide, self.elements)

    def rates(self) -> dict[str, float]:
        """The first learning rate of each parameter."""
        known = {SHIFT: 0.1, STRETCH: 0.03} | dict.fromkeys(self.unmeasured, 0.04)
        return {name: known.get(name, 0.05) for name in self.parameters}

    def begin(self) -> None:
        """Find a starting point."""

    def settle(self) -> None:
        """Called after each round, when the parameters are where the next will start."""

    def moments(self, streams: Streams) -> tuple[Tensor, Tensor]:
        """Means and sds of latent values. Every call uses the same noise, which then cancels."""
        with streams("moments"):
            draws = self.sampler.watched(256 if self.data.recordable else 32)
        mean = draws.mean(0)
        return mean, (draws - mean).square().mean(0).sqrt() * (draws != draws[0]).any(0)

    def publish(self) -> Sampler:
        """Bring the guide up to date, and return it with the data that it is called on."""
        return self.sampler

    def rival_mode(self, elbo: float) -> bool:
        """Whether a mode that the guide misses was seen to hold a fair share of the mass."""
        return False

    def shrink(self) -> None:
        """Step back from where the model has no density."""

    def raise_fault(self) -> None:
        """Take ordinary steps that change nothing, until one raises the error that names a site."""
        elbo = default_elbo(self.data.survey)
        svi = SVI(self.data.model, self.training_guide, SGD({"lr": 0.0}), elbo, compile=False)
        parts = self.data.parts()
        with pyro.validation_enabled(True):
            for _ in range(self.data.part_count + 100):
                part = next(parts, None)
                with self.data.bind(part.tensors if part else self.data.next_part()) as call:
                    svi.step(*call[0], **call[1])

    def close(self) -> None:
        """Take what was only needed for training out of the param store."""

    def state_dict(self) -> dict[str, Any]:
        return {"parameters": dict(self.parameters), "buffers": self._buffers()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        mine = {**self.parameters, **self._buffers()}
        saved = {**state["parameters"], **state["buffers"]}
        for name in sorted(mine.keys() | saved.keys()):
            was, now = (tuple(d[name].shape) if name in d else "absent" for d in (saved, mine))
            if was != now:
                raise ValueError(
                    f"The saved fit does not match this model, data and guide: {name!r} "
                    f"was {was} and is now {now}. Pass the arguments of the original call."
                )
        for name, tensor in mine.items():
            tensor.copy_(saved[name])

    def _buffers(self) -> dict[str, Tensor]:
        """What training changes besides parameters, such as a batch norm's running means."""
        owners = {"model": self.data.user_model, "guide": self.guide}
        return {
            f"{role}.{name}": buffer
            for role, owner in owners.items()
            if isinstance(module := getattr(owner, "__self__", owner), torch.nn.Module)
            and not isinstance(module, autoguide.AutoGuide)
            for name, buffer in module.named_buffers()
        }


class WhitenedTrainer(Trainer):
    """Trains a Gaussian in whitened coordinates, and writes it into an ordinary guide at the end."""

    def __init__(self, data: Data, guide: Any, elbo: Any, particles: int | None) -> None:
        self.data, self.whole = data, data.whole()
        self.density = Density(data, getattr(guide, "_request", Request()))
        init = None
        if guide is not None:
            _initialise(guide, self.whole)
            init = autoguide.init_to_value(values=guide.median(*data.call[0], **data.call[1]))
        self.guide = guide if guide is not None else self._default_guide()
        self.guesses = self.density.guesses(None if data.local_sites() else init)
        self.elements = self.density.check(self.guesses) + len(self.density.origin)
        self.gaussian = self._family(self.density.origin)
        self.training_guide = self.density.unpacker
        self.training_guide.gaussian = self.gaussian
        self.modes: list[tuple[float, Tensor]] = []

        self.close()
        pyro.param(SHIFT, self.gaussian.shift)
        pyro.param(STRETCH, self.gaussian.stretch)
        self.parameters = stored([SHIFT, STRETCH, *data.survey.parameters])
        self.gaussian.shift, self.gaussian.stretch = (
            self.parameters[n] for n in (SHIFT, STRETCH)
        )
        self.unmeasured = [name for name in data.survey.parameters if name in self.parameters]

        part = self.density.sample[0].tensors
        recorded = self.density.many.prepare([self.guesses[0]], part)
        affordable = min(_STEP_ELEMENTS // self.elements // 2 * 2, 64)
        count = particles or (max(affordable, 2) if recorded and not data.noisy else 2)
        self.loss: Any = whitened_loss(self.density, self.gaussian, count, list(self.parameters))
        if elbo is not None:
            self.loss = _choosing_rows(data, elbo)

    def begin(self) -> None:
        self.gaussian.move_to(self.gaussian.approximate(self.guesses[0], self._small()))
        if not self.data.sweepable or (self.data.local_sites() and not self.density.complete):
            return  # A sample of the rows says nothing of the other rows' latent values.
        cost = self.elements * len(self.density.sample)
        search = Search(self.density, self.gaussian, max(1, 2**23 // cost))
        guesses = (
            self.guesses if cost < 2**19 and self.density.many.recordable else self.guesses[:2]
        )
        modes = search.run(guesses)
        own = [self.parameters[name] for name in self.unmeasured]
        if 0 < sum(p.numel() for p in own) <= DENSE_LIMIT and not network_rates(self.parameters):
            for _ in range(2):
                search.tune(own)
                modes = search.run(torch.cat([self.gaussian.anchor.loc[None], guesses[1:]]))
        if self.density.complete:
            self.modes = [(mode.elbo, mode.anchor.loc) for mode in modes]

    def settle(self) -> None:
        self.gaussian.absorb()

    @torch.no_grad()
    def moments(self, streams: Streams) -> tuple[Tensor, Tensor]:
        return self.gaussian.current().loc, self.gaussian.sds()

    @torch.no_grad()
    def publish(self) -> Sampler:
        guide, (loc, scale, mixing) = self.guide, self.gaussian.current()
        if isinstance(guide, autoguide.AutoNormal):
            layout = self.density.unpacker._layout
            for module, vector in ((guide.locs, loc), (guide.scales, scale)):
                for name, value in layout.split(vector).items():
                    _write(module, layout.sites[name].key, value)
        else:
            _write(guide, "loc", loc)
            _write(guide, "scale", scale)
            if mixing.numel():
                _write(
                    guide,
                    "cov_factor" if isinstance(self.gaussian, LowRank) else "scale_tril",
                    mixing,
                )
        growth = self.data.part_count // self.whole.part_count
        return Sampler(self.whole, guide, self.elements * growth)

    @torch.no_grad()
    def rival_mode(self, elbo: float) -> bool:
        fitted = self.gaussian.distribution()
        peak = fitted.log_prob(fitted.mean)
        reach = (math.sqrt(self.gaussian.size) + 3) ** 2 / 2
        return any(
            mode_elbo > elbo - 3 and bool(peak - fitted.log_prob(loc.to(fitted.mean)) > reach)
            for mode_elbo, loc in self.modes
        )

    def shrink(self) -> None:
        self.gaussian.anchor.scale.div_(2)

    def close(self) -> None:
        _forget("dg.fit.")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "modes": self.modes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.modes = list(state["modes"])

    def _buffers(self) -> dict[str, Tensor]:
        anchor = zip(Anchor._fields, self.gaussian.anchor, strict=True)
        return {**super()._buffers(), **{f"dg.fit.{field}": part for field, part in anchor}}

    def _small(self) -> Tensor:
        return torch.full_like(self.density.origin, 0.1)

    def _default_guide(self) -> Any:
        size, model, init = len(self.density.origin), self.whole.model, self.data.survey.init
        if self.data.local_sites():
            guide = guides.AutoNormal(model, init_loc_fn=init)
        elif size <= DENSE_LIMIT:
            guide = guides.AutoMultivariateNormal(model, init_loc_fn=init)
        elif size <= 20_000:
            guide = guides.AutoLowRankMultivariateNormal(model, init_loc_fn=init, rank=8)
        else:
            guide = guides.AutoDiagonalNormal(model, init_loc_fn=init)
        _initialise(_fresh(guide), self.whole)
        return guide

    def _family(self, loc: Tensor) -> Gaussian:
        if isinstance(self.guide, autoguide.AutoMultivariateNormal):
            return FullRank(loc)
        if isinstance(self.guide, autoguide.AutoLowRankMultivariateNormal):
            return LowRank(loc, self.guide.rank)
        return Gaussian(loc)


def trainer_for(data: Data, guide: Any, elbo: Any, particles: int | None) -> Trainer:
    """Build the guide if need be, and choose how to train it."""
    survey, make = data.survey, None
    if isinstance(guide.func if isinstance(guide, functools.partial) else guide, type):
        make, guide = guide, _fresh(guide(data.user_model))
    if guide is None and (discrete := survey.names("discrete")):
        raise ValueError(
            f"Site {discrete[0]!r} is discrete. If it has few possible values, add "
            "infer={'enumerate': 'parallel'} to its pyro.sample and fit will sum it out. Otherwise "
            "pass a guide that samples it, and fit will use score-function gradients."
        )
    local = data.local_sites()
    rows_unknown = not data.plates and not survey.given_indices and local
    automatic = guide is None or isinstance(guide, autoguide.AutoGuide)
    if rows_unknown and data.noisy and automatic:
        raise ValueError(
            f"Site {rows_unknown[0]!r} has a value for each row, but the guide cannot tell which "
            "rows a batch holds. Use batch_size=, give the plate the batch's indices with "
            "subsample=, or pass an amortised guide."
        )
    if guide is None and not survey.names("continuous"):
        guide = _no_latent_sites
    if guide is None or _is_plain_gaussian(guide):
        return WhitenedTrainer(data, guide, elbo, particles)

    if data.model is data.user_model or (automatic and not local):
        return Trainer(data, guide, elbo, particles)
    if automatic or isinstance(guide, poutine.messenger.Messenger):
        if make is None:
            raise ValueError(
                f"This {type(guide).__name__} was built on the model for all the rows. To train it "
                "on minibatches, pass its class, or a functools.partial of its class."
            )
        return Trainer(data, make(data.model), elbo, particles)
    trainer = Trainer(data, data.adapt_guide(guide), elbo, particles)
    trainer.guide = guide
    return trainer


def _is_plain_gaussian(guide: Any) -> bool:
    """Subclasses are left out: theirs may be another family."""
    names = ("Normal", "DiagonalNormal", "MultivariateNormal", "LowRankMultivariateNormal")
    plain = [getattr(module, f"Auto{name}") for module in (guides, autoguide) for name in names]
    return type(guide) in plain and guide.create_plates is None


def _choosing_rows(data: Data, elbo: Any) -> Any:
    """Have ``data`` choose each step's rows, where the estimator allows it."""
    if not data.plates or not isinstance(elbo, (SurrogateELBO, TraceEnum_ELBO)):
        return elbo
    return functools.partial(_loss_on_next_part, data, elbo.differentiable_loss)


def _loss_on_next_part(
    data: Data, loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    with data.bind(data.next_part()):
        return loss(*args, **kwargs)


def _no_latent_sites(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
    """The guide of a model that has only parameters and enumerated sites."""
    return {}


def _initialise(guide: Any, data: Data) -> None:
    with poutine.block(), pyro.validation_enabled(False):
        getattr(guide, "initialize", guide)(*data.call[0], **data.call[1])


def _fresh(guide: Any) -> Any:
    """Keep a new guide from starting at what an earlier fit left in the param store."""
    if name := getattr(guide, "_pyro_name", ""):
        _forget(f"{name}.")
    return guide


def _forget(prefix: str) -> None:
    store = pyro.get_param_store()
    for name in [name for name in store if name.startswith(prefix)]:
        del store[name]


def _write(module: Any, path: str, value: Tensor) -> None:
    """Set a constrained or plain parameter, keeping the tensor that holds it."""
    parent, _, name = path.rpartition(".")
    module = attrgetter(parent)(module) if parent else module
    current = getattr(module, name)
    if name in module._pyro_params:
        setattr(module, name, value.to(current).reshape(current.shape).clone())
    else:
        current.copy_(value)
