"""Train a Gaussian in whitened coordinates, and write it into an ordinary guide at the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import autoguide
from torch import Tensor

from pyro_devguide import _pyro, guides
from pyro_devguide.calls import Program
from pyro_devguide.data.sources import Data
from pyro_devguide.fitting.gaussian.centring import choose_coordinates
from pyro_devguide.fitting.gaussian.cuts import cut_sites
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.families import FullRank, Gaussian, LowRank
from pyro_devguide.fitting.gaussian.modes import Findings, Peak, explore, weigh_peaks
from pyro_devguide.fitting.gaussian.start import DENSE_LIMIT, Search, refine_mean
from pyro_devguide.fitting.loop.optimiser import network_rates
from pyro_devguide.fitting.loop.parameters import forget, fresh, stored
from pyro_devguide.fitting.loop.trainer import STEP_ELEMENTS, Trainer, choosing_rows, initialise
from pyro_devguide.model.vectorized import CHUNK_ELEMENTS, chunks
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior import noncentred
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.unpacker import Unpacker
from pyro_devguide.rng import Streams

_LOW_RANK_LIMIT, _RANK = 20_000, 8
_MOST_PARTICLES = 64
_CACHED_SHARE = 128  # One site's values take at most this fraction of a chunk.
_PREFIX = "dg.fit."
_SHIFT, _STRETCH = _PREFIX + "shift", _PREFIX + "stretch"
_CENTRED: tuple[Any, ...] = (
    guides.AutoMultivariateNormal,
    guides.AutoLowRankMultivariateNormal,
    guides.AutoDiagonalNormal,
)
_NONCENTRED = (
    noncentred.NoncentredMultivariateNormal,
    noncentred.NoncentredLowRankMultivariateNormal,
    noncentred.NoncentredDiagonalNormal,
)


class WhitenedTrainer(Trainer):
    """Trains a Gaussian guide in coordinates that its own spread has whitened.

    ``guide`` is one for which ``is_plain_gaussian`` holds, or ``None`` to choose by size.
    """

    steady = frozenset([_STRETCH])
    _has_one_vector = True

    def __init__(
        self,
        data: Data,
        guide: Any,
        elbo: Any,
        particles: int | None,
        noncentre: bool,
        init: Program,
    ) -> None:
        self.data, self.unbatched = data, data.unbatched()
        if init is not autoguide.init_to_median:  # A density would pass over a fault in it.
            Unpacker.of(data, Request(), init, strict=True)
        if guide is not None:
            initialise(guide, self.unbatched)
            init = autoguide.init_to_value(values=guide.median(*data.call[0], **data.call[1]))
        request = getattr(guide, "_request", Request())
        noncentre &= guide is None and not data.noisy and data.sharding is None
        self.may_noncentre = noncentre
        self.density = density = TrainingDensity(data, request, init, noncentre)
        self.elements, self.is_noncentred = density.elements, density.coordinates is not None
        self.guide = _default_guide(data, self.unbatched, density) if guide is None else guide
        self.gaussian = gaussian = _family_of(self.guide, density.unpacker.start())
        self.findings = Findings([])

        forget(_PREFIX)
        pyro.param(_SHIFT, gaussian.shift)
        pyro.param(_STRETCH, gaussian.stretch)
        self.parameters = stored([_SHIFT, _STRETCH, *data.survey.parameters])
        gaussian.shift, gaussian.stretch = self.parameters[_SHIFT], self.parameters[_STRETCH]
        self.training_guide = density.unpacker
        density.unpacker.posterior = _posterior(gaussian)
        first = density.guesses[0]
        gaussian.move_to(gaussian.approximate(first, torch.full_like(first, 0.1)))
        self.share = density.share()
        self.share.compile()

        batched = self.share.recordable and not data.noisy
        affordable = min(STEP_ELEMENTS // self.elements // 2 * 2, _MOST_PARTICLES) if batched else 0
        if elbo is None:
            self.loss = _loss(
                self.share, gaussian, particles or max(affordable, 2), [*self.parameters]
            )
        else:
            self.loss = choosing_rows(data, elbo)

    def rates(self) -> dict[str, float]:
        return super().rates() | {_SHIFT: 0.1, _STRETCH: 0.03}

    def begin(self) -> None:
        gaussian, density, guesses = self.gaussian, self.share, self.share.guesses
        if not self.data.sweepable or (self.data.local_sites() and not density.complete):
            return  # A sample of the rows says nothing of the other rows' latent values.
        draws = min(max(8, CHUNK_ELEMENTS // density.cost), 64)
        search = Search(density, gaussian, self.data.team, draws)
        if density.coordinates is not None:
            guesses = torch.cat(
                [choose_coordinates(density, search, guesses[:2])[None], guesses[1:]]
            )
        self.findings = explore(search, guesses)
        density.confirm(gaussian.anchor.loc)
        own = self.model_parameters()
        overfits = self.data.noisy and network_rates(own)  # The search sees only some rows.
        if 0 < sum(p.numel() for p in own.values()) <= DENSE_LIMIT and not overfits:
            search.tune(list(own.values()))
            self.findings = explore(search, torch.cat([gaussian.anchor.loc[None], guesses[1:]]))
            search.tune(list(own.values()))

    def settle(self) -> None:
        self.gaussian.absorb()

    def shrink(self) -> None:
        self.gaussian.anchor.scale.div_(2)

    def refine(self) -> None:
        data = self.data
        if data.noisy and data.sweepable and isinstance(self.gaussian, FullRank):
            refine_mean(self.density, self.gaussian)

    @torch.no_grad()
    def moments(self, streams: Streams) -> tuple[Tensor, Tensor]:
        return self.gaussian.current().loc, self.gaussian.sds()

    def weigh(self, count: int) -> tuple[Tensor, Tensor]:
        return self._weigh(count, [1.0])

    def weigh_widely(self, count: int) -> tuple[Tensor, Tensor]:
        # In many dimensions a slight widening already leaves the guide's typical set.
        unit = 1 / math.sqrt(self.gaussian.noise_size)
        return self._weigh(count, [1 + k * unit for k in (0, 1, 4, 16)])

    def weighs_in_batches(self) -> bool:
        return self.share.recordable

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
        if isinstance(self.gaussian, LowRank):
            _write(guide, "cov_factor", mixing)
        elif isinstance(self.gaussian, FullRank):
            _write(guide, "scale_tril", mixing)
        if self.density.coordinates is not None:  # Chains may go on to change the density's.
            guide.coordinates = self.density.coordinates.clone().to(guide.loc.dtype)
        growth = self.data.part_count // self.unbatched.part_count
        return Sampler(self.unbatched, self.data.promoted(guide), self.elements * growth)

    @torch.no_grad()
    def peaks(self) -> list[Peak]:
        """The modes that the search met, unless it met only the one that the guide covers."""
        fitted, modes = self.gaussian.distribution(), self.findings.modes
        floor = fitted.log_prob(fitted.mean) - (math.sqrt(self.gaussian.size) + 3) ** 2 / 2

        def is_beyond(point: Tensor) -> bool:
            return bool(fitted.log_prob(point.to(fitted.mean)) < floor)

        if len(modes) == 1 and not (self.density.complete and is_beyond(modes[0][1])):
            return []
        peaks = weigh_peaks(self.density, modes)
        return [peak._replace(is_beyond=is_beyond(peak.point)) for peak in peaks]

    @torch.no_grad()
    def cut_sites(self) -> list[str]:
        points = self.gaussian.draw(self.gaussian.noise(4))[0]
        return cut_sites(self.density, points, self.gaussian.sds())

    def moment_sites(self) -> np.ndarray:
        return self.density.unpacker.owners()

    def close(self) -> None:
        forget(_PREFIX)

    def state_dict(self) -> dict[str, Any]:
        found = {"modes": self.findings.modes, "search_settled": self.findings.is_settled}
        return {**super().state_dict(), **found, "noncentre": self.may_noncentre}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.findings = Findings(list(state["modes"]), state.get("search_settled", True))

    @torch.no_grad()
    def _weigh(self, count: int, widths: Sequence[float]) -> tuple[Tensor, Tensor]:
        """Weigh draws from an even mixture of the Gaussian widened by each of ``widths``."""
        log_weights, values = [], []
        # Batches that fit in the CPU's cache are several times as fast.
        largest = max(site.shape.numel() for site in self.data.survey.sites.values())
        cached = _CACHED_SHARE * largest if self.density.device.type == "cpu" else 0
        sizes = chunks(count, max(self.elements, min(cached, CHUNK_ELEMENTS // 16)))
        for done, size in enumerate(sizes, 1):
            noise = self.gaussian.noise(size)
            scales = noise.new_tensor(widths)
            noise *= scales[torch.randint(len(widths), (size, 1), device=noise.device)]
            points, log_q = self.gaussian.draw(noise)
            squares = noise.square().sum(-1, keepdim=True)
            log_ratios = squares * (1 - scales**-2) / 2 - noise.shape[1] * scales.log()
            log_q = (log_q + log_ratios.logsumexp(-1)).cpu().double() - math.log(len(widths))
            log_p, watched = self.density.on_all_rows(points, len(sizes) - done)
            log_weights.append(log_p - log_q)
            values.append(watched)
        return torch.cat(log_weights), torch.cat(values)

    def _buffers(self) -> dict[str, Tensor]:
        own = self.gaussian.anchor._asdict()
        if self.density.coordinates is not None:
            own |= dict(self.density.coordinates.named_buffers("coordinates"))
        return super()._buffers() | {_PREFIX + name: part for name, part in own.items()}


def is_plain_gaussian(guide: Any) -> bool:
    """Subclasses are left out: theirs may be another family."""
    names = ("Normal", "DiagonalNormal", "MultivariateNormal", "LowRankMultivariateNormal")
    plain = [getattr(module, f"Auto{name}") for module in (guides, autoguide) for name in names]
    return type(guide) in plain and guide.create_plates is None


def _default_guide(data: Data, unbatched: Data, density: TrainingDensity) -> Any:
    size, model, init = density.size, unbatched.model, data.survey.init
    full, low_rank, diagonal = _CENTRED if density.coordinates is None else _NONCENTRED
    dtype = data.promotion.dtype if data.promotion else None
    guide: Any
    if data.local_sites():
        guide = guides.AutoNormal(model, init_loc_fn=init, dtype=dtype)
    elif size <= DENSE_LIMIT:
        guide = full(model, init, dtype=dtype)
    elif size <= _LOW_RANK_LIMIT:
        guide = low_rank(model, init, rank=_RANK, dtype=dtype)
    else:
        guide = diagonal(model, init, dtype=dtype)
    if density.coordinates is not None:
        guide.coordinates = density.coordinates.clone().to(dtype)
    initialise(fresh(guide), unbatched)
    return guide


def _family_of(guide: Any, loc: Tensor) -> Gaussian:
    if isinstance(guide, autoguide.AutoMultivariateNormal):
        return FullRank(loc)
    if isinstance(guide, autoguide.AutoLowRankMultivariateNormal):
        return LowRank(loc, guide.rank)
    return Gaussian(loc)


def _posterior(gaussian: Gaussian) -> Callable[[], Any]:
    """The Gaussian as an ordinary ELBO needs it."""

    def posterior() -> Any:
        _announce([_SHIFT, _STRETCH])
        return gaussian.distribution()

    return posterior


def _loss(
    density: TrainingDensity, gaussian: Gaussian, particles: int, names: Sequence[str]
) -> Program:
    """Minus the ELBO, from one recording of the model however many particles there are."""

    def loss(model: Program, guide: Program, /, *args: Any, **kwargs: Any) -> Tensor:
        _announce(names)
        points, log_q = gaussian.draw(gaussian.noise(particles, paired=True))
        log_p = density.in_step(points, (args, kwargs))
        return (log_q - log_p.to(log_q)).mean()

    return loss


def _announce(names: Sequence[str]) -> None:
    """``SVI`` trains the parameters that it sees read from the store."""
    for name in names:
        pyro.param(name)


def _write(module: Any, path: str, value: Tensor) -> None:
    """Set a constrained or plain parameter, keeping the tensor that holds it."""
    parent, _, name = path.rpartition(".")
    module = attrgetter(parent)(module) if parent else module
    current = getattr(module, name)
    if name in _pyro.declared_params(module):
        setattr(module, name, value.to(current).reshape(current.shape).clone())
    else:
        current.copy_(value)
