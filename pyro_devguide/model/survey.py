"""What one run of a model shows about its sites, plates and parameters."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import init_to_median
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import VonMises

from pyro_devguide.calls import Program
from pyro_devguide.capture.guards.reachable import ReachableState
from pyro_devguide.model.kinds import Kind, bare, kind_of
from pyro_devguide.model.masks import Mask
from pyro_devguide.model.probes import Broadcasting, init_to_origin
from pyro_devguide.placement import placed
from pyro_devguide.placement.place import Place
from pyro_devguide.rng import borrowed_generators


@dataclass(frozen=True, eq=False)
class Plate:
    """A plate, as one run showed it."""

    name: str
    size: int | None
    dim: int | None
    """Set in a guide's layout; ``None`` there for a sequential plate."""
    subsample_size: int | None
    explicit: bool
    """Whether the model supplies the indices, with ``subsample=``."""
    device: torch.device | None
    selects_data: bool = False
    """Whether the model takes its data with ``pyro.subsample`` rather than with the indices."""

    @property
    def subsamples(self) -> bool:
        return self.explicit or self.subsample_size is not None


@dataclass(frozen=True)
class TracedSite:
    """A sample site or a parameter. ``plates`` are the vectorised ones around it."""

    kind: Kind
    shape: torch.Size
    place: Place
    event_dim: int = 0
    plates: tuple[CondIndepStackFrame, ...] = ()
    scaled: bool = False
    masked: bool = False
    family: type = object
    """The class of its distribution."""
    is_finite: bool = False
    """Whether its values can be enumerated."""

    @property
    def is_angle(self) -> bool:
        return issubclass(self.family, VonMises)

    def axis(self, plate: CondIndepStackFrame) -> int | None:
        """The negative dimension of the value that runs over ``plate``, if it has one."""
        axis = plate.dim - self.event_dim  # type: ignore[operator]
        return axis if -axis <= len(self.shape) and self.shape[axis] == plate.size else None

    def is_inside(self, plates: Any) -> bool:
        return any(plate.name in plates for plate in self.plates)


class Surveyor(Messenger):
    """Notes the sites, plates and parameters that pass it."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, TracedSite] = {}
        self.parameters: dict[str, TracedSite] = {}
        self.plates: dict[str, Plate] = {}
        self.names: set[str] = set()
        self.given_indices: set[str] = set()
        self.sequential: set[str] = set()  # Plates that loop over latent sites.

    def _pyro_sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        self.names.add(name)
        if site_is_subsample(msg):
            explicit, device = msg["value"] is not None, torch.device(fn.device)
            count = len(msg["value"]) if explicit else fn.subsample_size
            count = None if count is None else int(count)
            self.plates[name] = Plate(name, int(fn.size), None, count, explicit, device)
            if explicit and not msg["done"]:
                self.given_indices.add(name)
        elif not msg["is_observed"]:
            self.sequential.update(f.name for f in msg["cond_indep_stack"] if not f.vectorized)

    def _pyro_subsample(self, msg: Any) -> None:
        if msg["infer"].get("initial"):  # That was a guide, selecting from a starting value.
            return
        for frame in msg["cond_indep_stack"]:
            if (plate := self.plates.get(frame.name)) is not None:
                self.plates[frame.name] = dataclasses.replace(plate, selects_data=True)

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) or not isinstance(msg["value"], Tensor | Number):
            return
        value = torch.as_tensor(msg["value"])
        self.sites[msg["name"]] = TracedSite(
            kind_of(msg),
            value.shape,
            Place.of(value),
            event_dim=len(getattr(msg["fn"], "event_shape", ())),
            plates=tuple(frame for frame in msg["cond_indep_stack"] if frame.vectorized),
            scaled=isinstance(msg["scale"], Tensor) or msg["scale"] != 1,
            masked=Mask.of(msg) is not None,
            family=type(bare(msg["fn"])),
            is_finite=getattr(msg["fn"], "has_enumerate_support", False),
        )

    def _pyro_post_param(self, msg: Any) -> None:
        if isinstance(value := msg["value"], Tensor):
            self.parameters[msg["name"]] = TracedSite("parameter", value.shape, Place.of(value))


@dataclass(frozen=True)
class Survey:
    """A model's sites, parameters and plates, as one run showed them."""

    sites: dict[str, TracedSite]
    parameters: dict[str, TracedSite]
    plate_sizes: dict[str, int]
    given_indices: frozenset[str]
    """Plates whose ``subsample`` the model passes in itself."""
    has_moving_state: bool
    """Whether each run depends on a generator, iterator or counter outside torch."""
    init: Program
    """An ``init_loc_fn`` with which the model runs."""

    @classmethod
    def of(
        cls,
        model: Program,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        validate: bool = False,
        centre: Program = init_to_origin,
    ) -> Survey:
        """Run the model at a central point, since a draw from a wide prior can overflow it."""

        def run(init: Program) -> tuple[Surveyor, poutine.Trace]:
            start = Broadcasting(lambda site: init(site) if kind_of(site) == "continuous" else None)
            checks = nullcontext() if validate else pyro.validation_enabled(False)
            with poutine.block(), checks, poutine.trace() as tracer, Surveyor() as seen:
                placed(start(model))(*args, **kwargs)
            return seen, tracer.trace

        def density(init: Program) -> str:
            with borrowed_generators(), torch.no_grad(), pyro.validation_enabled(False):
                return repr(float(run(init)[1].log_prob_sum()))

        def starting_from(init: Program) -> Survey:
            state = ReachableState({"the model": model, "an argument": (args, kwargs)})
            seen, _ = run(init)
            # A log of calls does no harm, but a cursor into the data would be frozen.
            is_marked = any(each.users and each.changed() for each in state.watched)
            moves = bool(state.hidden_state()) or (is_marked and density(init) != density(init))
            sizes = {name: plate.size or 0 for name, plate in seen.plates.items()}
            given = frozenset(seen.given_indices)
            return cls(seen.sites, seen.parameters, sizes, given, moves, init)

        try:
            return starting_from(centre)
        except (ValueError, torch.linalg.LinAlgError):
            return starting_from(init_to_median)

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def way_to_sum_out(self, name: str) -> str:
        """Advice for a discrete site, with no full stop."""
        if not self.sites[name].is_finite:
            return "Its values have no bound: to sum it out, draw it from a Categorical over some"
        if name.endswith("_unobserved"):  # Pyro drops `infer` from the gaps of an `obs_mask`.
            return "To sum it out, wrap the model in config_enumerate"
        return "To sum it out, add infer={'enumerate': 'parallel'} to its pyro.sample"

    def size(self, *kinds: Kind) -> int:
        """How many numbers the sites of some kinds hold."""
        return sum(math.prod(self.sites[name].shape) for name in self.names(*kinds))

    def owners(self, names: Sequence[str]) -> np.ndarray:
        """The site of each entry, where the values of ``names`` lie end to end."""
        sizes = [self.sites[name].shape.numel() for name in names]
        return np.repeat(np.array(names, dtype=object), sizes)

    def plates(self, *kinds: Kind) -> dict[str, CondIndepStackFrame]:
        """The vectorised plates around the sites of some kinds, or around any."""
        sites = (site for site in self.sites.values() if not kinds or site.kind in kinds)
        return {plate.name: plate for site in sites for plate in site.plates}

    def subsampled(self) -> dict[str, CondIndepStackFrame]:
        return {name: p for name, p in self.plates().items() if p.size < (p.full_size or 0)}

    @cached_property
    def devices(self) -> tuple[torch.device, ...]:
        return tuple(dict.fromkeys(site.place.device for site in self.sites.values()))

    @property
    def dtype(self) -> torch.dtype:
        """The widest among the sites' values."""
        dtypes = {site.place.dtype for site in self.sites.values()}
        floats = (dtype for dtype in dtypes if dtype.is_floating_point)
        return max(floats, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())

    @property
    def plate_nesting(self) -> int:
        return max((-(plate.dim or 0) for plate in self.plates().values()), default=0)
