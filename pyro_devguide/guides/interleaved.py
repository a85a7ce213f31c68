"""The base of messenger guides."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer import autoguide
from pyro.infer.autoguide.utils import helpful_support_errors
from pyro.nn import PyroParam
from pyro.ops.tensor_utils import periodic_repeat
from pyro.poutine import Trace
from pyro.poutine.runtime import get_plates
from pyro.poutine.util import site_is_subsample
from torch.distributions import Transform, constraints

from pyro_devguide.calls import Program
from pyro_devguide.guides.machinery import store, summaries
from pyro_devguide.guides.machinery.lifecycle import Device, DType, Lifecycle
from pyro_devguide.guides.machinery.moving import Conversion
from pyro_devguide.guides.machinery.names import Keys, assign
from pyro_devguide.guides.machinery.summaries import Levels, latent_sites
from pyro_devguide.model.dry_run import PlacedCall
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.initial import fill, initial_value, place_of_prior, widened
from pyro_devguide.model.layout import Layout
from pyro_devguide.model.rows import with_all_rows
from pyro_devguide.model.supports import (
    Rounding,
    bijection,
    has_bounds,
    is_elementwise,
    round_into,
)
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.place import Place, is_half
from pyro_devguide.placement.wrappers import choose


@dataclass(frozen=True)
class _Sites:
    """The sites met so far. It grows only when a new site gets its parameters."""

    keys: Keys = field(default_factory=Keys)
    places: dict[str, Place] = field(default_factory=dict)
    event_dims: dict[str, int] = field(default_factory=dict)
    fixed: dict[str, tuple[Any, torch.Size]] = field(default_factory=dict)
    """Supports that never change, each with its site's unconstrained shape over whole plates."""
    select_data: set[str] = field(default_factory=set)
    """Plates in which the model takes its data with ``pyro.subsample``."""


class AutoMessenger(Lifecycle, autoguide.AutoMessenger):  # type: ignore[metaclass]
    """Pyro's ``AutoMessenger``, which runs its model where the data is.

    ``model``, ``device`` and ``dtype`` are as for `AutoGuide`.

    Args:
        amortized_plates: Names of plates whose rows share their parameters.

    Examples:
        >>> class AutoPrior(dg.AutoMessenger):
        ...     def get_posterior(self, name, prior):
        ...         return prior
        >>> "mean" in AutoPrior(model)(y)
        True
    """

    _lazy_groups = ("locs", "scales", "weights")
    _centres: Mapping[str, torch.Tensor] = {}
    """While ``median`` runs the model, the unconstrained value of each site."""

    def __init__(
        self,
        model: Program,
        *,
        amortized_plates: tuple[str, ...] = (),
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, amortized_plates=amortized_plates)
        self._request, self._sites = Request.parse(device, dtype), _Sites()

    @property
    def model(self) -> Program:
        """The model, in this guide's place."""
        if self._model is None:
            raise RuntimeError("This guide was saved without its model. Set guide.model = model.")
        if self._ambient is None:
            return self._model[0]
        return functools.partial(_run_in, (self._ambient, self._model[0]))

    def _set_up(self, args: Any, kwargs: Any) -> None:
        self._ambient = choose(self._model[0], None, args, kwargs, self._request, always_try=True)

    def _places(self) -> dict[str, Place]:
        return dict(self._sites.places)

    def _move_sites(self, change: Conversion, place_of: Callable[[Place], Place]) -> None:
        places = {name: place_of(place) for name, place in self._sites.places.items()}
        self._sites = dataclasses.replace(self._sites, places=places)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"trace": Trace()}

    # Parameters

    def _bijection(self, name: str, prior: Any) -> Transform:
        if prior.has_enumerate_support:
            raise ValueError(
                f"{type(self).__name__} cannot draw the discrete site {name!r}, and Pyro cannot "
                "enumerate under a messenger guide. Mark it for enumeration and use AutoNormal "
                "(https://pyro.ai/examples/enumeration.html), or override get_posterior for it."
            )
        with helpful_support_errors({"name": name, "fn": prior}):
            return bijection(widened(prior.support))

    def _has_parameters(self, name: str) -> bool:
        return name in self._sites.places

    def _initial_loc(self, name: str, prior: Any) -> tuple[torch.Tensor, int]:
        """A new site's unconstrained starting value over whole plates, and its event dimensions."""
        transform = self._bijection(name, prior)
        value, place = initial_value(self.init_loc_fn, {"name": name, "fn": prior})
        shape = list(prior.shape())
        for frame in _frames():
            dim = frame.dim - prior.event_dim
            if min(value.dim(), len(shape)) >= -dim and value.size(dim) == frame.full_size:
                shape[dim] = frame.full_size
        with torch.no_grad():
            loc = transform.inv(fill(value, torch.Size(shape), name))
        event_dim, sites = transform.domain.event_dim, self._sites
        loc, sites.event_dims[name] = self._adjust_plates(loc, event_dim), event_dim
        sites.places[name] = self._ambient.place_of(place)
        if not has_bounds(prior.support) and not self._is_amortized():
            sites.fixed[name] = prior.support, self._whole_shape(transform, prior)
        return loc, event_dim

    def _is_amortized(self) -> bool:
        return any(frame.name in self.amortized_plates for frame in get_plates())

    def _whole_shape(self, transform: Transform, prior: Any) -> torch.Size:
        shape = list(prior.batch_shape)
        for frame in _frames():
            if len(shape) >= -frame.dim and frame.size > 0:
                shape[frame.dim] = 1 if frame.name in self._outer_plates else frame.full_size
        return transform.inverse_shape((*shape, *prior.event_shape))

    @torch.no_grad()
    def _adjust_plates(self, value: torch.Tensor, event_dim: int) -> torch.Tensor:
        for frame in _frames():
            if value.dim() >= event_dim - frame.dim:
                dim = frame.dim - event_dim
                if frame.name in self._outer_plates or frame.name in self.amortized_plates:
                    value = value.mean(dim, keepdim=True)
                elif frame.size > 0 and value.size(dim) != frame.full_size:
                    value = periodic_repeat(value, frame.full_size, dim)
        while value.dim() > event_dim and value.size(0) == 1:
            value = value[0]
        return value.clone(memory_format=torch.contiguous_format)

    def _create(self, name: str, loc: torch.Tensor, event_dim: int) -> None:
        scale = torch.full_like(loc, self._init_scale)
        self._assign("locs", name, PyroParam(loc, constraints.real, event_dim))
        self._assign("scales", name, PyroParam(scale, constraints.positive, event_dim))

    def _assign(self, group: str, name: str, parameter: PyroParam) -> None:
        path = f"{group}.{self._sites.keys[name]}"
        with store.creating(self, path, self._owner):
            assign(self, path, parameter)

    def _read(self, name: str, *groups: str) -> tuple[torch.Tensor, ...]:
        key, event_dim = self._sites.keys[name], self._sites.event_dims[name]
        values = (attrgetter(f"{group}.{key}")(self) for group in groups)
        return tuple(self._in_row_order(value, event_dim) for value in values)

    def _in_row_order(self, value: torch.Tensor, event_dim: int) -> torch.Tensor:
        """Pyro subsamples a parameter only if the indices are fewer than the rows: do the rest."""
        for frame in _frames():
            plate: Any = self.trace.nodes.get(frame.name)
            if plate is None or not plate["infer"].get("may_reorder"):
                continue
            dim = frame.dim - event_dim
            whole = value.dim() >= -dim and value.size(dim) > 1 and frame.size >= frame.full_size
            if whole and frame.name not in self._sites.select_data:
                value = value.index_select(
                    dim, torch.as_tensor(plate["value"], device=value.device)
                )
        return value

    def _pyro_subsample(self, msg: Any) -> None:
        self._sites.select_data.update(frame.name for frame in msg["cond_indep_stack"])

    def _onto_support(self, name: str, prior: Any, transform: Transform, loc: Any) -> torch.Tensor:
        return round_into(transform(loc), widened(prior.support), self._sites.places[name])

    def _transformed(
        self, base: Any, steps: list[Transform], name: str, prior: Any, transform: Transform
    ) -> Any:
        steps, place = [*steps, transform.with_cache()], self._sites.places[name]
        if is_half(place.dtype):
            steps.append(Rounding(widened(prior.support), place))
        return dist.TransformedDistribution(base, steps)

    # Summaries

    def _normal_sites(self) -> set[str]:
        """The sites that are independent normals on a support that never changes."""
        return set()

    def _marginal(self, name: str) -> tuple[torch.Tensor, torch.Tensor, Conversion]:
        """The loc and scale of such a site over whole plates, and the map onto its support."""
        (support, shape), place = self._sites.fixed[name], self._sites.places[name]
        loc, scale = (parameter.expand(shape) for parameter in self._read(name, "locs", "scales"))
        return loc, scale, lambda x: round_into(bijection(support)(x), support, place)

    @contextmanager
    def _summarising(
        self, args: Any, kwargs: Any, known: Any = ()
    ) -> Iterator[Callable[[], Values]]:
        """Yield a function that draws once, with all rows of every site that is not ``known``."""
        self._ready(args, kwargs)
        with summaries.summarising(self._ambient, self._places().values()):
            self(*args, **kwargs)
            plates = {
                frame.name
                for name, site in latent_sites(self.trace).items()
                for frame in site["cond_indep_stack"]
                if name not in known and frame.name not in self.amortized_plates
            }
            call = PlacedCall(self._model[0], self._ambient, args, kwargs)
            if plates:
                call = with_all_rows(call, Layout({}, {}, (), ()), plates)
            yield lambda: self(*call.args, **call.kwargs)

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """Run the model with each site at its marginal median in unconstrained space."""

        def unconstrained() -> Values:
            run()
            return {
                name: self._bijection(name, site["infer"]["prior"]).inv(widened(site["value"]))
                for name, site in latent_sites(self.trace).items()
            }

        with self._summarising(args, kwargs) as run:
            draws = summaries.draw_many(unconstrained, 1)
            self._centres = {
                n: summaries.empirical_quantiles([0.5], d)[0] for n, d in draws.items()
            }
            try:
                return {name: value.clone() for name, value in run().items()}
            finally:
                del self._centres

    def _pyro_sample(self, msg: Any) -> None:
        name, prior = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            msg["infer"]["may_reorder"] = msg["value"] is not None
        super()._pyro_sample(msg)
        if name in self._centres:
            value = self._bijection(name, prior)(self._centres[name])
            place = self._ambient.place_of(place_of_prior(prior))
            msg["value"] = round_into(value, widened(prior.support), place)

    def quantiles(self, quantiles: Levels, *args: Any, **kwargs: Any) -> Values:
        """The marginal quantiles of each latent site, given the model's arguments.

        Where they come from draws they are repeatable, and the global generator is left alone.
        """
        levels, result = summaries.parse_levels(quantiles), {}
        self._ready(args, kwargs)
        exact = {
            name
            for name in self._normal_sites()
            if is_elementwise(bijection(self._sites.fixed[name][0]))
        }
        with self._summarising(args, kwargs, exact) as run:
            names = list(latent_sites(self.trace))
            if rest := [name for name in names if name not in exact]:
                draws = summaries.draw_many(lambda: _pick(run(), rest), 1)
                result = {n: summaries.empirical_quantiles(levels, d) for n, d in draws.items()}
            for name in exact.intersection(names):
                result[name] = summaries.normal_quantiles(levels, *self._marginal(name))
        return {name: result[name] for name in names}


def _frames() -> list[Any]:
    return [frame for frame in get_plates() if frame.vectorized]


def _pick(values: Values, names: list[str]) -> Values:
    return {name: values[name] for name in names}


def _run_in(held: tuple[Ambient, Program], /, *args: Any, **kwargs: Any) -> Any:
    return held[0].run(held[1], args, kwargs)
