"""What one run of a model shows about its sites, plates and parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyro
import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.model.masks import Mask
from pyro_devguide.model.supports import bijection
from pyro_devguide.placement import placed
from pyro_devguide.placement.place import tensors_in
from pyro_devguide.rng import host_generators

Kind = Literal["continuous", "enumerated", "discrete", "observed", "deterministic", "factor"]
LATENT: tuple[Kind, ...] = ("continuous", "enumerated", "discrete")


@dataclass(frozen=True)
class Site:
    kind: Kind
    shape: torch.Size
    event_dim: int
    plates: tuple[CondIndepStackFrame, ...]
    scaled: bool
    masked: bool

    def axis(self, plate: CondIndepStackFrame) -> int | None:
        """The negative dimension of the value that runs over ``plate``, if it has one."""
        axis = plate.dim - self.event_dim  # type: ignore[operator]
        return axis if -axis <= len(self.shape) and self.shape[axis] == plate.size else None

    def is_inside(self, plates: Any) -> bool:
        return any(plate.name in plates for plate in self.plates)


@dataclass(frozen=True)
class Survey:
    sites: dict[str, Site]
    parameters: tuple[str, ...]
    devices: tuple[torch.device, ...]
    given_indices: frozenset[str]
    """Plates whose ``subsample`` the model passes in itself."""
    uses_host_generators: bool
    init: Program
    """An ``init_loc_fn`` with which the model runs."""

    @classmethod
    def of(cls, model: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Survey:
        try:
            return cls._with(init_to_origin, model, args, kwargs)
        except (ValueError, torch.linalg.LinAlgError):
            return cls._with(init_to_median, model, args, kwargs)

    @classmethod
    def _with(cls, init: Program, model: Program, args: Any, kwargs: Any) -> Survey:
        def init_continuous(site: Any) -> Any:
            return init(site) if kind_of(site) == "continuous" else None

        before = host_generators()
        with poutine.block(), pyro.validation_enabled(False), _Surveyor() as seen:
            placed(InitMessenger(init_continuous)(model))(*args, **kwargs)
        return cls(
            seen.sites,
            tuple(seen.parameters),
            tuple(seen.devices),
            frozenset(seen.given_indices),
            host_generators() != before,
            init,
        )

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def plates(self, *kinds: Kind) -> dict[str, CondIndepStackFrame]:
        sites = (site for site in self.sites.values() if not kinds or site.kind in kinds)
        return {plate.name: plate for site in sites for plate in site.plates}

    def subsampled(self) -> dict[str, CondIndepStackFrame]:
        return {name: p for name, p in self.plates().items() if p.size < (p.full_size or 0)}

    @property
    def plate_nesting(self) -> int:
        return max((-(plate.dim or 0) for plate in self.plates().values()), default=0)


def init_to_origin(site: Any) -> Tensor:
    """Unconstrained zero. Unlike ``init_to_feasible`` it draws nothing, so a prior may be flat."""
    fn = site["fn"]
    transform = bijection(fn.support)
    floats = (tensor for tensor in tensors_in(fn) if tensor.is_floating_point())
    like = next(floats, torch.zeros(()))
    return transform(like.new_zeros(transform.inverse_shape(fn.batch_shape + fn.event_shape)))


def kind_of(site: Any) -> Kind:
    if site["infer"].get("_deterministic"):
        return "deterministic"
    if site["is_observed"]:
        is_factor = isinstance(site["fn"], Unit) or site["infer"].get("is_auxiliary")
        return "factor" if is_factor else "observed"
    if site["infer"].get("enumerate") == "parallel" and site["fn"].has_enumerate_support:
        return "enumerated"
    return "discrete" if site["fn"].support.is_discrete else "continuous"


class _Surveyor(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, Site] = {}
        self.parameters: dict[str, None] = {}
        self.devices: dict[torch.device, None] = {}
        self.given_indices: set[str] = set()

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) and msg["value"] is not None and not msg["done"]:
            self.given_indices.add(msg["name"])

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            return
        value = torch.as_tensor(msg["value"])
        plates = tuple(frame for frame in msg["cond_indep_stack"] if frame.vectorized)
        scaled = isinstance(msg["scale"], Tensor) or msg["scale"] != 1
        event_dim = len(getattr(msg["fn"], "event_shape", ()))
        masked = Mask.of(msg) is not None
        self.sites[msg["name"]] = Site(kind_of(msg), value.shape, event_dim, plates, scaled, masked)
        self.devices[value.device] = None

    def _pyro_post_param(self, msg: Any) -> None:
        self.parameters[msg["name"]] = None
