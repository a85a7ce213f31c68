"""Guides made of parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from pyro import poutine
from pyro.infer import autoguide

from pyro_devguide.calls import Program
from pyro_devguide.guides.base import AutoGuide
from pyro_devguide.guides.machinery import summaries
from pyro_devguide.guides.machinery.lifecycle import Device, DType, Lifecycle
from pyro_devguide.guides.machinery.summaries import Levels
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.layout import DATA, LATENTS
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.place import Place
from pyro_devguide.rng import private_rng


def _no_median(*args: Any, **kwargs: Any) -> Values:
    return {}


class AutoCallable(autoguide.AutoCallable, AutoGuide):
    """A hand-written guide as a part of an `AutoGuideList`, run in the model's place.

    The other arguments are those of `AutoGuide`.

    Args:
        guide: A function of the model's arguments, which returns its draws by name.
        median: Such a function for their medians.

    Examples:
        >>> wide = lambda y: {"mean": pyro.sample("mean", dist.Normal(0.0, 9.0))}
        >>> list(dg.AutoCallable(model, wide)(y))
        ['mean']
    """

    def __init__(
        self,
        model: Program,
        guide: Callable[..., Any],
        median: Callable[..., Any] = _no_median,
        *,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, guide, median)
        self._request = Request.parse(device, dtype)


class AutoGuideList(autoguide.AutoGuideList, AutoGuide):
    """Combines guides for disjoint sets of sites. Parts share the list's plates and place.

    The arguments are those of `AutoGuide`.

    Examples:
        >>> guide = dg.AutoGuideList(model)
        >>> guide.append(dg.AutoDelta(pyro.poutine.block(model, expose=["mean"])))
        >>> list(guide(y))
        ['mean']
    """

    _omits_enumerated = False

    def append(self, part: Callable[..., Any]) -> None:  # type: ignore[override]
        """Add a guide, or a function, for some of the sites."""
        is_guide = isinstance(part, autoguide.guides.AutoGuide)
        super().append(part if is_guide else AutoCallable(self.model, part))

    def _parts(self) -> list[Lifecycle]:
        return [part for part in self if isinstance(part, Lifecycle)]

    def initialize(self, *args: Any, **kwargs: Any) -> Self:
        was_ready = self._owner is not None
        super().initialize(*args, **kwargs)
        if was_ready:  # Running the list reaches its parts, also those added since.
            with poutine.block(), private_rng(self._device()):
                self._run(args, kwargs)
        return self

    def _set_up(self, args: Any, kwargs: Any) -> None:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)

    def _places(self) -> dict[str, Place]:
        places = super()._places()
        for part in self._parts():
            places |= part._places()
        return places

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Run the parts in order, given the model's arguments."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        if self.master is not None or self._layout.arguments is None:
            return super().forward(*args, **kwargs)
        # A support in one part may depend on what an earlier part has drawn.
        earlier, collector = self._drawn, _Collector()
        self._drawn = collector.values
        try:
            with collector:
                return super().forward(*args, **kwargs)
        finally:
            self._drawn = earlier

    def _continuous_parts(self) -> list[Any]:
        return [
            part for part in self if not isinstance(part, autoguide.guides.AutoDiscreteParallel)
        ]

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The medians of all parts but the discrete ones."""
        self._ready(args, kwargs)
        medians: Values = {}
        master = self if self.master is None else self.master()
        earlier = getattr(master, "_drawn", {})
        try:
            for part in self._continuous_parts():
                master._drawn = {**earlier, **medians}
                medians |= part.median(*args, **kwargs)
        finally:
            master._drawn = earlier
        return medians

    def quantiles(self, quantiles: Levels, *args: Any, **kwargs: Any) -> Values:
        """The marginal quantiles of all parts but the discrete ones."""
        self._ready(args, kwargs)
        result: Values = {}
        for part in self._continuous_parts():
            sites = getattr(getattr(part, "_layout", None), "sites", {})
            if any(site.depends_on - {DATA, LATENTS} for site in sites.values()):
                levels, draws = summaries.parse_levels(quantiles), self._draws(sites, args, kwargs)
                result |= {n: summaries.empirical_quantiles(levels, d) for n, d in draws.items()}
            else:
                result |= part.quantiles(quantiles, *args, **kwargs)
        return result


class _Collector(poutine.messenger.Messenger):
    """A handler that gathers the values of the sites which it sees."""

    def __init__(self) -> None:
        super().__init__()
        self.values: Values = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        self.values[msg["name"]] = msg["value"]
